"""The Trace Event Format, which Perfetto and chrome://tracing open."""

from __future__ import annotations

import contextlib
import gzip
import itertools
import json
import os
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

import pyarrow as pa
import pyarrow.compute as pc

from export.arrow import capture_of
from export.json_columns import as_bytes, concat, encoded, objects, quoted, thousandths
from export.progress import with_progress
from export.threads import ProcessId, Thread, Threads
from instrument import Profile
from instrument.base.drafts import atomic
from instrument.base.warning import warn
from instrument.profiles import StrPath
from instrument.reading.capture import Capture

_ARGUMENTS = (
    *("item", "step", "key", "error", "args", "cpu_ns", "memory_bytes", "device_ns"),
    *("input_shapes", "stack"),
)
_ROWS_AT_ONCE = 1 << 14  # their text stays in the cache, and far below Arrow's 2 GB
_FIRST_SPARE_ID = 1 << 22  # above every Linux pid


def to_chrome_trace(prof: Profile, path_or_stream: StrPath | IO[Any]) -> Path | None:
    """Write a trace for ui.perfetto.dev, and return its path; None for a stream.

    >>> import instrument, io, json
    >>> with instrument.profile() as prof, instrument.record_function("step"):
    ...     pass
    >>> to_chrome_trace(prof, stream := io.StringIO())
    >>> [e["name"] for e in json.loads(stream.getvalue())["traceEvents"] if e["ph"] == "X"]
    ['step']

    A path that ends in ".gz" is compressed. A stream may be text or binary, and stays open.

    Time starts at the first span, and `otherData.origin_unix_ns` gives that moment in Unix time.
    A span is a slice on its thread. One from `begin()` or an asyncio task, held across a `yield`
    or still open is an async slice of its process. A queue's occupancy is a counter.

    An item that crosses a queue has an arrow, except between async slices. Perfetto ties an arrow
    to the slice that began last on its thread, which may be a child of the span that made the item.
    A pid or tid that another host has taken is replaced by one from 4,194,304 up.
    """
    capture = capture_of(prof)
    with _writer(path_or_stream) as write:
        if capture.processes and all(each.mode != "trace" for each in capture.processes):
            warn('a profile with mode="summary" keeps no spans for a Chrome trace')
        for chunk in _Trace(capture).chunks():
            write(chunk)
    return Path(path_or_stream) if isinstance(path_or_stream, str | os.PathLike) else None


@contextlib.contextmanager
def _writer(target: StrPath | IO[Any]) -> Iterator[Callable[[bytes], object]]:
    if isinstance(target, str | os.PathLike):
        with atomic(target) as file:
            if os.fspath(target).lower().endswith(".gz"):
                with gzip.GzipFile("", "wb", compresslevel=1, fileobj=file, mtime=0) as packed:
                    yield packed.write
            else:
                yield file.write
    elif not hasattr(target, "write"):
        kind = type(target).__name__
        raise TypeError(f"path_or_stream must be a path or have write(), not {kind}")
    elif _takes_text(target):
        yield lambda chunk: target.write(_ascii(chunk))
    else:
        yield target.write


def _takes_text(stream: IO[Any]) -> bool:
    """Its type does not tell: tempfile's and codecs' wrappers are no `TextIOBase`."""
    try:
        stream.write("")
    except TypeError:
        return False
    return True


def _ascii(chunk: bytes) -> str:
    """The same JSON whatever the stream's encoding."""
    if chunk.isascii():
        return chunk.decode()
    return re.sub(r"[^\x00-\x7f]+", lambda run: json.dumps(run[0])[1:-1], chunk.decode())


class _Trace:
    """Two passes: the first finds the threads, the links and the start of time."""

    def __init__(self, capture: Capture) -> None:
        self._capture, self._threads = capture, Threads()
        starts, links = [], []
        for spans in map(self._prepared, capture.batches()):
            starts.append(pc.min(spans["start_ns"]).as_py())
            linked = pc.and_(spans["link_id"].is_valid(), spans["nested"])
            links.append(spans.select(["link_id", "start_ns", "end_ns", "thread"]).filter(linked))
        # Unix time in microseconds leaves a float no room for nanoseconds.
        self._origin = min((start for start in starts if start is not None), default=0)
        self._links = [each for each in links if each.num_rows]
        self._link_ranges = [_range(each["link_id"]) for each in self._links]
        self._arrows_made = 0
        self._ids = _ids(self._threads.values)
        self._places = pa.array([f'"pid":{p},"tid":{t}' for p, t in self._ids], pa.string())
        names = map(self._threads.name, range(len(self._ids)))
        self._thread_names = quoted(pa.array(names, pa.string()))

    def _prepared(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        # An open span may be one from begin(), so it is not known to nest.
        nested = pc.and_(pc.equal(batch["kind"], "call"), pc.not_equal(batch["outcome"], "open"))
        return (
            batch.append_column("thread", self._threads.of(batch))
            .append_column("end_ns", pc.add(batch["start_ns"], batch["duration_ns"]))
            .append_column("nested", nested)
        )

    def chunks(self) -> Iterator[bytes]:
        about = {"origin_unix_ns": str(self._origin), "dropped_spans": self._capture.dropped}
        names = ",\n".join(map(json.dumps, self._names()))
        yield f'{{"traceEvents":[\n{names}'.encode()
        for batch in with_progress(self._capture.batches(), self._capture.span_count):
            spans = self._prepared(batch)
            # Of two spans with one start, a viewer takes the first for the parent.
            keys = [("start_ns", "ascending"), ("end_ns", "descending"), ("span_id", "ascending")]
            order = pc.sort_indices(spans, keys)
            for offset in range(0, spans.num_rows, _ROWS_AT_ONCE):
                part = spans.take(order.slice(offset, _ROWS_AT_ONCE))
                yield from map(as_bytes, itertools.chain(self._slices(part), self._counters(part)))
            yield from map(as_bytes, self._arrows(spans))
        yield f'\n],"displayTimeUnit":"ns","otherData":{json.dumps(about)}}}\n'.encode()

    def _names(self) -> Iterator[dict[str, Any]]:
        def metadata(kind: str, pid: int, tid: int, **args: object) -> dict[str, Any]:
            return {"ph": "M", "name": kind, "pid": pid, "tid": tid, "args": args}

        pids: dict[ProcessId, int] = {}
        for number, (pid, tid) in enumerate(self._ids):
            pids[self._threads.values[number].place] = pid
            yield metadata("thread_name", pid, tid, name=self._threads.name(number))
        for index, place in enumerate(sorted(pids, key=ProcessId.order)):
            yield metadata("process_name", pids[place], pids[place], name=str(place))
            yield metadata("process_sort_index", pids[place], pids[place], sort_index=index)

    def _events(self, phase: str, thread: pa.Array, time: pa.Array, *rest: Any) -> pa.Array:
        stamp, place = thousandths(pc.subtract(time, self._origin)), self._places.take(thread)
        return concat(f',\n{{"ph":"{phase}",', place, ',"ts":', stamp, *rest, "}")

    def _slices(self, spans: pa.RecordBatch) -> Iterator[pa.Array]:
        """A slice on its thread, or for a span that may overlap others an async pair."""
        loose = spans.filter(pc.invert(spans["nested"]))
        nested = spans.filter(spans["nested"]) if loose.num_rows else spans
        duration, arguments = thousandths(nested["duration_ns"]), _arguments(nested)
        rest = (',"dur":', duration, *_label(nested), ',"args":', arguments)
        yield self._events("X", nested["thread"], nested["start_ns"], *rest)
        if loose.num_rows:
            thread = loose["thread"]
            label = (*_label(loose), ',"id2":{"local":"', loose["span_id"], '"}')
            arguments = _arguments(loose, thread=self._thread_names.take(thread))
            yield concat(
                self._events("b", thread, loose["start_ns"], *label, ',"args":', arguments),
                self._events("e", thread, loose["end_ns"], *label),
            )

    def _counters(self, spans: pa.RecordBatch) -> Iterator[pa.Array]:
        if spans["occupancy"].null_count < spans.num_rows:
            taken = spans.select(["thread", "start_ns", "name", "occupancy"]).drop_null()
            rest = (',"name":', quoted(taken["name"]), ',"args":{"ready":', taken["occupancy"], "}")
            yield self._events("C", taken["thread"], taken["start_ns"], *rest)

    def _arrows(self, spans: pa.RecordBatch) -> Iterator[pa.Array]:
        """Both ends of each arrow that leaves these spans, so that none dangles.

        Perfetto ties an end to the slice that began last, so each is as early as it can be.
        """
        if not self._links or not spans.num_rows:
            return
        low, high = _range(spans["span_id"])
        for links, (first, last) in zip(self._links, self._link_ranges, strict=True):
            if last < low or high < first:
                continue
            makers = spans.select(["thread", "start_ns", "nested"]).take(
                pc.index_in(links["link_id"], spans["span_id"])
            )
            # An arrow cannot point back in time, as it would if hosts' clocks differed.
            arrives = pc.max_element_wise(makers["start_ns"], links["start_ns"])
            sound = pc.and_(makers["nested"], pc.less(arrives, links["end_ns"]))
            ends = [makers["thread"], makers["start_ns"], links["thread"], arrives]
            source, leaves, target, arrives = (column.filter(sound) for column in ends)
            ids = pc.cumulative_sum(pa.repeat(1, len(source)), self._arrows_made)
            self._arrows_made += len(ids)
            label = (',"cat":"queue","name":"item","id":', ids)
            yield concat(
                self._events("s", source, leaves, *label),
                self._events("f", target, arrives, *label, ',"bp":"e"'),
            )


def _range(column: pa.Array) -> tuple[int, int]:
    bounds = pc.min_max(column).as_py()
    return bounds["min"], bounds["max"]


def _ids(threads: list[Thread]) -> list[tuple[int, int]]:
    """Each thread's pid and tid: the real ones, unless another host or process has taken them."""
    given: dict[Thread, int] = {}
    taken, spare = {0}, itertools.count(_FIRST_SPARE_ID)

    def unique(thread: Thread) -> int:
        if thread not in given:
            number = 0 if thread.torch else thread.tid
            while number in taken or not 0 < number < 1 << 31:
                number = next(spare)
            taken.add(given.setdefault(thread, number))
        return given[thread]

    pids = [unique(Thread(thread.place, thread.place.pid, False)) for thread in threads]
    return list(zip(pids, map(unique, threads), strict=True))


def _label(spans: pa.RecordBatch) -> tuple[Any, ...]:
    return ',"cat":', quoted(spans["scope"]), ',"name":', quoted(spans["name"])


def _arguments(spans: pa.RecordBatch, **more: pa.Array) -> pa.Array:
    rows, outcome, tags = spans.num_rows, spans["outcome"], spans["tags"]
    members = {name: encoded(spans[name]) for name in _ARGUMENTS if spans[name].null_count < rows}
    members["outcome"] = pc.if_else(pc.equal(outcome, "ok"), None, quoted(outcome))
    if tags.null_count < rows:
        used = pc.dictionary_encode(tags.indices)
        texts = map(_tags, tags.dictionary.take(used.dictionary).to_pylist())
        members["tags"] = pa.array(texts, pa.string()).take(used.indices)
    return objects(members | more, rows)


def _tags(text: str) -> str:
    """As an object, unless a strict parser would refuse it."""
    try:
        strict = json.dumps(json.loads(text), ensure_ascii=False, allow_nan=False)
        return strict.encode().decode()
    except (ValueError, RecursionError):
        return json.dumps(text)
