"""Checkpoints: jobs that begin alike share one parse of that beginning. This is the pool's half of the feature.

`router.py` attaches it to a manager, and is the place to start reading. `policy.py` opens with the rules.
"""
