"""`pipespan where`."""

from __future__ import annotations

import time
from collections import defaultdict
from typing import Any

import click
import pyarrow.compute as pc

from export.cli.snapshot import Snapshot, take_snapshot
from export.cli.sources import profiles_argument
from instrument.base.text import duration, printable, table

DEEPEST_INDENT = 16
Span = dict[str, Any]


@click.command("where")
@profiles_argument
def command(paths: tuple[str, ...]) -> None:
    """Show the stages that a hung or dead run is in."""
    seen = take_snapshot(paths)
    if text := stacks(seen):
        click.echo(text)
    elif seen.alive:
        click.echo("No span is open: the program is running, but in none of its stages.")
    else:
        click.echo("No span is open: the run has ended, and in none of its stages.")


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


def stacks(seen: Snapshot) -> str:
    """A paragraph for each thread that is in a span; "" if none is."""
    sources = {site.name: site.definition.source for site in seen.capture.catalog.stages}
    paragraphs = []
    for spans in open_spans(seen):
        first = spans[0]
        alive = (first["host"], first["pid"]) in seen.alive
        rows = []
        depths: dict[int, int] = {}
        for span in spans:
            depth = depths[span["span_id"]] = depths.get(span["parent_id"], -1) + 1
            rows.append(
                [
                    "  " * min(depth, DEEPEST_INDENT) + ("└ " if depth else "  ") + span["name"],
                    "" if span["item"] is None else f"item {span['item']:,}",
                    *_times(span, alive),
                    sources.get(span["name"]) or "",
                ]
            )
        heading = f"{first['host']}, {thread_of(first)}: {'running' if alive else 'ended'}"
        paragraphs.append(f"{printable(heading)}\n{table(rows, left=range(5))}")
    return "\n\n".join(paragraphs)


def _times(span: Span, alive: bool) -> tuple[str, str]:
    length = duration(span["duration_ns"])
    since = time.strftime("since %F %T", time.localtime(span["start_ns"] // 10**9))
    if alive:
        return f"for {length}", since
    # Nothing says when a process died, only what it did last.
    age = duration(max(0, time.time_ns() - span["start_ns"]))
    return f"for at least {length}", f"{since} ({age} ago)"
