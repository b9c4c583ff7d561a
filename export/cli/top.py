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
from instrument import Profile
from instrument.base.text import duration, printable, table
from instrument.diagnosis.report import shares_of_wait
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
    yield _screen(
        "The run has ended. Over all of it:", Profile.from_capture(seen.capture), None, []
    )


def _recent(
    seen: Snapshot, now: float, history: Sequence[tuple[float, Capture]], interval: float
) -> str:
    """The last interval; for a slow loop, as many more as a verdict needs."""
    for then, earlier in reversed(history):
        prof, seconds = Profile.from_capture(seen.capture.totals_since(earlier)), now - then
        if prof.diagnose().starved is not None:
            break
    stuck = [
        f"In {span['name']} for {duration(span['duration_ns'])}: {thread_of(span)}."
        for *_, span in open_spans(seen)
        if (span["host"], span["pid"]) in seen.alive and span["duration_ns"] > interval * 1e9
    ]
    processes = f"{len(seen.alive)} process{'' if len(seen.alive) == 1 else 'es'}"
    heading = f"{time.strftime('%T')}, {processes}. In the last {duration(seconds * 1e9)}:"
    return _screen(heading, prof, seconds, stuck)


def _screen(heading: str, prof: Profile, seconds: float | None, notes: list[str]) -> str:
    diagnosis = prof.diagnose()
    verdict = f"NO VERDICT: too little data ({diagnosis.steps:,} steps)"
    if diagnosis.wait_fraction is not None:
        waited = f"the loop waited for data {diagnosis.wait_fraction:.0%} of the time"
        verdict = f"{diagnosis.verdict.upper()}: {waited} ({diagnosis.steps:,} steps)"
    in_loop = {stage["name"]: stage for stage in diagnosis.to_dict()["stages"]}
    is_hung = diagnosis.judged is not None and diagnosis.judged.hung
    culprit, bound = diagnosis.bottleneck, diagnosis.bound or ("hung" if is_hung else "start-up")
    rows = [["stage", "items", "items/s", "ms/item", "ms/step", "of wait", "errors", ""]]
    own_ns = {
        row.name: max(0, row.self_ns - row.queue_wait_ns) + row.work_ns for row in prof.stages()
    }
    for row in sorted(prof.stages(), key=lambda row: -own_ns[row.name]):
        cost = in_loop.get(row.name) if diagnosis.starved is not None else None
        rows.append(
            [
                row.name,
                f"{row.items:,}",
                f"{row.items / seconds:,.1f}" if seconds else "-",
                f"{own_ns[row.name] / row.items / 1e6:,.3f}" if row.items else "-",
                f"{cost['ms_per_step']:,.3f}" if cost else "-",
                f"{cost['share_of_wait']:.0%}" if cost and diagnosis.starved else "-",
                f"{row.errors:,}",
                f"◀ bottleneck ({bound})" if culprit and culprit.name == row.name else "",
            ]
        )
    if diagnosis.starved:
        notes = [*shares_of_wait(diagnosis), *notes]
    return "\n".join([heading, verdict, *map(printable, notes), "", table(rows, left=(0, 7))])
