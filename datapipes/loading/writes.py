"""Notices writes to a dataset's arrays and long containers, without reading all of them.

Both ends of each are compared with a copy. The pages between them are shared with the other side
of a fork until one side writes to them, and Linux tells which pages a process has to itself.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import itertools
import mmap
import os
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from _native.system.extents import extent_at, extent_of
from datapipes.core import peers

EDGE = max(16 << 10, mmap.PAGESIZE)
BYTES_A_STEP = 32 << 20  # asking about these takes 0.1 to 0.2 ms
_OWN_PAGE = 0x81  # an entry's top byte in `pagemap`: present, private and mapped only here
_NOWHERE = 0, 0, b"", b""

Extent = tuple[int, int, bytes, bytes]


class _Pages(NamedTuple):
    path: str
    first: int
    length: int


class Writes:
    def __init__(self) -> None:
        self._readers: list[tuple[str, Callable[[], Extent]]] = []
        self._extents: list[Extent] = []
        self._kept: list[list[Any]] = []  # so that no new member gets an old one's address
        self._own: dict[_Pages, int] = {}  # how many of each were this process's after the fork
        self._always: list[_Pages] = []
        self._in_turn: collections.deque[_Pages] = collections.deque()

    @property
    def needs_a_worker(self) -> bool:
        """Once the last has left, all pages are this process's own."""
        return bool(self._own)

    def add_container(self, path: str, container: Any, members: Iterable[Any]) -> None:
        self._kept.append(list(itertools.islice(members, EDGE // 4)))
        self._add(path, functools.partial(extent_of, container, EDGE))

    def add_array(self, path: str, array: Any) -> None:
        """A tensor or a numpy array. A mapped file is the same for all processes."""
        if peers.is_tensor(array):
            self._add(path, functools.partial(_extent_of_tensor, array))
        elif not _is_mapped(array):
            self._add(path, functools.partial(_extent_of_array, array))

    def _add(self, path: str, read: Callable[[], Extent]) -> None:
        self._readers.append((path, read))
        self._extents.append(read())

    def after_fork(self) -> None:
        """The smallest are asked about at each step, and the rest take turns."""
        room = most = BYTES_A_STEP // mmap.PAGESIZE
        paths = {
            (size, start): path
            for (path, _), (start, size, *_) in zip(self._readers, self._extents, strict=True)
            if size > 2 * EDGE
        }
        for (size, start), path in sorted(paths.items()):
            first, end = start // mmap.PAGESIZE + 1, (start + size) // mmap.PAGESIZE
            parts = [_Pages(path, at, min(most, end - at)) for at in range(first, end, most)]
            room -= end - first
            (self._always if room >= 0 else self._in_turn).extend(parts)
        every = [*self._always, *self._in_turn]
        self._own = dict(zip(every, _count_own(every), strict=False))

    def written(self, everywhere: bool = False) -> str | None:
        for (path, read), before in zip(self._readers, self._extents, strict=True):
            if read() != before:
                return path
        if not self._own:
            return None
        asked = list(self._own) if everywhere else self._always + self._next_turn()
        counted = zip(asked, _count_own(asked), strict=False)
        return next((pages.path for pages, own in counted if own > self._own[pages]), None)

    def _next_turn(self) -> list[_Pages]:
        found: list[_Pages] = []
        room = BYTES_A_STEP // mmap.PAGESIZE
        while len(found) < len(self._in_turn) and (room := room - self._in_turn[0].length) >= 0:
            found.append(self._in_turn[0])
            self._in_turn.rotate(-1)
        return found


def _count_own(asked: list[_Pages]) -> list[int]:
    """Nothing on a system that does not tell."""
    with contextlib.suppress(OSError), open("/proc/self/pagemap", "rb", buffering=0) as file:
        entries = (os.pread(file.fileno(), 8 * each.length, 8 * each.first) for each in asked)
        return [each[7::8].count(_OWN_PAGE) for each in entries]
    return []


def _extent_of_tensor(tensor: Any) -> Extent:
    """A write through `.data`, as into a moving average's weights, leaves its version as it is."""
    try:
        if tensor.is_cpu and tensor.numel() and (start := tensor.data_ptr()):
            last = sum((n - 1) * by for n, by in zip(tensor.shape, tensor.stride(), strict=True))
            return extent_at(start, (last + 1) * tensor.element_size(), EDGE)
    except RuntimeError:  # it has no plain storage
        pass
    return _NOWHERE


def _extent_of_array(array: Any) -> Extent:
    if not array.size:
        return _NOWHERE
    reaches = [(n - 1) * by for n, by in zip(array.shape, array.strides, strict=True)]
    start = array.__array_interface__["data"][0] + sum(min(0, each) for each in reaches)
    return extent_at(start, sum(map(abs, reaches)) + array.itemsize, EDGE)


def _is_mapped(array: Any) -> bool:
    while peers.is_instance(array, "numpy", "ndarray"):
        array = array.base
    return isinstance(array.obj if type(array) is memoryview else array, mmap.mmap)
