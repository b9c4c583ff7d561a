"""Pickles on their way to another process. Large ones go through shared memory that is reused.

The receiver copies an item out as it unpickles it, so the item is its own for good.
"""

from __future__ import annotations

import functools
import pickle
import struct
import sys
from array import array
from collections import deque
from collections.abc import Callable, Iterable
from types import SimpleNamespace
from typing import Any

from datapipes.pools import views
from datapipes.pools.slots import Slots

Reducer = Callable[[Any], Any]
LARGE = 1 << 17
_NOTE = struct.Struct("<cqqq")  # no pickle begins with its "S"; the buffers' sizes follow
_INLINE = -1  # in place of an offset: the contents follow the note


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
        self._slots, self._copies = Slots(), _Copies()

    def __getstate__(self) -> dict[str, Any]:
        return {"_slots": self._slots, "_copies": _Copies()}

    def pack(self, value: Any) -> bytes:
        pieces, buffers = pickled(value)
        if not buffers and len(pieces) == 1 and len(pieces[0]) < LARGE:
            return pieces[0]  # type: ignore[no-any-return]
        pieces = buffers + pieces
        signed = [-len(each) if views.is_of_a_tensor(each) else len(each) for each in buffers]
        size, sizes = sum(map(len, pieces)), array("q", signed).tobytes()
        try:
            offset = self._slots.write(pieces, size) if size >= LARGE else _INLINE
        except OSError:  # no room: the slow way
            offset = _INLINE
        note = _NOTE.pack(b"S", offset, size, len(sizes))
        return b"".join([note, sizes, *pieces]) if offset == _INLINE else note + sizes

    def unpack(self, message: bytes) -> Any:
        if message[:1] != b"S":
            return pickle.loads(message)
        _, offset, size, listed = _NOTE.unpack_from(message)
        sizes = array("q", message[_NOTE.size : _NOTE.size + listed])
        if offset == _INLINE:
            return self._unpickled(memoryview(message)[-size:], sizes)
        try:
            return self._unpickled(self._slots.view(offset, size), sizes)
        finally:
            self._slots.release(offset)

    def _unpickled(self, contents: memoryview, sizes: Iterable[int]) -> Any:
        buffers = []
        for size in sizes:
            buffers.append((contents[: abs(size)], size < 0))  # a tensor's size is negative
            contents = contents[abs(size) :]
        return pickle.loads(contents, buffers=self._copies.of(buffers))


def pickled(value: Any, reduced: Reducer = views.reduced) -> tuple[list[Any], list[Any]]:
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
        _pickler(reduced)(file, 5, buffer_callback=stays_within).dump(value)
    except (pickle.PicklingError, AttributeError):  # a local class or function
        pieces.clear()
        buffers.clear()
        _by_value_pickler(reduced)(file, 5, stays_within).dump(value)
    return [e.raw() if type(e) is pickle.PickleBuffer else e for e in pieces], buffers


@functools.cache
def _pickler(reduced: Reducer) -> Any:
    return type("Pickler", (pickle.Pickler,), {"reducer_override": staticmethod(reduced)})


@functools.cache
def _by_value_pickler(reduced: Reducer) -> Any:
    from instrument.base import by_value

    class Pickler(by_value.Pickler):
        def reducer_override(self, value: Any) -> Any:
            found = reduced(value)
            return super().reducer_override(value) if found is NotImplemented else found

    return Pickler
