"""A saved failure, and a job's files in another place."""
