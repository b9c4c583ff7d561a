"""Shared memory that one process fills and others read, in slots that are used again.

It is a file with no name, which goes with the last process that has it open, and is no part of
/dev/shm.
"""

from __future__ import annotations

import mmap
import os
from collections.abc import Container, Iterable
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any

HEAD = 64  # a slot's first byte says whether it is in use


@dataclass
class _Slot:
    offset: int
    backed: int = 0


def extent(size: int) -> int:
    """Of the slot for so many bytes. Only what has been used of it takes memory."""
    return max(mmap.PAGESIZE, 1 << (HEAD + size - 1).bit_length())


class Slots:
    """It can be given to a process as that is started."""

    def __init__(self) -> None:
        self._file = _nameless_file()
        self._by_extent: dict[int, list[_Slot]] = {}
        self._end = self._length = 0
        self._map: mmap.mmap | None = None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_by_extent": {}, "_map": None}

    def take(self, size: int, reserved: Container[int] = ()) -> int:
        """The offset of a slot, which is in use from now on. Raises OSError if there is no room."""
        if self._file is None:
            raise OSError("no file for shared memory could be made")
        whole = extent(size)
        slots, memory = self._by_extent.setdefault(whole, []), self._map
        free = (e for e in slots if not (e.backed and memory and memory[e.offset]))
        slot = next((each for each in free if each.offset not in reserved), None)
        if slot is None:
            if self._end + whole > self._length:  # by doubling, as each new mapping faults anew
                os.ftruncate(self._file.fileno(), length := 2 * (self._end + whole))
                self._length = length
            slots.append(slot := _Slot(self._end))
            self._end += whole
        memory = self.mapped(slot.offset + whole)
        if slot.backed < HEAD + size:  # now, as a page that cannot be had later is a bus error
            _reserve(self._file.fileno(), slot.offset, HEAD + size)
            slot.backed = HEAD + size
        memory[slot.offset] = 1
        return slot.offset

    def write(self, pieces: Iterable[Any], size: int, reserved: Container[int] = ()) -> int:
        """Takes a slot and fills it."""
        offset = self.take(size, reserved)
        memory = self.mapped(offset + HEAD + size)
        memory.seek(offset + HEAD)
        for piece in pieces:
            memory.write(piece)
        return offset

    def mapped(self, end: int) -> mmap.mmap:
        assert self._file is not None
        if self._map is None or len(self._map) < end:
            self._map = mmap.mmap(self._file.fileno(), 0)
        return self._map

    def view(self, offset: int, size: int) -> memoryview:
        start = offset + HEAD
        return memoryview(self.mapped(start + size))[start : start + size]

    def release(self, offset: int) -> None:
        self.mapped(offset + 1)[offset] = 0

    def close(self, kept: dict[int, int]) -> None:
        """Gives back all memory but that of the `kept` slots, which has their sizes by offset."""
        if kept and hasattr(mmap, "MADV_REMOVE"):
            assert self._file is not None
            start, memory = 0, self.mapped(os.fstat(self._file.fileno()).st_size)
            for offset, size in [*sorted(kept.items()), (len(memory), 0)]:
                if offset > start:
                    memory.madvise(mmap.MADV_REMOVE, start, offset - start)
                start = offset + extent(size)
        self._file = self._map = None


def _nameless_file() -> Connection | None:
    """A `Connection` closes its descriptor when it is dropped, and passes to a spawned process."""
    try:
        if hasattr(os, "memfd_create"):
            return Connection(os.memfd_create("pipespan"))
        import tempfile

        with tempfile.TemporaryFile() as file:
            return Connection(os.dup(file.fileno()))
    except OSError:
        return None


def _reserve(descriptor: int, offset: int, size: int) -> None:
    if hasattr(os, "posix_fallocate"):
        os.posix_fallocate(descriptor, offset, size)
    elif os.pwrite(descriptor, bytes(size), offset) < size:
        raise OSError("the disk is full")
