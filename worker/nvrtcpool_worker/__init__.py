"""The program inside each worker process of nvrtcpool. Nothing here is public.

It imports only the standard library and msgpack, and little of the former: every import delays the first result.
"""
