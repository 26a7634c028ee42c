"""All that the pool asks of the operating system. It imports nothing else of ours but the worker's common part."""
