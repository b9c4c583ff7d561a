"""How the processes of a program that is being tuned speak to the command."""

from __future__ import annotations

import contextlib
import json
import os
import socket
import threading
from collections.abc import Callable
from typing import Any

ADDRESS = "_PIPESPAN_TUNE"  # in the environment: the command's socket
SECONDS, AUDITS = "_PIPESPAN_TUNE_SECONDS", "_PIPESPAN_TUNE_AUDITS"


def listen(address: str, hear: Callable[[str, Any], bool]) -> None:
    """On a thread. A sender waits for `hear`, and goes on only if that returns True."""
    server = socket.socket(socket.AF_UNIX)
    server.bind(address)
    server.listen(128)

    def serve() -> None:
        while True:
            connection = server.accept()[0]
            with contextlib.suppress(OSError, ValueError), connection:
                with connection.makefile() as lines:
                    message = json.loads(lines.readline())
                connection.sendall(b"y" if hear(*message) else b"n")

    threading.Thread(target=serve, daemon=True).start()


def send(address: str, subject: str, content: object = None) -> None:
    """Ends this process unless the command lets it go on, as nothing else guards its files."""
    with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX) as connection:
        connection.settimeout(None)
        connection.connect(address)
        connection.sendall(json.dumps([subject, content]).encode() + b"\n")
        if connection.recv(1) == b"y":
            return
    os._exit(1)
