"""What the pool and the worker program share: their messages, and what both know of flags, sources and files."""
