"""What a backend is, and the backend whose workers are this process's children."""
