"""`key_averages()`: a row per name, with torch's attribute names and microseconds."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from instrument.analysis.device import self_device_ns
from instrument.base import text
from instrument.reading.capture import Capture

if TYPE_CHECKING:
    import pyarrow as pa

SORT_KEYS = (
    *("key", "count", "cpu_time", "cpu_time_total", "self_cpu_time_total", "cpu_memory_usage"),
    *("self_cpu_memory_usage", "device_time_total", "cuda_time_total"),
    *("self_device_time_total", "self_cuda_time_total"),
)


@dataclass
class Average:
    """`count` leaves out the calls that only found the end; their time is in the totals."""

    key: str
    scope: str
    count: int = 0
    exhausted: int = 0
    cpu_time_total: float = 0.0
    self_cpu_time_total: float = 0.0
    cpu_memory_usage: int = 0
    self_cpu_memory_usage: int = 0
    device_time_total: float = 0.0
    input_shapes: list[list[int]] = field(default_factory=list)
    stack: list[str] = field(default_factory=list)
    self_device_time_total: float = 0.0

    @property
    def cpu_time(self) -> float:
        return self.cpu_time_total / self.count if self.count else 0.0

    @property
    def cuda_time_total(self) -> float:
        return self.device_time_total

    @property
    def self_cuda_time_total(self) -> float:
        return self.self_device_time_total


class Averages(list[Average]):
    @property
    def self_cpu_time_total(self) -> float:
        return sum(row.self_cpu_time_total for row in self)

    def total_average(self) -> Average:
        """One row with the sums of all."""
        total = Average("Total", "")
        for name in [name for name, value in vars(total).items() if value == 0]:
            setattr(total, name, sum(getattr(row, name) for row in self))
        return total

    def table(self, sort_by: str | None = None, row_limit: int = 100, **layout: Any) -> str:
        """The rows as text, largest first by `sort_by`; a `row_limit` of -1 shows all.

        torch's arguments for column widths are accepted and have no effect.
        """
        if sort_by is not None and sort_by not in SORT_KEYS:
            raise ValueError(f"sort_by must be one of {', '.join(SORT_KEYS)}; not {sort_by!r}")
        rows = list(self)
        if sort_by is not None:
            rows.sort(key=lambda row: getattr(row, sort_by), reverse=sort_by != "key")
        rows = rows if row_limit is None or row_limit < 0 else rows[:row_limit]
        whole = self.self_cpu_time_total or 1

        def times(name: str) -> list[str]:
            return [text.duration(getattr(row, name) * 1000) for row in rows]

        columns = {
            "Name": [row.key for row in rows],
            "Self %": [f"{row.self_cpu_time_total / whole:.1%}" for row in rows],
            "Self": times("self_cpu_time_total"),
            "Total": times("cpu_time_total"),
            "Mean": times("cpu_time"),
            "Calls": [f"{row.count}" for row in rows],
        }
        if any(row.device_time_total for row in rows):
            columns["Self device"] = times("self_device_time_total")
            columns["Device"] = times("device_time_total")
        if any(row.cpu_memory_usage for row in rows):
            columns["Memory"] = [text.size(row.cpu_memory_usage) for row in rows]
        numeric = len(columns)
        if any(row.input_shapes for row in rows):
            columns["Input shapes"] = [str(row.input_shapes) for row in rows]
        if any(row.stack for row in rows):
            columns["Stack"] = [" < ".join(row.stack) for row in rows]
        lines = [tuple(columns), *zip(*columns.values(), strict=True)]
        return text.table(lines, left=(0, numeric, numeric + 1))

    def __str__(self) -> str:
        return self.table()


def key_averages(capture: Capture, by_shape: bool, stack_frames: int) -> Averages:
    if not isinstance(stack_frames, int) or stack_frames < 0:
        raise ValueError(f"group_by_stack_n must be a count of frames, not {stack_frames!r}")
    if (by_shape or stack_frames) and capture.span_count:
        return _from_spans(capture, by_shape, stack_frames)
    rows: dict[tuple[str, str], Average] = {}
    for site in capture.catalog.sites.values():
        if site.totals.spans:
            name, sums = (site.name, site.definition.scope), site.totals.sums
            row = rows.setdefault(name, Average(*name))
            row.count += site.totals.spans - sums.exhausted
            row.exhausted += sums.exhausted
            row.cpu_time_total += sums.total_ns / 1000
            row.self_cpu_time_total += sums.self_ns / 1000
            row.cpu_memory_usage += sums.memory_bytes
            row.self_cpu_memory_usage += sums.self_memory_bytes
            row.device_time_total += sums.device_ns / 1000
    if capture.span_count and any(row.device_time_total for row in rows.values()):
        for each in _from_spans(capture, False, 0):
            if (name := (each.key, each.scope)) in rows:
                rows[name].self_device_time_total = each.self_device_time_total
    return Averages(rows.values())


def _from_spans(capture: Capture, by_shape: bool, stack_frames: int) -> Averages:
    """Totals know no shapes or stacks, so these rows cover the spans still in the journal."""
    rows: dict[tuple[str, ...], Average] = {}
    on_device = self_device_ns(capture)
    for batch in capture.batches():
        for group in _groups(batch, by_shape, stack_frames, on_device):
            identity = (group["name"], group["scope"], group["shapes"], group["frames"])
            first = group["row_min"]
            if identity not in rows:
                shapes, stack = (batch[name][first].as_py() for name in ("input_shapes", "stack"))
                rows[identity] = Average(
                    *identity[:2],
                    input_shapes=(shapes or []) if by_shape else [],
                    stack=(stack or [])[:stack_frames],
                )
            row = rows[identity]
            row.count += group["row_count"]
            row.cpu_time_total += group["duration_ns_sum"] / 1000
            row.self_cpu_time_total += (group["self_ns_sum"] or 0) / 1000
            row.cpu_memory_usage += group["memory_bytes_sum"] or 0
            row.device_time_total += (group["device_ns_sum"] or 0) / 1000
            row.self_device_time_total += (group["self_device_ns_sum"] or 0) / 1000
    return Averages(rows.values())


def _groups(
    batch: pa.RecordBatch, by_shape: bool, stack_frames: int, on_device: Counter[int]
) -> Iterator[dict[str, Any]]:
    import pyarrow as pa
    import pyarrow.compute as pc

    shapes = frames = pa.nulls(batch.num_rows, pa.string())
    if by_shape:  # Arrow cannot group by lists, so they become text
        nested = batch["input_shapes"].cast(pa.list_(pa.list_(pa.string())))
        each = pc.binary_join_element_wise(pc.binary_join(nested.values, ","), "]", "")
        shapes = pc.binary_join(pa.ListArray.from_arrays(nested.offsets, each), "")
    if stack_frames:
        frames = pc.binary_join(pc.list_slice(batch["stack"], 0, stack_frames), "\n")
    self_device = pa.nulls(batch.num_rows, pa.int64())
    if on_device:
        self_device = pa.array([on_device[span] for span in batch["span_id"].to_pylist()])
    summed = ["duration_ns", "self_ns", "memory_bytes", "device_ns"]
    table = pa.table(
        {
            **{name: batch[name] for name in ("name", "scope", *summed)},
            "self_device_ns": self_device,
            "shapes": shapes,
            "frames": frames,
            "row": pa.array(range(batch.num_rows), pa.int64()),
        }
    ).filter(pc.invert(pc.is_in(batch["outcome"], pa.array(["exhausted", "open"]))))
    grouped = table.group_by(["name", "scope", "shapes", "frames"], use_threads=False)
    sums = [(name, "sum") for name in (*summed, "self_device_ns")]
    groups = grouped.aggregate([("row", "min"), ("row", "count"), *sums])
    yield from groups.sort_by("row_min").to_pylist()
