"""One pool on a Unix socket: its server, its client, and `run`, which makes any program a client."""
