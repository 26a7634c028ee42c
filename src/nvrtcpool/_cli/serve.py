"""`nvrtcpool serve`."""

import signal
from argparse import Namespace
from pathlib import Path
from typing import Annotated

from typer import Option

from . import shared
from .terminal import note


@shared.takes(*shared.POOL, *shared.LOG, *shared.PACKS)
def serve(
    given: Namespace,
    socket: Annotated[Path, Option("--socket", metavar="PATH", help="Where to listen.")],
    idle_exit: Annotated[float | None, Option(metavar="SECONDS", min=0, help="End after this long unused.")] = None,
) -> None:
    """Keep one pool for all your processes: see `run --server` and `nvrtcpool.connect`."""
    from .._server.listener import listening
    from .._server.server import Server

    shared.places_of(given).writes("the socket", socket)
    shared.configure_log(given)
    config = shared.server_config(given)
    with listening(socket) as listener:
        server = Server(config, listener, idle_exit)
        server.stop_on(signal.SIGTERM)
        note(f"Listening on {socket}")
        server.serve()
