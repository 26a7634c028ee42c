"""What every kind of pool shares, and the pool on this machine."""
