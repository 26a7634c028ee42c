"""A job's files on disk: finding them, and compiling the job among copies of them in another place."""
