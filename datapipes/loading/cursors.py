"""Reads one piece of a pipe, in any process, and keeps the account of where it stands."""

from __future__ import annotations

import pickle
from collections.abc import Iterator
from itertools import repeat
from time import perf_counter
from typing import Any, NamedTuple

from _native.stages.stage import enclosing
from _native.system.errors import pass_on_interrupt
from datapipes.core import peers
from datapipes.core.graph import own_methods, sources_first, users_function
from datapipes.core.pipe import Pipe
from datapipes.epoch import jobs, opening
from datapipes.epoch.upstream import upstream_of
from datapipes.epoch.value import Epoch
from datapipes.iter.mixing import SampleMultiplexer
from datapipes.loading import seeding
from datapipes.loading.pieces import Piece, Snapshot
from datapipes.resuming.demand import ResumeError
from datapipes.resuming.place import Place

SNAPSHOTS_COST = 0.005  # of the time; a resume reads on from the last one


class Manner(NamedTuple):
    """What a pipe's stages ask of its reader."""

    may_draw: bool
    may_reuse: bool  # a buffer, for its next item
    needs_each_snapshot: bool  # as reading on from an earlier one may give other items


def manner_of(head: Pipe, has_tail: bool) -> Manner:
    pipes = [each for each, _ in sources_first([head])]
    is_users = any(own_methods(e) or e._iterates_users_code() or e._is_indexed for e in pipes)
    has_weights = any(isinstance(each, SampleMultiplexer) for each in pipes)
    return Manner(
        is_users or any(map(users_function, pipes)),
        has_tail and (is_users or upstream_of(head).opens_other_pipes),
        has_weights or upstream_of(head).unordered,
    )


class Cursor:
    """`opened` is the epoch as this process has opened it, if it has."""

    def __init__(
        self, head: Pipe, piece: Piece, manner: Manner, opened: Epoch | None = None
    ) -> None:
        self._head, self._piece, self._manner = head, piece, manner
        self._job, self._held = piece.job._asdict(), list[Any]()
        self._read = piece.snapshot.position if piece.snapshot else 0
        self._position, self._has_ended, self._due = piece.position, False, 0.0
        epoch = (opened or Epoch(piece.job, 0, 0, {}))._replace(job=piece.job)
        self._epoch = epoch.as_in(piece.epoch, upstream_of(head).random)
        self.whole = opening.WholePass(head)
        self.whole.seed = piece.common_seed
        self._run(-1, self.whole.prepare, head, self._epoch)

    def open(self) -> Cursor:
        self._items: Any = self._run(-1, self._begin)
        return self

    def _begin(self) -> Iterator[Any]:
        place, snapshot = Place(), self._piece.snapshot
        place.is_root = place.is_a_piece = True
        if snapshot is not None:
            self.whole.board = None
        items = self._head._begin_again(place.within(self._epoch, self.whole), True)  # type: ignore[attr-defined]
        if snapshot is not None:
            state = snapshot.state
            items.load_state_dict(pickle.loads(state) if type(state) is bytes else state)
        return items  # type: ignore[no-any-return]

    def _run(self, position: int, function: Any, *args: Any) -> Any:
        token = enclosing.set(None)  # its epochs are its own, even within a pipeline
        try:
            with jobs.assuming(**self._job):
                if not self._manner.may_draw:
                    return function(*args)
                return seeding.seeded(hash((self._piece.seed, position)), function, *args)
        finally:
            enclosing.reset(token)

    def take(self, count: int) -> list[Any]:
        """Fewer only at its end."""
        if skip := self._piece.skip:
            self._piece = self._piece._replace(skip=0)
            self.take(skip)
        found: list[Any] = []
        while len(found) < count and (self._held or self._refill()):
            some = self._held[: count - len(found)]
            del self._held[: len(some)]
            self._position += len(some)
            found += some
        return found

    def _refill(self) -> bool:
        piece = self._piece
        while not (self._held or self._has_ended):
            start, items = self._read, list[Any]()
            size = piece.block - (start - piece.origin) % piece.block
            try:
                self._run(start, self._read_into, items, size)
            except BaseException:
                self._position = max(self._position, start + len(items))  # they go with the error
                raise
            finally:
                self._read += len(items)
            self._has_ended = len(items) < size
            if self._has_ended and self._read < self._position:
                raise ResumeError(
                    f"a share ends after {self._read} items, and had at least {self._position} "
                    "when the state was taken: its data has changed"
                )
            if self._read > self._position and piece.owns(start):
                self._position = max(self._position, start)
                self._held = items[self._position - start :]
        return bool(self._held)

    def _read_into(self, items: list[Any], count: int) -> None:
        found = map(next, repeat(self._items, count))  # `iter()` may start it again
        for item in map(_apart, found) if self._manner.may_reuse else found:
            items.append(item)

    def mark(self) -> Piece:
        """The piece, without what has been taken."""
        piece = self._piece
        is_due = self._manner.needs_each_snapshot or perf_counter() >= self._due
        if is_due and self._read == self._position and not self._has_ended:
            began = perf_counter()
            try:
                with jobs.assuming(**self._job):
                    state = pickle.dumps(self._items.state_dict())
                piece = piece._replace(snapshot=Snapshot(self._read, state))
            except Exception as error:  # nobody has asked for it, and an earlier one will do
                pass_on_interrupt(error)
            self._due = began + (perf_counter() - began) / SNAPSHOTS_COST
        self._piece = piece._replace(position=self._position)
        return self._piece


def _apart(item: Any) -> Any:
    """Maps get an item only after later ones have been read."""
    kind = type(item)
    if kind in (list, tuple):
        is_flat = not item or type(item[-1]) is type(item[0]) in (int, float, str)
        return kind(item if is_flat else map(_apart, item))
    if kind is dict:
        return {key: _apart(value) for key, value in item.items()}
    if peers.is_tensor(item):
        return item.clone()
    is_array = peers.is_instance(item, "numpy", "ndarray") and item.flags.writeable
    return item.copy() if kind is bytearray or is_array else item
