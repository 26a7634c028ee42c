"""The server that shares one pool among many processes, its protocol, and its client."""
