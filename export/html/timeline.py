"""The spans, reduced to what a page can hold: a row for each name on each thread."""

from __future__ import annotations

import base64
import gzip
import json
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from export.html.bins import Bins, Coverage
from export.html.colours import colour_of
from export.html.selection import Selection
from export.html.text import shortened
from export.numbering import Numbering, distinct
from export.progress import with_progress
from export.threads import ProcessId, Threads
from instrument.reading.capture import Capture

MOST_THREADS = 256
MOST_ROWS = 2048
MOST_CELLS = 500_000
MOST_BINS = 8192
MOST_SPANS = 100_000
MOST_BYTES = 3_000_000
QUEUE_BINS = 160
_NUMBERS = ("self_ns", "item", "step")
_TEXTS = ("outcome", "error", "key", "tags", "args")


class Timeline:
    """Two passes: the first finds the rows and the length of the run. Times are from `origin`.

    `moments` are Unix times to show in full detail. Rows named in `favoured` are kept first.
    """

    def __init__(
        self,
        capture: Capture,
        moments: Sequence[int],
        favoured: Sequence[str],
        queues: Sequence[str],
    ) -> None:
        self._threads, self._lanes, self._queues = Threads(), Numbering(), queues
        self._first_alike: dict[object, int] = {}
        self._earliest_end: dict[ProcessId, int] = {}  # with no pid
        self.longest: dict[str, int] = {}  # by name, with the spans inside
        self.origin = self.duration = self.span_count = 0
        self._rows = self._choose_rows(self._survey(capture), favoured)
        count = min(MOST_BINS, MOST_CELLS // max(1, len(self._rows)))
        self._coverage = Coverage(len(self._rows), count, self.duration)
        reductions = {"ready": "sum", "peak": "max", "calls": "sum"}
        self._occupancy = Bins(len(queues), QUEUE_BINS, self.duration, reductions)
        inside = [t - self.origin for t in moments if 0 <= t - self.origin <= self.duration]
        self._selection = Selection([0, *inside, self.duration], MOST_SPANS)
        row_of = {lane: row for row, lane in enumerate(self._rows)}
        self._row_of = pa.array(map(row_of.get, range(len(self._lanes.values))), pa.int64())
        self._spans_in_rows = 0
        for batch in with_progress(capture.batches(), capture.span_count):
            self._add(batch)
        self._has_dropped = {
            ProcessId(p.host, p.rank, p.worker, 0) for p in capture.processes if p.dropped
        }

    def _alike(self, number: int) -> int:
        """The threads and workers of each epoch are new, and take the rows of those before them."""
        thread = self._threads.values[number]
        place = thread.place if thread.place.worker is None else thread.place._replace(pid=0)
        name = re.sub(r"^Thread-\d+ (?=\(_pin_memory)", "", self._threads.name(number))
        return self._first_alike.setdefault((place, name), number)

    def _lanes_of(self, batch: pa.RecordBatch) -> pa.Array:
        pairs, places = distinct(self._threads.of(batch), batch["name"])
        lanes = (self._lanes.number((self._alike(thread), name)) for thread, name in pairs)
        return pa.array(lanes, pa.int64()).take(places)

    def _survey(self, capture: Capture) -> Counter[int]:
        """The time that each lane, a name on a thread, is busy."""
        busy: Counter[int] = Counter()
        times = []
        for batch in filter(len, capture.batches()):
            start, duration = batch["start_ns"], batch["duration_ns"]
            end = pc.add(start, duration)
            times += [pc.min(start).as_py(), pc.max(end).as_py()]
            lanes = pa.table({"lane": self._lanes_of(batch), "ns": duration, "end": end})
            groups = lanes.group_by("lane", use_threads=False)
            sums = groups.aggregate([("ns", "sum"), ("ns", "max"), ("end", "min")]).to_pydict()
            for lane, first, ns in zip(sums["lane"], sums["end_min"], sums["ns_max"], strict=True):
                thread, name = self._lanes.values[lane]
                self.longest[name] = max(ns, self.longest.get(name, 0))
                place = self._threads.values[thread].place._replace(pid=0)
                self._earliest_end[place] = min(first, self._earliest_end.get(place, first))
            busy.update(dict(zip(sums["lane"], sums["ns_sum"], strict=True)))
            self.span_count += batch.num_rows
        if times:
            self.origin, self.duration = min(times), max(times) - min(times)
        return busy

    def _choose_rows(self, busy: Counter[int], favoured: Sequence[str]) -> list[int]:
        """Threads share the rows evenly. Within one, the busiest is on top, as callers are."""
        lanes: dict[int, list[int]] = defaultdict(list)
        for lane, _ in busy.most_common():
            lanes[self._lanes.values[lane][0]].append(lane)

        def favour(lane: int) -> int:
            name = self._lanes.values[lane][1]
            return favoured.index(name) if name in favoured else len(favoured)

        def position(number: int) -> tuple[Any, ...]:
            thread = self._threads.values[number]
            return thread.place.order(), thread.tid != thread.place.pid, thread.tid, thread.torch

        threads = sorted(lanes, key=lambda thread: min(map(favour, lanes[thread])))[:MOST_THREADS]
        turns = [
            (turn, lane)
            for thread in threads
            for turn, lane in enumerate(sorted(lanes[thread], key=favour))
        ]
        kept = {lane for _, lane in sorted(turns)[:MOST_ROWS]}
        return [row for each in sorted(threads, key=position) for row in lanes[each] if row in kept]

    def _add(self, batch: pa.RecordBatch) -> None:
        start = pc.subtract(batch["start_ns"], self.origin)
        if batch["occupancy"].null_count < batch.num_rows:
            queue = pc.index_in(batch["name"], pa.array(self._queues, pa.string()))
            taken = pa.table([queue, start, batch["occupancy"]], ["queue", "time", "ready"])
            queue, time, ready = taken.drop_null().columns
            calls = pa.repeat(1, len(ready))
            self._occupancy.add(queue, time, ready=ready, peak=ready, calls=calls)
        spans = pa.table(
            {
                "row": self._row_of.take(self._lanes_of(batch)),
                "start": start,
                "end": pc.add(start, batch["duration_ns"]),
                **{name: batch[name] for name in ("span_id", *_NUMBERS, *_TEXTS)},
            }
        )
        if spans["row"].null_count:
            spans = spans.filter(spans["row"].is_valid())
        self._coverage.add(spans["row"], spans["start"], spans["end"])
        self._selection.add(spans)
        self._spans_in_rows += spans.num_rows

    @property
    def hidden_rows(self) -> int:
        return len(self._lanes.values) - len(self._rows)

    def occupancy(self) -> dict[str, list[tuple[int, float, int]]]:
        """For each queue, `(bin, mean, peak)` of the items that its consumer found ready."""
        series: dict[str, list[tuple[int, float, int]]] = {name: [] for name in self._queues}
        for cell in self._occupancy.cells().drop_null().to_pylist():
            queue, index = divmod(cell["cell"], QUEUE_BINS)
            series[self._queues[queue]].append((index, cell["ready"] / cell["calls"], cell["peak"]))
        return series

    def packed(self) -> str:
        """What timeline.js draws, as gzipped JSON in base64, with fewer spans until it fits."""
        if not self._spans_in_rows:
            return ""
        fixed = {
            "duration": self.duration,
            "threads": list(self._groups()),
            "binWidth": self._coverage.bins.width,
            "binCount": self._coverage.bins.count,
            "coverage": self._coverage.percentages().to_pylist(),
        }
        room = MOST_SPANS
        while True:
            spans, periods = self._selection.spans(room)
            whole = {
                **fixed,
                "total": self._spans_in_rows,
                "periods": [(max(0, start), min(self.duration, end)) for start, end in periods],
                "spans": _columns(spans),
            }
            text = json.dumps(whole, separators=(",", ":")).encode()
            packed = base64.b64encode(gzip.compress(text, compresslevel=4, mtime=0))
            if len(packed) <= MOST_BYTES or not room:
                return packed.decode()
            room = int(room * 0.8 * MOST_BYTES / len(packed))

    def _groups(self) -> Iterator[dict[str, Any]]:
        names: dict[int, list[str]] = defaultdict(list)
        for lane in self._rows:
            thread, name = self._lanes.values[lane]
            names[thread].append(name)
        for thread, rows in names.items():
            place = self._threads.values[thread].place
            role = place._replace(pid=0)
            # The journal is a ring, so what it has dropped is what ended first.
            kept_from = self._earliest_end[role] - self.origin if role in self._has_dropped else 0
            yield {
                "name": shortened(self._threads.name(thread)),
                "process": shortened(
                    str(place) if place.worker is None else str(role).replace(", pid 0", "")
                ),
                "keptFrom": kept_from,
                "rows": list(map(shortened, rows)),
                "colours": list(map(colour_of, rows)),
            }


def _columns(spans: pa.Table) -> dict[str, Any]:
    spans = spans.sort_by([("row", "ascending"), ("start", "ascending"), ("end", "descending")])
    start = spans["start"].combine_chunks()
    columns = {
        "row": spans["row"].to_pylist(),
        "gap": pc.coalesce(pc.pairwise_diff(start), start).to_pylist(),  # packs better than a time
        "duration": pc.subtract(spans["end"], start).to_pylist(),
        **{name: spans[name].to_pylist() for name in _NUMBERS},
    }
    for name in _TEXTS:
        texts = pc.dictionary_encode(spans[name].cast(pa.large_string()).combine_chunks())
        columns[name] = {
            "texts": [shortened(text) for text in texts.dictionary.to_pylist()],
            "indices": texts.indices.to_pylist(),
        }
    return columns
