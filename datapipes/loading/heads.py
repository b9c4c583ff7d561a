"""The stages of a pipe that the loop's own process reads, for workers to apply the last maps to."""

from __future__ import annotations

from typing import Any

from datapipes.core.pipe import Pipe
from datapipes.epoch.value import Epoch
from datapipes.loading import carried
from datapipes.loading.cursors import Cursor, Manner
from datapipes.loading.pieces import Piece
from datapipes.loading.recording import Steps
from datapipes.loading.samplers import Source


class Head(Source):
    """`size` items at a time, or single ones for None. Pieces take turns unless `one_by_one`."""

    def __init__(
        self,
        head: Pipe,
        manner: Manner,
        pieces: list[Piece],
        opened: Epoch,
        size: int | None,
        drop_last: bool,
        one_by_one: bool,
        is_resumed: bool,
    ) -> None:
        self.subject = head if manner.may_draw else None
        self._head, self._manner, self._opened = head, manner, opened
        self._size, self._drop_last, self._one_by_one = size, drop_last, one_by_one
        self._pieces = {each.key: each for each in pieces}
        self._cursors: dict[Any, Cursor] = {}
        self._seed, self._is_resumed = 0, is_resumed
        if pieces:
            self._cursor_of(self._next_piece())

    def _next_piece(self) -> Piece:
        pieces = self._pieces.values()
        return min(pieces, key=lambda each: each.key if self._one_by_one else each.turn)

    def _cursor_of(self, piece: Piece) -> Cursor:
        if piece.key not in self._cursors:
            if self._is_resumed:
                carried.restore(self._head, piece.carried, is_resized=False)
            cursor = Cursor(self._head, piece, self._manner, self._opened)
            self._cursors[piece.key] = cursor.open()
        return self._cursors[piece.key]

    def take(self, steps: Steps) -> Any:
        items, size = list[Any](), self._size or 1
        while self._pieces and len(items) < size:
            cursor = self._cursor_of(piece := self._next_piece())
            self._seed = hash((piece.seed, piece.position, piece.low))
            items += cursor.take(size - len(items))
            if len(items) == size:
                self._pieces[piece.key] = cursor.mark()
            else:
                del self._pieces[piece.key], self._cursors[piece.key]
        if len(items) < (size if self._drop_last else 1):
            raise StopIteration
        return items if self._size else items[0]

    def seed_of(self, seed: int, indices: Any) -> int:
        return self._seed

    def mark(self) -> Any:
        return tuple(self._pieces.values())
