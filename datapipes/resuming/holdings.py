"""Where the rows in a shuffle's buffer began, so that `pack` can make just those again.

They are strewn over many buffers' worth of documents, whose lengths only tokenizing would tell.
"""

from __future__ import annotations

import base64
import zlib
from itertools import accumulate, pairwise
from typing import Any

Start = tuple[int, int, int]  # a row's first document, the tokens of that before it, and its last


class _Table:
    """The rows that were held once `given` had left the buffer, and the last one that came."""

    def __init__(self, given: int, starts: dict[int, Start], text: str | None = None) -> None:
        self.given, self.starts, self._text = given, starts, text

    def text(self) -> str:
        if self._text is None:
            rows = sorted(self.starts)
            firsts, dones, lasts = zip(*map(self.starts.__getitem__, rows), strict=True)
            spans = [last - first for first, last in zip(firsts, lasts, strict=True)]
            steps = ([b - a for a, b in pairwise([0, *each])] for each in (rows, firsts))
            plain = "\n".join(",".join(map(str, each)) for each in (*steps, dones, spans))
            self._text = base64.b85encode(zlib.compress(plain.encode(), 1)).decode()
        return self._text


def _read(text: str) -> dict[int, Start]:
    lines = zlib.decompress(base64.b85decode(text)).split(b"\n")
    rows, firsts, dones, spans = (map(int, each.split(b",")) for each in lines)
    columns = zip(accumulate(rows), accumulate(firsts), dones, spans, strict=True)
    return {row: (first, done, first + span) for row, first, done, span in columns}


class Holdings:
    """`pack` adds to `starts`, and the shuffle says now and then which rows it still holds."""

    def __init__(self, saved: Any) -> None:
        self.saved = _read(saved[1]) if saved else {}
        self.starts = dict(self.saved)
        self._tables = [_Table(saved[0], self.saved, saved[1])] if saved else []

    def keep(self, given: int, taken: int, held: list[int]) -> None:
        starts = self.starts  # a prefetching thread may be adding later rows
        kept = {row: starts[row] for row in (*held, taken - 1) if row in starts}
        for row in list(starts):
            if row < taken and row not in kept:
                del starts[row]
        if taken - 1 in kept:
            self._tables = [*self._tables[-1:], _Table(given, kept)]

    def for_state(self, position: int) -> list[Any] | None:
        """An earlier table will do, as the rows after its last one are all made again."""
        fitting = [each for each in self._tables if each.given <= position]
        return [fitting[-1].given, fitting[-1].text()] if fitting else None
