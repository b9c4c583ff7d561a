"""A lock among threads and processes, which the kernel releases when its holder dies.

filelock leaves a file behind for each lock. And from Python 3.12, once it is imported, `os.fork`
raises if another thread is forking, as a pool may be beside a DataLoader.
"""

from __future__ import annotations

import contextlib
import errno
import fcntl
import functools
import os
import time
from collections.abc import Callable, Iterator

from instrument.base import owners
from instrument.base.drafts import companion

_LONGEST_PAUSE_S = 0.05
_open_locks: set[int] = set()


@contextlib.contextmanager
def locked(path: str, timeout: float) -> Iterator[None]:
    """Hold the right to write `path`. The lock's file means nothing unless someone holds it."""
    name, deadline = companion(path, "lock"), time.monotonic() + timeout
    while True:
        fd = _open(name)
        try:
            try:
                _wait_until(functools.partial(_flock, fd), path, deadline, timeout)
            except OSError as error:
                if error.errno not in owners.NO_FLOCK:
                    raise
                with contextlib.suppress(FileNotFoundError):
                    os.unlink(name)
                break
            if not _is_at(fd, name):  # the holder before us removed this file
                continue
            try:
                yield
            finally:
                if fd in _open_locks:  # not in a forked child on its way out
                    with contextlib.suppress(OSError):
                        os.unlink(name)
                    fcntl.flock(fd, fcntl.LOCK_UN)
            return
        finally:
            if fd in _open_locks:
                _open_locks.remove(fd)
                os.close(fd)
    name = companion(path, "owner")
    advice = f" If the process that is named in {name} has died, delete that file."
    _wait_until(functools.partial(owners.take, name), path, deadline, timeout, advice)
    try:
        yield
    finally:
        owners.give_up(name)


def _open(name: str) -> int:
    try:
        fd = os.open(name, os.O_RDWR | os.O_CREAT, 0o666)
    except FileNotFoundError:
        os.makedirs(os.path.dirname(name) or ".", exist_ok=True)
        fd = os.open(name, os.O_RDWR | os.O_CREAT, 0o666)
    _open_locks.add(fd)
    return fd


def _flock(fd: int) -> bool:
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except OSError as error:
        if error.errno != errno.ESTALE:  # removed by its holder on another host
            raise
    return True


def _wait_until(
    locks: Callable[[], bool], path: str, deadline: float, timeout: float, advice: str = ""
) -> None:
    pause = 0.001
    while not locks():
        if time.monotonic() >= deadline:
            raise TimeoutError(
                f"another process or thread is still writing {path} after {timeout:g} s. "
                f"If it needs longer, pass a larger timeout to end_caching.{advice}"
            )
        time.sleep(pause)
        pause = min(2 * pause, _LONGEST_PAUSE_S)


def _is_at(fd: int, name: str) -> bool:
    try:
        return os.path.samestat(os.fstat(fd), os.stat(name))
    except OSError as error:
        if error.errno in (errno.ENOENT, errno.ESTALE):
            return False
        raise


def after_fork() -> None:
    """A forked child shares its parent's locks, and would keep them after the parent's death."""
    while _open_locks:
        os.close(_open_locks.pop())
