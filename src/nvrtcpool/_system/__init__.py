"""All that the pool asks of the operating system. The worker's twin is `nvrtcpool_worker/program/system.py`."""
