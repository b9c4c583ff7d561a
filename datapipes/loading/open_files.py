"""The files and connections that a process has open, wherever the program keeps them."""

from __future__ import annotations

import contextlib
import fcntl
import os
import select
import socket
import stat
from collections.abc import Iterator


def _descriptors() -> Iterator[tuple[int, int]]:
    """With their modes."""
    for name in os.listdir("/dev/fd") if os.path.isdir("/dev/fd") else ():
        with contextlib.suppress(OSError):  # the listing's own is closed by now
            yield int(name), os.fstat(int(name)).st_mode


def sockets() -> dict[int, int]:
    """With their inodes. The standard streams may be sockets too, and are left out."""
    found = {}
    for number in (n for n, mode in _descriptors() if stat.S_ISSOCK(mode) and n > 2):
        with contextlib.suppress(OSError):
            found[number] = os.fstat(number).st_ino
    return found


class Decoy:
    """In a forked worker, it stands in for the connections that are still the parent's."""

    def __init__(self, inherited: dict[int, int]) -> None:
        self._near, self._far = socket.socketpair()
        self._far.sendall(b"\0")
        self._far.shutdown(socket.SHUT_WR)
        self._readable = select.poll()
        for each in (self._near, self._far):
            self._readable.register(each, select.POLLIN)
        for number, inode in inherited.items():
            with contextlib.suppress(OSError):
                if os.fstat(number).st_ino == inode:
                    os.dup2(self._near.fileno(), number, os.get_inheritable(number))

    def was_used(self) -> bool:
        """Has anything been sent to it, or has its one byte been read?"""
        return len(self._readable.poll(0)) > 1 or not self._near.recv(1, socket.MSG_PEEK)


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
