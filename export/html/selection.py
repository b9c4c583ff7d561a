"""Which spans a page has room for: the longest, and all that are near a moment of interest."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import pyarrow as pa
import pyarrow.compute as pc


class _Least:
    """Of the rows seen so far, those whose "cost" is below a limit that falls to keep them few."""

    def __init__(self) -> None:
        self.limit = (1 << 63) - 1
        self.tables: list[pa.Table] = []

    def add(self, spans: pa.Table, cost: pa.Array, room: int) -> None:
        self.tables.append(spans.append_column("cost", cost).filter(pc.less(cost, self.limit)))
        if sum(table.num_rows for table in self.tables) > 2 * room:
            self.trim(room)

    def trim(self, room: int) -> pa.Table:
        table = pa.concat_tables(self.tables)
        if table.num_rows > room:
            cost = table["cost"].combine_chunks()
            self.limit = cost[pc.partition_nth_indices(cost, pivot=room)[room].as_py()].as_py()
            table = table.filter(pc.less(cost, self.limit))
        self.tables = [table]
        return table


class Selection:
    def __init__(self, moments: Sequence[int], room: int) -> None:
        self._moments, self._room = moments, room
        self._near, self._long = _Least(), _Least()

    def add(self, spans: pa.Table) -> None:
        start, end = spans["start"], spans["end"]
        # Negative for a span that is running at that moment.
        gaps = (
            pc.max_element_wise(pc.subtract(start, t), pc.subtract(t, end)) for t in self._moments
        )
        self._near.add(spans, functools.reduce(pc.min_element_wise, gaps), self._room)
        self._long.add(spans, pc.subtract(start, end), self._room // 4)

    def spans(self, room: int) -> tuple[pa.Table, list[tuple[int, int]]]:
        """The spans, and the periods in which none is left out. `room` may only fall."""
        near, long = self._near.trim(room), self._long.trim(room // 4)
        others = long.filter(pc.invert(pc.is_in(long["span_id"], near["span_id"].combine_chunks())))
        periods: list[tuple[int, int]] = []
        for moment in sorted(self._moments) if self._near.limit > 0 else ():
            start, end = moment - self._near.limit + 1, moment + self._near.limit - 1
            if periods and start <= periods[-1][1]:
                start = periods.pop()[0]
            periods.append((start, end))
        return pa.concat_tables([near, others]), periods
