"""Carries journals from Ray workers to the driver, through the key-value store of Ray's head.

A worker records into a directory of its own, and posts what has changed there as updates. The
driver unpacks them into its run directory. Neither side ever waits for the other, so a worker
may die at any time.
"""

from __future__ import annotations

import os
import pickle
import threading
import zlib
from collections.abc import Iterator
from typing import Any, NamedTuple

from more_itertools import chunked

from _native.journal import blocks, totals
from instrument.base.drafts import atomic
from instrument.writing.files import SPANS, TOTALS
from instrument.writing.session import SECTION_MARK, Session

_STORE = {"namespace": b"pipespan", "timeout": 10}
_PIECES_PER_PARCEL = 64
_PARCELS_PER_FETCH = 32


class Piece(NamedTuple):
    """A whole `.totals` file, or one block of a `.spans` file."""

    name: str
    offset: int
    data: bytes


def is_open(store: Any, address: str) -> bool:
    """Does the inbox with this address still take updates?"""
    return bool(store.internal_kv_exists(address.encode(), **_STORE))


class Inbox:
    """The driver's end, for one section of a profile. Workers record under its `address`."""

    def __init__(self, session: Session, store: Any) -> None:
        self.session, self.address = session, f"{session.id}{SECTION_MARK}{os.urandom(4).hex()}"
        self._store, self._lock, self._open = store, threading.Lock(), True
        store.internal_kv_put(self.address.encode(), b"open", True, **_STORE)

    def collect(self, close: bool = False) -> None:
        with self._lock:
            if not self._open:
                return
            self._open = not close
            keys = sorted(self._store.internal_kv_keys(f"{self.address}/".encode(), **_STORE))
            for some in chunked(keys, _PARCELS_PER_FETCH):
                updates = self._store.internal_kv_multi_get(some, **_STORE)
                pieces = [
                    piece for key in some for piece in pickle.loads(zlib.decompress(updates[key]))
                ]
                self._unpack(pieces)
                for key in () if close else some:
                    self._store.internal_kv_del(key, False, **_STORE)
            if close:
                self._store.internal_kv_del(self.address.encode(), True, **_STORE)

    def _unpack(self, pieces: list[Piece]) -> None:
        if self.session.directory is None:
            return
        latest = {piece.name: piece for piece in pieces if piece.name.endswith(TOTALS)}
        ring = [piece for piece in pieces if piece.name not in latest]
        try:
            # Blocks first, so that a reader never finds totals that promise more than is there.
            for name, offset, data in [*ring, *latest.values()]:
                path = os.path.join(self.session.directory, os.path.basename(name))
                if name in latest:
                    with atomic(path, 0o600) as whole:
                        whole.write(data)
                    continue
                with open(os.open(path, os.O_WRONLY | os.O_CREAT, 0o600), "wb") as file:
                    file.seek(offset)
                    file.write(data)
        except OSError as error:
            self.session.warn_of_disk(error)


class Outbox:
    """A worker's end. It also posts the journals of the worker's child processes."""

    def __init__(self, session: Session, store: Any) -> None:
        self.session, self.address = session, session.id
        self._store, self._lock = store, threading.Lock()
        self._sender, self._updates = os.urandom(6).hex(), 0
        self._posted: dict[str, tuple[bytes, int]] = {}  # each journal's totals and full blocks

    def post(self) -> None:
        with self._lock:
            for path, data in self._journals():
                before, first = self._posted.get(path, (b"", 0))
                if data == before:
                    continue
                raw = totals.parse(data)
                end = (blocks.describe(raw["tail"]) or (0, 0))[0]
                stem = path.removesuffix(TOTALS)
                name = f"{os.path.basename(stem)}-{self._sender}"
                if end > first and self.session.options.mode == "trace":
                    found = _blocks(stem + SPANS, raw["block_size"], range(first, end))
                    for some in chunked(found, _PIECES_PER_PARCEL):
                        self._put([Piece(name + SPANS, *block) for block in some])
                self._put([Piece(name + TOTALS, 0, data)])
                self._posted[path] = data, end

    def withdraw(self) -> None:
        """Take back what was posted after the driver had left."""
        with self._lock:
            self._store.internal_kv_del(f"{self.address}/{self._sender}/".encode(), True, **_STORE)

    def _journals(self) -> Iterator[tuple[str, bytes]]:
        directory = self.session.directory or ""
        for name in os.listdir(directory):
            if not name.endswith(TOTALS):
                continue
            path = os.path.join(directory, name)
            # Other threads go on writing, and only the writer can give one instant.
            writer = self.session.journals.get(name.removesuffix(TOTALS).partition("-")[2])
            if writer is not None:
                yield path, writer.snapshot()
            else:
                with open(path, "rb") as file:
                    yield path, file.read()

    def _put(self, pieces: list[Piece]) -> None:
        self._updates += 1
        key = f"{self.address}/{self._sender}/{self._updates:012}".encode()
        self._store.internal_kv_put(key, zlib.compress(pickle.dumps(pieces), 1), True, **_STORE)


def _blocks(path: str, size: int, serials: range) -> Iterator[tuple[int, bytes]]:
    """The blocks with these serial numbers that the ring still has, and their offsets."""
    with open(path, "rb") as file:
        fd = file.fileno()
        for offset in range(0, os.fstat(fd).st_size - size + 1, size):
            state = blocks.describe(os.pread(fd, blocks.HEADER_SIZE, offset))
            if state is not None and state[0] in serials:
                data = os.pread(fd, size, offset)
                # The writer overwrites the header first, so an unchanged one vouches for all.
                if blocks.describe(os.pread(fd, blocks.HEADER_SIZE, offset)) == state:
                    yield offset, data
