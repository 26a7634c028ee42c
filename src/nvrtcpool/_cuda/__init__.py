"""What NVIDIA ships: the toolkit and its tools, the devices, and cubins."""
