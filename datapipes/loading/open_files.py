"""The files that a process has open for reading, wherever the program keeps them."""

from __future__ import annotations

import contextlib
import fcntl
import os
import stat
from collections.abc import Iterator


def _descriptors() -> Iterator[tuple[int, int]]:
    """With their modes."""
    for name in os.listdir("/dev/fd") if os.path.isdir("/dev/fd") else ():
        with contextlib.suppress(OSError):  # the listing's own is closed by now
            yield int(name), os.fstat(int(name)).st_mode


def sockets() -> int:
    return sum(stat.S_ISSOCK(mode) for _, mode in _descriptors())


def offsets() -> dict[int, int]:
    found = {}
    for number in (number for number, mode in _descriptors() if stat.S_ISREG(mode)):
        with contextlib.suppress(OSError):
            if fcntl.fcntl(number, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY:
                found[number] = os.lseek(number, 0, os.SEEK_CUR)
    return found


def make_own(inherited: dict[int, int]) -> None:
    """In a forked worker, on Linux: its seeks then move no other process's offset."""
    for number, offset in inherited.items():
        with contextlib.suppress(OSError):
            if not stat.S_ISREG(os.fstat(number).st_mode):  # another thread has closed it
                continue
            flags = fcntl.fcntl(number, fcntl.F_GETFL) & ~os.O_NOFOLLOW
            own = os.open(f"/proc/self/fd/{number}", flags)
            os.lseek(own, offset, os.SEEK_SET)
            os.dup2(own, number, os.get_inheritable(number))
            os.close(own)
