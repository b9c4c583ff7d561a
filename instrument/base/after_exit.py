"""Runs a command once this process has ended, however it ends."""

from __future__ import annotations

import atexit
import contextlib
import os
import sys

# The shell goes into the background, where the program's `os.wait()` does not find it.
_WAIT_THEN_RUN = 'exec 3<&0; { read -r _ <&3; exec "$@" 3<&-; } &'

_pipe_ends: dict[int, os.stat_result] = {}


def run_after_exit(command: list[str]) -> None:
    """An orderly exit waits for the command."""
    import subprocess

    (listens, alive), (done, speaks) = os.pipe(), os.pipe()
    _pipe_ends.update({fd: os.fstat(fd) for fd in (alive, done)})
    try:
        subprocess.run(
            ["/bin/sh", "-c", _WAIT_THEN_RUN, "sh", *command],
            stdin=listens,
            stdout=speaks,
            start_new_session=True,  # out of reach of the signal that ends the program
        )
    finally:
        os.close(listens)
        os.close(speaks)
    atexit.register(_at_exit, alive, done)


def after_fork() -> None:
    for fd in list(_pipe_ends):
        _release(fd)


def _at_exit(alive: int, done: int) -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(Exception):
            stream.flush()
    _release(alive)
    _release(done, wait=True)


def _release(fd: int, wait: bool = False) -> None:
    with contextlib.suppress(KeyError, OSError, KeyboardInterrupt):
        # The program may have closed it, and given the number to a file of its own.
        if os.path.samestat(_pipe_ends.pop(fd), os.fstat(fd)):
            if wait:
                os.read(fd, 1)
            os.close(fd)
