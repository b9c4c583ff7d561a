"""`pipespan where`."""

from __future__ import annotations

import contextlib
import os
import time
from collections import defaultdict
from typing import Any

import click
import psutil
import pyarrow.compute as pc

from export.cli.snapshot import Snapshot, take_snapshot
from export.cli.sources import profiles_argument
from instrument.base.text import duration, printable, table
from instrument.diagnosis import deaths, hangs, stuck_threads
from instrument.reading.stalls import Stall
from instrument.reading.totals import Process

DEEPEST_INDENT = 16
SHORTEST_SHOWN_NS = 100_000_000
Span = dict[str, Any]


@click.command("where")
@profiles_argument
def command(paths: tuple[str, ...]) -> None:
    """Explain why a run hangs, or where it was when it died."""
    seen = take_snapshot(paths)
    catalog = seen.capture.catalog
    stuck = [each for each in stuck_threads.all_in(catalog) if hangs.matters(*each, catalog)]
    paragraphs = [*hangs.summary(catalog), *_threads(seen, stuck, open_spans(seen))]
    click.echo("\n\n".join(paragraphs) or _progress(seen))


def left_open(seen: Snapshot) -> str:
    """The open spans of threads that the report has not explained; "" if there are none."""
    told = {(p.host, p.pid, stall.tid) for p, stall in hangs.hung_threads(seen.capture.catalog)}
    rest = [spans for spans in open_spans(seen) if _identity(spans[0]) not in told]
    return "\n\n".join(_threads(seen, [], rest))


def open_spans(seen: Snapshot) -> list[list[Span]]:
    """Each thread's, the outermost first."""
    threads: dict[tuple[Any, ...], list[Span]] = defaultdict(list)
    for batch in seen.capture.batches():
        for span in batch.filter(pc.equal(batch["outcome"], "open")).to_pylist():
            role = (-1 if span[name] is None else span[name] for name in ("rank", "worker"))
            threads[(*role, span["host"] or "", span["pid"], span["tid"])].append(span)
    return [
        sorted(threads[thread], key=lambda span: (span["start_ns"], span["span_id"]))
        for thread in sorted(threads)
    ]


def thread_of(span: Span) -> str:
    known = [f"{name} {span[name]}" for name in ("rank", "worker", "pid") if span[name] is not None]
    return ", ".join([*known, f"thread {span['thread_name'] or span['tid']}"])


def _identity(span: Span) -> tuple[str, int, int]:
    return span["host"], span["pid"], span["tid"]


def _threads(
    seen: Snapshot, stuck: list[tuple[Process, Stall]], rest: list[list[Span]]
) -> list[str]:
    """A paragraph for each thread that is stuck, and then for each other that is in a span."""
    catalog, paragraphs = seen.capture.catalog, []
    by_thread = {_identity(spans[0]): spans for spans in rest}
    for process, stall in stuck:
        spans = by_thread.pop((process.host, process.pid, stall.tid), [])
        name = hangs.name_of(process, stall.thread or str(stall.tid))
        lines = stuck_threads.details(process, stall, catalog)
        until = stall.since_ns + stall.ns
        paragraphs.append(_paragraph(seen, (process.host, process.pid), name, lines, spans, until))
    samples = {(p.host, p.pid): key for p in catalog.processes if (key := deaths.last_sample(p))}
    for (host, pid, _), spans in by_thread.items():
        lines = [] if (host, pid) in seen.alive else [f"It ended within {spans[-1]['name']}."]
        lines += [f"Its latest sample is {samples[host, pid]}."] if (host, pid) in samples else []
        paragraphs.append(_paragraph(seen, (host, pid), thread_of(spans[0]), lines, spans, 0))
    return paragraphs


def _paragraph(
    seen: Snapshot,
    process: tuple[str, int],
    name: str,
    lines: list[str],
    spans: list[Span],
    until: int,
) -> str:
    alive, rows = process in seen.alive, []
    depths: dict[int, int] = {}
    for span in spans:
        depth = depths[span["span_id"]] = depths.get(span["parent_id"], -1) + 1
        rows.append(
            [
                "  " * min(depth, DEEPEST_INDENT) + ("└ " if depth else "  ") + span["name"],
                "" if span["item"] is None else f"item {span['item']:,}",
                *_times(span, alive, until),
            ]
        )
    heading = f"{process[0]}, {name}: {_status(*process) if alive else 'ended'}"
    text = [printable(line) for line in (heading, *(f"  {line}" for line in lines))]
    return "\n".join([*text, table(rows, left=range(4))] if rows else text)


def _status(host: str, pid: int) -> str:
    """A stopped process cannot say so itself."""
    with contextlib.suppress(psutil.Error, ValueError, OverflowError):
        if host == os.uname().nodename and psutil.Process(pid).status() == psutil.STATUS_STOPPED:
            return "stopped by a signal"
    return "running"


def _times(span: Span, alive: bool, until: int) -> tuple[str, str]:
    since = time.strftime("since %F %T", time.localtime(span["start_ns"] // 10**9))
    if alive:
        return f"for {duration(span['duration_ns'])}", since
    # Nothing says when a process died, only when it was last seen.
    length = max(span["duration_ns"], until - span["start_ns"])
    age = duration(max(0, time.time_ns() - span["start_ns"]))
    return f"for at least {duration(length)}" * (
        length >= SHORTEST_SHOWN_NS
    ), f"{since} ({age} ago)"


def _progress(seen: Snapshot) -> str:
    catalog = seen.capture.catalog
    steps = sum(each.totals.sums.steps + each.totals.sums.first_steps for each in catalog.stages)
    taken = f"{steps:,} step{'' if steps == 1 else 's'}"
    if not seen.alive:
        return f"Nothing was stuck: the run has ended after {taken}, outside its stages."
    last = max((each.standing.last_ns for each in catalog.processes if each.standing), default=0)
    ago = f", the latest {duration(max(0, time.time_ns() - last))} ago" if last and steps else ""
    return f"Nothing is stuck: the program is outside its stages, and has taken {taken}{ago}."
