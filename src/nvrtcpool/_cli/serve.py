"""`nvrtcpool serve`."""

import signal
from collections.abc import Sequence
from pathlib import Path

from .._server.listener import listening
from .._server.server import Server
from . import shared
from .parser import Parser, number
from .terminal import note


def serve(parser: Parser, words: Sequence[str]) -> int:
    """Runs a server in this process, until a signal or --idle-exit ends it."""
    parser.option("--socket", "PATH", "Where to listen.", type=Path, required=True)
    parser.option("--idle-exit", "SECONDS", "End after this long unused.", type=number(float, 0))
    shared.add_options(parser, *shared.POOL, "log", "packs", "pack_match")
    given = parser.read(words)
    shared.places_of(given).writes("the socket", given.socket)
    shared.configure_log(given)
    config = shared.server_config(given)
    with listening(given.socket) as listener:
        server = Server(config, listener, given.idle_exit)
        server.stop_on(signal.SIGTERM)
        note(f"Listening on {given.socket}")
        server.serve()
    return 0
