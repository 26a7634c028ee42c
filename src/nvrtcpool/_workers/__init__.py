"""The plain pool: a queue of jobs, and worker processes that are started, watched and killed."""
