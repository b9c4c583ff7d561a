"""`pipespan top`."""

from __future__ import annotations

import math
import shutil
import sys
import time
from collections import deque
from collections.abc import Iterator, Sequence

import click

from export.cli.snapshot import Snapshot, take_snapshot
from export.cli.sources import profiles_argument
from export.cli.where import open_spans, thread_of
from instrument.analysis.stages import work_of
from instrument.base.text import duration, printable, table
from instrument.diagnosis.figures import Figures, caveats, figures_of
from instrument.diagnosis.report import shares_of_wait, verdict, wrong_data
from instrument.diagnosis.results import Diagnosis
from instrument.reading.capture import Capture

LONGEST_WINDOW_S = 60.0
_CLEAR = "\x1b[H\x1b[J"


@click.command("top")
@profiles_argument
@click.option(
    "-n",
    "--interval",
    type=click.FloatRange(min=0.05, max=86_400),
    default=2.0,
    show_default=True,
    metavar="SECONDS",
    help="The time between screens.",
)
@click.option("--once", is_flag=True, help="Show one interval and leave.")
def command(paths: tuple[str, ...], interval: float, once: bool) -> None:
    """Watch a run from another terminal, until it ends."""
    if math.isnan(interval):
        raise click.UsageError("--interval must be a number.")
    redraw = sys.stdout.isatty() and not once
    for screen in _screens(paths, interval):
        if redraw:
            width, height = shutil.get_terminal_size()
            click.echo(
                _CLEAR + "\n".join(line[:width] for line in screen.split("\n")[: height - 1])
            )
        else:
            click.echo(screen if once else screen + "\n")
        if once:
            return


def _screens(paths: Sequence[str], interval: float) -> Iterator[str]:
    history: deque[tuple[float, Capture]] = deque()
    while (seen := take_snapshot(paths)).alive:
        now = time.monotonic()
        if history:
            yield _recent(seen, now, history, interval)
        # A baseline a second is enough, and bounds the search for a window.
        while history and now - history[0][0] > LONGEST_WINDOW_S:
            history.popleft()
        if len(history) > 1 and history[-1][0] - history[-2][0] < 1:
            history.pop()
        history.append((now, seen.capture))
        time.sleep(interval)
    whole = Diagnosis(seen.capture)
    heading = ["The run has ended. Over all of it:", *wrong_data(whole)]
    yield _screen(heading, whole, seen.capture, None, [])


def _recent(
    seen: Snapshot, now: float, history: Sequence[tuple[float, Capture]], interval: float
) -> str:
    """The last interval; for a slow loop, as many more as a verdict needs."""
    for then, earlier in reversed(history):
        capture, seconds = seen.capture.totals_since(earlier), now - then
        if (diagnosis := Diagnosis(capture)).enough_data:
            break
    stuck = [
        f"In {span['name']} for {duration(span['duration_ns'])}: {thread_of(span)}."
        for *_, span in open_spans(seen)
        if (span["host"], span["pid"]) in seen.alive and span["duration_ns"] > interval * 1e9
    ]
    processes = f"{len(seen.alive)} process{'' if len(seen.alive) == 1 else 'es'}"
    heading = f"{time.strftime('%T')}, {processes}. In the last {duration(seconds * 1e9)}:"
    wrong = wrong_data(Diagnosis(seen.capture))  # its evidence is in the whole run
    return _screen([heading, *wrong], diagnosis, capture, seconds, stuck)


def _screen(
    heading: list[str],
    diagnosis: Diagnosis,
    capture: Capture,
    seconds: float | None,
    notes: list[str],
) -> str:
    which = f", over {diagnosis.name}" * (len(diagnosis.loops) > 1)
    said = f"{verdict(diagnosis, 'the time')} ({diagnosis.steps:,} steps{which})"
    known = figures_of(diagnosis) if diagnosis.enough_data else {}
    rows = [["stage", "items", "items/s", "ms/item", "ms/step", "of wait", "errors", ""]]
    blamed_parts = [site for site, each in known.items() if each.is_blamed and not site.is_stage]
    for site in sorted(capture.catalog.stages + blamed_parts, key=lambda site: -work_of(site)[0]):
        rows.append(_cells(known.get(site) or Figures(site), seconds, diagnosis.doing))
    lines = map(printable, [*heading, said, *shares_of_wait(diagnosis), *notes])
    below = caveats(diagnosis, "ms/step and of wait", "ms/step") if known else []
    return "\n".join([*lines, "", table(rows, left=(0, 7)), *below])


def _cells(figures: Figures, seconds: float | None, doing: str | None) -> list[str]:
    site, sums = figures.site, figures.site.totals.sums
    ns, items = work_of(site)
    return [
        site.name,
        f"{sums.items:,}",
        f"{sums.items / seconds:,.1f}" if seconds else "-",
        f"{ns / items / 1e6:,.3f}" if items else "-",
        "-" if figures.step_ns is None else f"{figures.step_ns / 1e6:,.3f}",
        "-" if figures.share is None else f"{figures.share:.0%}",
        f"{sums.errors:,}",
        ", ".join([f"◀ bottleneck ({doing})"] * figures.is_bottleneck + figures.besides_named),
    ]
