"""A client that speaks the protocol by hand."""

import socket

from nvrtcpool._server import frames
from support import PATIENCE

HELLO = frames.encode("hello", [("version", 1)])


def compile_frame(number, source, *more):
    fields = [("id", number), ("source", source), ("directory", "/"), ("flag", "-arch=sm_90"), *more]
    return frames.encode("compile", fields)


def raw(server, data):
    client = socket.socket(socket.AF_UNIX)
    client.settimeout(PATIENCE)
    client.connect(str(server.path))
    client.sendall(data)
    return client


def replies(client):
    """Each message from the server, until it closes the connection."""
    decoder = frames.Decoder()
    while data := client.recv(1 << 20):
        yield from decoder.feed(data)
