"""Span ids as readers get them: below 2**53, so that a float64 holds each exactly.

A journal counts up from a random 62-bit point, which keeps processes apart with no coordination.
Readers get the low 53 bits. Two processes whose ids would then meet are moved apart.
"""

from __future__ import annotations

import dataclasses
from collections import defaultdict
from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from instrument.reading.totals import Process

if TYPE_CHECKING:
    import pyarrow as pa

LIMIT = 1 << 53
_UNCOUNTED = 1 << 20  # room for the ids of spans that are open or were abandoned


class _Range(NamedTuple):
    start: int  # as readers get it, unless it is moved
    size: int
    stored: int
    export: int
    process: int

    @classmethod
    def of(cls, process: Process) -> _Range:
        stored = process.id if process.first_span_id is None else process.first_span_id
        spans = sum(site.totals.spans for site in process.sites)
        size = min(max(0, spans), 1 << 44) + _UNCOUNTED
        return cls(stored % LIMIT, size, stored, process.export, process.id)

    @property
    def numbering(self) -> tuple[int, int]:
        """Ids with the same one differ already."""
        return self.export, self.stored // LIMIT


class SpanIds:
    def __init__(self, processes: Sequence[Process]) -> None:
        self._export = min((process.id for process in processes), default=0)
        self._starts: dict[int, int] = {}
        self._moved: dict[int, list[_Range]] = defaultdict(list)
        gaps, clashing, end, last = [], [], 0, None
        for each in sorted(map(_Range.of, processes)):
            if (each.start < end and each.numbering != last) or each.start + each.size > LIMIT:
                clashing.append(each)
                continue
            gaps.append(range(end, each.start))
            self._starts[each.process] = each.start
            end, last = max(end, each.start + each.size), each.numbering
        gaps.append(range(end, LIMIT))
        for each in clashing:
            widest = max(range(len(gaps)), key=lambda index: len(gaps[index]))
            self._starts[each.process] = gaps[widest].start
            gaps[widest] = gaps[widest][each.size :]
            self._moved[each.export].append(each)

    def in_batch(self, batch: pa.RecordBatch, export: int) -> pa.RecordBatch:
        """`export` is that of the processes whose spans these are."""
        import pyarrow.compute as pc

        for name in ("span_id", "parent_id", "link_id"):
            stored = batch[name]
            ids = pc.bit_wise_and(stored, LIMIT - 1)
            for each in self._moved.get(export, ()):
                offset = pc.subtract(stored, each.stored)
                within = pc.and_(pc.greater_equal(offset, 0), pc.less(offset, each.size))
                ids = pc.if_else(within, pc.add(offset, self._starts[each.process]), ids)
            index = batch.schema.get_field_index(name)
            batch = batch.set_column(index, batch.schema.field(index), ids)
        return batch

    def as_stored(self, process: Process) -> Process:
        """What to store beside spans that have these ids, so that files can be merged later."""
        start = self._starts[process.id]
        return dataclasses.replace(process, first_span_id=start, export=self._export)
