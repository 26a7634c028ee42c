"""The public pools, and the engine that takes each job from its caller to a backend and back."""
