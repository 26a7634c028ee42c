"""The backend that compiles on a Ray cluster."""
