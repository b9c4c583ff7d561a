"""Starts the `pipespan` command, also as `python instrument/launcher.py` in a checkout.

The command lives in `export`, but cannot be entered by that name: it may be the user's `export.py`.
"""

from __future__ import annotations

import atexit
import contextlib
import importlib
import os
import sys

PATH = os.path.abspath(__file__)

# The shell goes into the background, where the program's `os.wait()` does not find it.
_WAIT_THEN_RUN = 'exec 3<&0; { read -r _ <&3; exec "$@" 3<&-; } &'


def main() -> None:
    # The standard library stays first, as site-packages may hold old backports of it.
    sys.path[:0] = [os.path.dirname(os.__file__), os.path.dirname(os.path.dirname(PATH))]
    importlib.import_module("export.cli.main").main()


def is_command(script: str) -> bool:
    return os.path.basename(script) == "pipespan" or script.endswith("instrument/launcher.py")


def launch_at_end(*args: str) -> None:
    """Run the command once this process ends, however it ends. An orderly exit waits for it."""
    import subprocess

    (listens, alive), (done, speaks) = os.pipe(), os.pipe()
    ends = {fd: os.fstat(fd) for fd in (alive, done)}
    try:
        subprocess.run(
            ["/bin/sh", "-c", _WAIT_THEN_RUN, "sh", sys.executable, PATH, *args],
            stdin=listens,
            stdout=speaks,
            start_new_session=True,  # out of reach of the signal that ends the program
        )
    finally:
        os.close(listens)
        os.close(speaks)

    def release(fd: int, wait: bool = False) -> None:
        with contextlib.suppress(KeyError, OSError, KeyboardInterrupt):
            # The program may have closed it, and given the number to a file of its own.
            if os.path.samestat(ends.pop(fd), os.fstat(fd)):
                if wait:
                    os.read(fd, 1)
                os.close(fd)

    def at_exit() -> None:
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(Exception):
                stream.flush()
        release(alive)
        release(done, wait=True)

    def in_child() -> None:
        release(alive)
        release(done)

    atexit.register(at_exit)
    os.register_at_fork(after_in_child=in_child)


if __name__ == "__main__":
    main()
