"""Spans as Python objects with torch's attribute names, each made only when it is asked for."""

from __future__ import annotations

import functools
import json
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, overload

import pyarrow as pa
import pyarrow.compute as pc

from instrument.analysis.averages import Averages, key_averages
from instrument.reading.capture import Capture
from instrument.reading.columns import SCHEMA

_PAGE = 1024


class Interval(NamedTuple):
    """Microseconds since the profile's first span began."""

    start: float
    end: float

    def elapsed_us(self) -> float:
        return self.end - self.start


class Event:
    """One span. Besides torch's names, each column of the span table is an attribute.

    As in torch, `key` is the name and times are µs of wall time. The column `key` is `sample_key`.
    """

    def __init__(self, events: Events, row: dict[str, Any]) -> None:
        self._events = events
        vars(self).update(row)
        self.id: int = row["span_id"]
        self.name: str = row["name"]
        self.key: str = row["name"]
        self.sample_key: str | None = row["key"]
        self.count = 1
        self.thread: int = row["tid"]
        self.is_async: bool = row["kind"] == "async"
        self.cpu_time = self.cpu_time_total = row["duration_ns"] / 1000
        self.self_cpu_time_total: float = (row["self_ns"] or 0) / 1000
        self.device_time_total = self.cuda_time_total = (row["device_ns"] or 0) / 1000
        self.cpu_memory_usage: int = row["memory_bytes"] or 0
        start = row["start_ns"] - events.origin_ns
        self.time_range = Interval(start / 1000, (start + row["duration_ns"]) / 1000)
        self.input_shapes: list[list[int]] = row["input_shapes"] or []
        self.stack: list[str] = row["stack"] or []
        self.tags: dict[str, Any] = json.loads(row["tags"] or "{}")

    def __getattr__(self, name: str) -> Any:  # for type checkers: the columns
        raise AttributeError(f"an event has no attribute {name!r}")

    @property
    def cpu_parent(self) -> Event | None:
        return self._events.by_id(self.parent_id)

    @property
    def cpu_children(self) -> list[Event]:
        return self._events.children_of(self.id)

    def __repr__(self) -> str:
        return f"<Event {self.name!r} {self.cpu_time:.3f} µs, {self.outcome}, thread {self.thread}>"


class Events(Sequence[Event]):
    """All spans in start order, a parent before a child that shares its start."""

    def __init__(self, capture: Capture) -> None:
        self._capture = capture
        self._table = capture.table()
        self._order = pc.sort_indices(
            self._table.select(["start_ns", "span_id"]),
            [("start_ns", "ascending"), ("span_id", "ascending")],
        )
        self._pages: dict[int, list[Event]] = {}
        self.origin_ns: int = pc.min(self._table["start_ns"]).as_py() or 0
        self._length: int = self._table.num_rows

    def __len__(self) -> int:
        return self._length

    @overload
    def __getitem__(self, index: int) -> Event: ...
    @overload
    def __getitem__(self, index: slice) -> list[Event]: ...
    def __getitem__(self, index: int | slice) -> Event | list[Event]:
        picked = range(self._length)[index]
        return self._fetch(picked) if isinstance(picked, int) else list(map(self._fetch, picked))

    def __iter__(self) -> Iterator[Event]:
        return map(self._fetch, range(self._length))

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, list | Events):
            return NotImplemented
        return len(self) == len(other) and list(self) == list(other)

    __hash__ = None  # type: ignore[assignment]

    def __repr__(self) -> str:
        return f"<{len(self):,} events>"

    def _fetch(self, index: int) -> Event:
        page, offset = divmod(index, _PAGE)
        if page not in self._pages:
            rows = self._whole.take(self._order.slice(page * _PAGE, _PAGE)).cast(SCHEMA)
            self._pages[page] = [Event(self, row) for row in rows.to_pylist()]
        return self._pages[page][offset]

    @functools.cached_property
    def _whole(self) -> pa.Table:
        self._table = self._table.unify_dictionaries().combine_chunks()
        return self._table

    def _column(self, name: str) -> list[Any]:
        return self._table[name].take(self._order).to_pylist()  # type: ignore[no-any-return]

    @functools.cached_property
    def _positions(self) -> dict[int, int]:
        return {id: index for index, id in enumerate(self._column("span_id"))}

    @functools.cached_property
    def _children(self) -> dict[int | None, list[int]]:
        return _positions_by(self._column("parent_id"))

    def by_id(self, id: int | None) -> Event | None:
        position = None if id is None else self._positions.get(id)
        return None if position is None else self[position]

    def children_of(self, id: int) -> list[Event]:
        return [self[position] for position in self._children.get(id, ())]

    def by_thread(self) -> list[list[Event]]:
        threads = zip(*map(self._column, ("host", "pid", "tid")), strict=True)
        return [[self[i] for i in each] for each in _positions_by(list(threads)).values()]

    def key_averages(
        self, group_by_input_shape: bool = False, group_by_stack_n: int = 0
    ) -> Averages:
        return key_averages(self._capture, group_by_input_shape, group_by_stack_n)

    def table(self, sort_by: str | None = None, row_limit: int = 100, **layout: Any) -> str:
        return self.key_averages().table(sort_by, row_limit, **layout)

    def __reduce__(self) -> tuple[Any, ...]:
        return Events, (self._capture,)


def _positions_by(values: list[Any]) -> dict[Any, list[int]]:
    positions = defaultdict(list)
    for position, value in enumerate(values):
        positions[value].append(position)
    return positions
