"""Folded stacks, the input of flamegraph.pl, inferno and speedscope."""

from __future__ import annotations

from collections import Counter
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from export.arrow import capture_of
from export.numbering import Numbering, distinct
from export.progress import with_progress
from instrument import Profile
from instrument.base.drafts import atomic
from instrument.base.text import printable
from instrument.profiles import StrPath
from instrument.reading.capture import Capture

# Only damaged data, with a span among its own ancestors, gets as far as these.
_MOST_DOUBLINGS = 16
_MOST_PASSES = 16
_WAITING = pa.schema({"parent": pa.int64(), "stack": pa.int64(), "ns": pa.int64()})


def to_folded(prof: Profile, path: StrPath) -> Path:
    """Write a line for each stack, `outer;inner nanoseconds` of self time, and return the path.

    >>> import instrument, tempfile
    >>> with instrument.profile() as prof, instrument.record_function("step"):
    ...     with instrument.record_function("load"):
    ...         pass
    >>> with tempfile.TemporaryDirectory() as folder:
    ...     to_folded(prof, f"{folder}/run.folded").read_text().split()[::2]
    ['step', 'step;load']

    In summary mode a stage's time goes under the stage that was first seen to call it.
    Work behind a queue has stacks of its own, and the queue's self time is its wait for that work.
    Dropped and open spans add no weight. In a name, ";", a leading "#" and control characters are
    written as escapes.
    """
    capture = capture_of(prof)
    with atomic(path) as file:
        for stack, ns in sorted((_from_spans(capture) + _from_totals(capture)).items()):
            file.write(f"{stack} {ns}\n".encode())
    return Path(path)


def _frame(name: str) -> str:
    r"""
    >>> print(_frame("a;b\n"))
    a\x3bb\n
    """
    frame = printable(name).replace(";", r"\x3b").strip() or "(unnamed)"
    return rf"\x23{frame[1:]}" if frame.startswith("#") else frame  # or the line is a comment


def _from_totals(capture: Capture) -> Counter[str]:
    weights: Counter[str] = Counter()
    frames = {key: _frame(site.name) for key, site in capture.catalog.sites.items()}
    for process in capture.processes:
        callers = {site.key: site.caller for site in process.sites}
        for site in process.sites if process.mode != "trace" else ():
            chain = {site.key: None}
            caller = site.caller
            while caller in callers and caller not in chain:
                chain[caller] = None
                caller = callers[caller]
            weights[";".join(frames[key] for key in reversed(chain))] += site.totals.sums.self_ns
    return weights


def _from_spans(capture: Capture) -> Counter[str]:
    """Spans come as they end, so time waits, summed by stack, for the batch with its parent."""
    stacks = _Stacks()
    for batch in with_progress(capture.batches(), capture.span_count):
        stacks.add(batch, weigh=True)
    # A span that outlives its parent, or has it in another process, has seen it go by.
    for _ in range(_MOST_PASSES):
        if not stacks.waiting.num_rows or not sum(map(stacks.add, capture.batches())):
            break
    stacks.settle(stacks.waiting)  # their parents were dropped, or began before the profile
    return stacks.weights


class _Stacks:
    def __init__(self) -> None:
        self.weights: Counter[str] = Counter()
        self.waiting = _WAITING.empty_table()  # the lower part of a stack, and the span above it
        self._texts = Numbering()

    def add(self, batch: pa.RecordBatch, weigh: bool = False) -> int:
        """Extend the stacks that wait for these spans, and return how many did."""
        found = pc.index_in(self.waiting["parent"], batch["span_id"]).combine_chunks()
        extended: int = len(found) - found.null_count
        if not extended and not weigh:
            return 0
        parent, stack = self._climb(batch)
        tables = [
            pa.table(
                [
                    pc.if_else(found.is_valid(), parent.take(found), self.waiting["parent"]),
                    self._join(stack.take(found), self.waiting["stack"].combine_chunks()),
                    self.waiting["ns"],
                ],
                _WAITING.names,
            )
        ]
        if weigh:
            tables.append(pa.table([parent, stack, batch["self_ns"].fill_null(0)], _WAITING.names))
        groups = pa.concat_tables(tables).group_by(["parent", "stack"], use_threads=False)
        sums = groups.aggregate([("ns", "sum")]).rename_columns({"ns_sum": "ns"})
        self.settle(sums.filter(sums["parent"].is_null()))
        self.waiting = sums.filter(sums["parent"].is_valid())
        return extended

    def settle(self, table: pa.Table) -> None:
        sums = table.group_by("stack", use_threads=False).aggregate([("ns", "sum")])
        for row in sums.to_pylist():
            self.weights[self._texts.values[row["stack"]]] += row["ns_sum"]

    def _climb(self, batch: pa.RecordBatch) -> tuple[pa.Array, pa.Array]:
        """Each span's nearest ancestor outside the batch, and its stack below that one.

        Each round doubles the height climbed, so a deep pipeline costs little more.
        """
        names, places = distinct(batch["name"])
        frames = [self._texts.number(_frame(name)) for (name,) in names]
        stack, parent = pa.array(frames, pa.int64()).take(places), batch["parent_id"]
        above = pc.index_in(parent, batch["span_id"])
        for _ in range(_MOST_DOUBLINGS):
            if above.null_count == len(above):
                break
            stack = self._join(stack.take(above), stack)
            parent = pc.if_else(above.is_valid(), parent.take(above), parent)
            above = above.take(above)
        return parent, stack

    def _join(self, outer: pa.Array, inner: pa.Array) -> pa.Array:
        texts, (pairs, places) = self._texts.values, distinct(outer, inner)
        joined = [
            below if top is None else self._texts.number(f"{texts[top]};{texts[below]}")
            for top, below in pairs
        ]
        return pa.array(joined, pa.int64()).take(places)
