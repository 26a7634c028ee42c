"""All the code that runs in a worker process of nvrtcpool. Nothing here is public.

It imports only the standard library and msgpack, and as little as it can: every import delays the first result.
"""
