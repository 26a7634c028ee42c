"""`nvrtcpool run`: starts a command with a preloaded library that sends its compiles to a server."""
