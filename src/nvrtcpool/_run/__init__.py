"""`nvrtcpool run`: starts a program with a preloaded library, the shim, that sends its compiles to a server."""
