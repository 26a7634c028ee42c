from servers import folder, program, serve, shared_server

__all__ = ["folder", "program", "serve", "shared_server"]
