"""From a `Job` to exactly what a backend is given."""
