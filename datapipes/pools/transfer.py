"""Pickles on their way to another process. Large ones go through shared memory that is reused.

The receiver copies an item out as it unpickles it, so the item is its own for good. The memory is a
file with no name, which goes with the last process that has it open, and is no part of /dev/shm.
"""

from __future__ import annotations

import functools
import mmap
import os
import pickle
import struct
import sys
from array import array
from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass
from multiprocessing.connection import Connection
from types import SimpleNamespace
from typing import Any

from datapipes.pools import views

LARGE = 1 << 17
_HEAD = 64  # a slot's first byte says whether it is in use
_NOTE = struct.Struct("<cqqq")  # no pickle begins with its "S"; the buffers' sizes follow
_INLINE = -1  # in place of an offset: the contents follow the note


@dataclass
class _Slot:
    offset: int
    size: int
    backed: int = 0


class _Copies:
    """The memory of arrays that the receiver has dropped is used for the next ones.

    Left to the allocator, it often goes back to the kernel, and faulting it in costs three copies.
    """

    def __init__(self) -> None:
        self._given: deque[Any] = deque(maxlen=16)

    def of(self, buffers: list[tuple[memoryview, bool]]) -> list[Any]:
        """For each buffer a bytearray, or a storage if it is a tensor's."""
        given, spare, copies = self._given, dict[tuple[int, bool], list[Any]](), []
        for _ in range(len(given)):
            is_dropped = sys.getrefcount(given[0]) == 2  # the deque's, and the argument
            is_storage = type(given[0]) is not bytearray
            if is_dropped and (not is_storage or views.is_reusable(given[0])):
                spare.setdefault((len(given[0]), is_storage), []).append(given.popleft())
            else:
                given.rotate(-1)
        for buffer, is_storage in buffers:
            copy = found.pop() if (found := spare.get((len(buffer), is_storage))) else None
            if is_storage:
                copy = views.filled(copy, buffer)
            elif copy is None:
                copy = bytearray(buffer)
            else:
                memoryview(copy)[:] = buffer
            copies.append(copy)
        given.extend(copies)
        return copies


class Shelf:
    """One process packs, and others unpack. It can be given to a process as that is started."""

    def __init__(self) -> None:
        self._file = _nameless_file()
        self._slots: list[_Slot] = []
        self._map: mmap.mmap | None = None
        self._copies = _Copies()

    def __getstate__(self) -> dict[str, Any]:
        return {"_file": self._file, "_slots": [], "_map": None, "_copies": _Copies()}

    def pack(self, value: Any) -> bytes:
        pieces, buffers = _pickled(value)
        if not buffers and len(pieces) == 1 and len(pieces[0]) < LARGE:
            return pieces[0]  # type: ignore[no-any-return]
        pieces = buffers + [e.raw() if type(e) is pickle.PickleBuffer else e for e in pieces]
        signed = [-len(each) if views.is_of_a_tensor(each) else len(each) for each in buffers]
        size, sizes = sum(map(len, pieces)), array("q", signed).tobytes()
        try:
            slot = self._free_slot(_HEAD + size) if size >= LARGE else None
            memory = self._mapped(slot.offset + slot.size) if slot else None
        except OSError:  # no room: the slow way
            slot = memory = None
        if slot is None or memory is None:
            return b"".join([_NOTE.pack(b"S", _INLINE, size, len(sizes)), sizes, *pieces])
        memory[slot.offset] = 1
        memory.seek(slot.offset + _HEAD)
        for piece in pieces:
            memory.write(piece)
        return _NOTE.pack(b"S", slot.offset, size, len(sizes)) + sizes

    def unpack(self, message: bytes) -> Any:
        if message[:1] != b"S":
            return pickle.loads(message)
        _, offset, size, listed = _NOTE.unpack_from(message)
        sizes = array("q", message[_NOTE.size : _NOTE.size + listed])
        if offset == _INLINE:
            return self._unpickled(memoryview(message)[-size:], sizes)
        memory, start = self._mapped(offset + _HEAD + size), offset + _HEAD
        try:
            return self._unpickled(memoryview(memory)[start : start + size], sizes)
        finally:
            memory[offset] = 0

    def _unpickled(self, contents: memoryview, sizes: Iterable[int]) -> Any:
        buffers = []
        for size in sizes:
            buffers.append((contents[: abs(size)], size < 0))  # a tensor's size is negative
            contents = contents[abs(size) :]
        return pickle.loads(contents, buffers=self._copies.of(buffers))

    def _free_slot(self, size: int) -> _Slot | None:
        if self._file is None:
            return None
        free = (each for each in self._slots if each.size >= size and not self._is_taken(each))
        slot = next(free, None)
        if slot is None:
            end = self._slots[-1].offset + self._slots[-1].size if self._slots else 0
            slot = _Slot(end, 1 << (size - 1).bit_length())
            os.ftruncate(self._file.fileno(), end + slot.size)
            self._slots.append(slot)
        if slot.backed < size:  # now, as a page that cannot be had later is a bus error
            _reserve(self._file.fileno(), slot.offset, size)
            slot.backed = size
        return slot

    def _is_taken(self, slot: _Slot) -> bool:
        return bool(slot.backed and self._mapped(slot.offset + slot.size)[slot.offset])

    def _mapped(self, end: int) -> mmap.mmap:
        assert self._file is not None
        if self._map is None or len(self._map) < end:
            self._map = mmap.mmap(self._file.fileno(), 0)
        return self._map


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


def _pickled(value: Any) -> tuple[list[Any], list[Any]]:
    """The pickle in pieces, and apart from it the large writable buffers. None is copied."""
    pieces: list[Any] = []
    buffers: list[memoryview] = []

    def stays_within(buffer: pickle.PickleBuffer) -> bool:
        view = buffer.raw()
        if view.readonly or len(view) < LARGE:
            return True
        buffers.append(view)
        return False

    file: Any = SimpleNamespace(write=pieces.append)
    try:
        _Pickler(file, 5, buffer_callback=stays_within).dump(value)
    except (pickle.PicklingError, AttributeError):  # a local class or function
        pieces.clear()
        buffers.clear()
        _by_value_pickler()(file, 5, stays_within).dump(value)
    return pieces, buffers


class _Pickler(pickle.Pickler):
    reducer_override = staticmethod(views.reduced)


@functools.cache
def _by_value_pickler() -> Any:
    from instrument.base import by_value

    class Pickler(by_value.Pickler):
        def reducer_override(self, value: Any) -> Any:
            reduced = views.reduced(value)
            return super().reducer_override(value) if reduced is NotImplemented else reduced

    return Pickler
