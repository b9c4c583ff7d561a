"""Sums over equal stretches of time, in memory that does not grow with the number of spans."""

from __future__ import annotations

from collections.abc import Mapping

import pyarrow as pa
import pyarrow.compute as pc


class Bins:
    """A cell for each row and each of `count` stretches. `reductions` are "sum" or "max"."""

    def __init__(self, rows: int, count: int, duration: int, reductions: Mapping[str, str]) -> None:
        self.rows, self.count, self._reductions = rows, count, reductions
        self.width = duration // count + 1
        self._table = pa.schema(dict.fromkeys(["cell", *reductions], pa.int64())).empty_table()

    def add(self, row: pa.Array, time: pa.Array, **values: pa.Array) -> None:
        cell = pc.add(pc.multiply(row, self.count), pc.divide(time, self.width))
        added = self._reduced(pa.table({"cell": cell, **values}))
        self._table = pa.concat_tables([self._table, added])
        if self._table.num_rows > 2 * self.rows * self.count:
            self._table = self._reduced(self._table)

    def _reduced(self, table: pa.Table) -> pa.Table:
        groups = table.group_by("cell", use_threads=False).aggregate(list(self._reductions.items()))
        names = ["cell", *(f"{name}_{how}" for name, how in self._reductions.items())]
        return groups.select(names).rename_columns(self._table.column_names)

    def cells(self) -> pa.Table:
        """Every cell, row after row; null where nothing was added."""
        table = self._reduced(self._table)
        every = pc.cumulative_sum(pa.repeat(1, self.rows * self.count), -1)
        return table.take(pc.index_in(every, table["cell"].combine_chunks()))


class Coverage:
    """How much of each stretch a row's spans cover.

    Each start covers all time after it, and each end takes that back, so a span costs the same
    however many stretches it crosses.

    >>> coverage = Coverage(rows=1, count=4, duration=39)
    >>> coverage.add(pa.array([0]), pa.array([5]), pa.array([22]))
    >>> coverage.percentages().to_pylist()
    [50, 100, 20, 0]
    """

    def __init__(self, rows: int, count: int, duration: int) -> None:
        self.bins = Bins(rows, count, duration, {"opened": "sum", "late": "sum"})

    def add(self, row: pa.Array, start: pa.Array, end: pa.Array) -> None:
        width = self.bins.width
        for time, sign in ((start, 1), (end, -1)):
            late = pc.subtract(time, pc.multiply(pc.divide(time, width), width))
            self.bins.add(row, time, opened=pa.repeat(sign, len(row)), late=pc.multiply(late, sign))

    def percentages(self) -> pa.Array:
        """Rounded up, so that the briefest span shows."""
        cells, width = self.bins.cells(), self.bins.width
        opened, late = (cells[name].fill_null(0) for name in ("opened", "late"))
        covered = pc.subtract(pc.multiply(pc.cumulative_sum(opened), width), late)
        hundredfold = pc.multiply(pc.min_element_wise(covered, width), 100)
        return pc.divide(pc.add(hundredfold, width - 1), width)
