"""The worker's half of checkpoints: stopping a compile at a cut, and forking it for each job."""
