"""Checkpoints: jobs that begin alike share one parse of that beginning. This is the pool's half of the feature."""
