"""Files and connections that a dataset had open when its workers were forked, and their use."""

from __future__ import annotations

import fcntl
import io
import os
import socket
import stat
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

from _native.stages import tallies
from _native.system.errors import pass_on_interrupt
from instrument.adapters.dataloader.dataset_state import file_under, state_of
from instrument.reading.tallies import DESCRIPTOR
from instrument.stage import Stage

WATCHED_BATCHES = 8
MOST_DESCRIPTORS = 64
_RECEIVED = slice(128, 136)  # the count of bytes in Linux's tcp_info


class Handle(NamedTuple):
    path: str
    value: Any
    descriptors: dict[int, int]  # that it may read through, with their offsets at the fork


class Mark(NamedTuple):
    """The position moves when any process reads, unless by `pread` or a memory map."""

    position: object
    size: int | None = None

    def was_read_since(self, earlier: Mark) -> bool:
        """A file that has grown is being written, as a log is."""
        return self.position != earlier.position and self.size == earlier.size


forking: list[Handle] = []  # while workers start, and so in them


def before_fork(dataset: object) -> None:
    state = state_of(dataset, summarises=False)
    if state.locks:  # the workers may take turns
        return
    for path, value in state.opened.items():
        if (file := file_under(value)) is not None:
            numbers = [io.FileIO.fileno(file)]
        else:
            numbers = [] if issubclass(type(value), socket.socket) else list(_files_being_read())
        offsets = {number: at for number in numbers if (at := _offset(number)) is not None}
        forking.append(Handle(path, value, offsets))


def _files_being_read() -> Iterator[int]:
    """A library's reader does not say which is its own."""
    names = os.listdir("/proc/self/fd") if os.path.isdir("/proc/self/fd") else []
    for number in map(int, names[: 16 * MOST_DESCRIPTORS]):
        try:
            reads_only = fcntl.fcntl(number, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY
            is_a_file = reads_only and stat.S_ISREG(os.fstat(number).st_mode)
            if is_a_file and b"\0" in os.pread(number, 512, 0):  # text is the program's own
                yield number
        except OSError as error:  # the listing's own is closed by now
            pass_on_interrupt(error)


def _offset(descriptor: int) -> int | None:
    """A file object's own `tell` would change what it has cached."""
    try:
        return os.lseek(descriptor, 0, os.SEEK_CUR)
    except OSError as error:
        pass_on_interrupt(error)
        return None


def _parents_offset(descriptor: int) -> int | None:
    try:
        with open(f"/proc/{os.getppid()}/fdinfo/{descriptor}") as file:
            return int(file.readline().split()[1])
    except OSError as error:
        pass_on_interrupt(error)
        return None


def _received(connection: socket.socket) -> bytes | None:
    if sys.platform != "linux":
        return None
    try:
        info = socket.socket.getsockopt(connection, socket.IPPROTO_TCP, socket.TCP_INFO, 136)
    except OSError as error:
        pass_on_interrupt(error)
        return None
    return info[_RECEIVED]


def _size(descriptor: int) -> int | None:
    try:
        return os.fstat(descriptor).st_size
    except OSError as error:
        pass_on_interrupt(error)
        return None


def _marks(handle: Handle) -> dict[int, Mark]:
    if issubclass(type(handle.value), socket.socket):
        return {-1: Mark(_received(handle.value))}
    return {number: Mark(_offset(number), _size(number)) for number in handle.descriptors}


class Inherited:
    """In a worker: which of those handles move while it fetches its first batches."""

    def __init__(self, stage: Stage) -> None:
        self.stage, self.handles, self.batches = stage, forking[:MOST_DESCRIPTORS], 0
        forking.clear()
        self.marks: list[dict[int, Mark]] = []

    def before_batch(self) -> None:
        self.marks = list(map(_marks, self.handles))

    def after_batch(self, dataset: object) -> bool:
        """False once it needs no more."""
        self.batches += 1
        moved = [
            handle
            for handle, before in zip(self.handles, self.marks, strict=True)
            if any(
                mark.was_read_since(before[number]) and self._is_shared(handle, number)
                for number, mark in _marks(handle).items()
            )
        ]
        # A worker that has opened its own has closed the inherited one, or let go of it.
        held = set(map(id, state_of(dataset, summarises=False).opened.values() if moved else ()))
        for handle in moved:
            if id(handle.value) in held:
                is_a_connection = issubclass(type(handle.value), socket.socket)
                tallies.put(self.stage, DESCRIPTOR + handle.path, [is_a_connection])
        self.handles = [each for each in self.handles if not any(each is one for one in moved)]
        return bool(self.handles) and self.batches < WATCHED_BATCHES

    @staticmethod
    def _is_shared(handle: Handle, descriptor: int) -> bool:
        """A library's reader may have opened its file again, under the same number."""
        if descriptor < 0 or file_under(handle.value) is not None:
            return True
        return _parents_offset(descriptor) not in (None, handle.descriptors[descriptor])
