"""The job log: a line of JSON for each job, and what can be learned from those lines. See docs/reference/log.md."""
