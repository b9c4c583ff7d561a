"""Batches that a loop took and threw away before its first step, as a resume does."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from instrument.base.text import duration
from instrument.diagnosis import thresholds
from instrument.diagnosis.findings import Finding
from instrument.diagnosis.scope import ALWAYS, Scope
from instrument.reading.catalog import Catalog, SiteSummary
from instrument.reading.tallies import KEPT, Kept
from instrument.reading.totals import Process, Totals


class Window(NamedTuple):
    """Between two moments of a process's history."""

    start_ns: int
    end_ns: int
    steps: int
    own_ns: int
    wait_ns: int
    passes: int  # that began in it


class Skip(NamedTuple):
    start_ns: int
    end_ns: int
    batches: int
    wait_ns: int


def skip_in(windows: Sequence[Window]) -> Skip | None:
    """A run of batches with no work between them, then steps in the same pass, and no such run."""
    busy = _with_steps(windows)
    if len(busy) <= thresholds.WINDOWS_BESIDE_A_SKIP:
        return None
    step_ns = _step_ns(busy[-2:])
    # The first window has the start-up, and the one after the run has both kinds of batch.
    little_ns = thresholds.LESS_THAN_A_STEP * step_ns
    idle = list(itertools.takewhile(lambda w: _is_idle(w) or w.own_ns < little_ns, busy[1:]))
    if not idle or len(busy) < len(idle) + thresholds.WINDOWS_BESIDE_A_SKIP:
        return None
    first, mixed, later = busy[0], busy[len(idle) + 1], busy[len(idle) + 2 :]
    skipped, step_ns = sum(each.steps for each in idle), _step_ns(later)
    # A loop that gathers batches for each step has such runs all along.
    runs = [sum(w.steps for w in run) for quick, run in itertools.groupby(later, _is_idle) if quick]
    gathered = max(runs, default=0) + min(each.steps for each in later[:-1])
    if (
        mixed.passes
        or later[0].passes
        or skipped < max(thresholds.FEWEST_SKIPPED, thresholds.BEYOND_GATHERING * gathered)
        or sum(not _is_idle(each) for each in later) < thresholds.FEWEST_WORKING_WINDOWS
        or _step_ns(idle) > min(thresholds.NO_STEP_NS, thresholds.NO_STEP * step_ns)
    ):
        return None
    rest = max(0, mixed.steps - round(mixed.own_ns / step_ns))
    batches = sum(each.passes + each.steps for each in (first, *idle)) + rest
    waited = sum(each.wait_ns for each in (first, *idle)) + mixed.wait_ns * rest // mixed.steps
    return Skip(first.end_ns, mixed.end_ns, batches, waited)


def _with_steps(windows: Sequence[Window]) -> list[Window]:
    """A pass that begins in a window with no step counts in the next."""
    found, passes = [], 0
    for each in windows:
        passes += each.passes
        if each.steps:
            found.append(each._replace(passes=passes))
            passes = 0
    return found


def _step_ns(windows: Sequence[Window]) -> float:
    return sum(each.own_ns for each in windows) / sum(each.steps for each in windows)


def _is_idle(window: Window) -> bool:
    return window.own_ns < thresholds.NO_STEP_NS * window.steps


def _skip_of(process: Process, totals: Totals, key: str) -> Skip | None:
    history, sums = process.history, totals.sums
    if sums.steps < thresholds.FEWEST_SKIPPED or sums.taker_ns:
        return None
    # A buffer that fills before the first step has not thrown its batches away.
    if Kept(*process.tallies.numbers(key, KEPT)[:8]).first_is_kept:
        return None
    columns, zeros = history.columns.get(key, {}), [0] * len(history.moments)

    def gains(name: str) -> list[int]:
        column = [*columns.get(name, zeros), getattr(sums, name)]
        return [after - before for before, after in itertools.pairwise(column)]

    times = [*(each.at for each in history.moments), history.ended + 1]
    # Waiting for a core or for another loader is no work of the loop's.
    parts = zip(gains("loop_ns"), gains("loop_no_core_ns"), gains("loop_wait_ns"), strict=True)
    own = [max(0, whole - no_core - waited) for whole, no_core, waited in parts]
    rows = zip(
        times, times[1:], gains("steps"), own, gains("wait_ns"), gains("first_steps"), strict=False
    )
    skip = skip_in([Window(*row) for row in rows])
    is_notable = skip and skip.wait_ns > thresholds.DOES_NOTHING * (sums.wait_ns + sums.loop_ns)
    return skip if is_notable else None


def _skips(root: SiteSummary) -> dict[int | None, Skip]:
    found = ((p.rank, _skip_of(p, totals, root.key)) for p, totals in root.by_process)
    return {rank: skip for rank, skip in found if skip is not None}


def left_out(scope: Scope, key: str) -> Scope:
    """The scope for a verdict: nobody waited for a batch that was thrown away."""
    skips = _skips(scope.catalog.sites[key]) if scope.during == ALWAYS else {}
    if not skips:
        return scope
    processes = [
        process.without(*skips[process.rank][:2]) if process.rank in skips else process
        for process in scope.catalog.processes
    ]
    return Scope(Catalog(processes, scope.catalog), ALWAYS, scope.everyone)


def findings_of(root: SiteSummary) -> Iterator[Finding]:
    if skip := max(_skips(root).values(), key=lambda each: each.wait_ns, default=None):
        yield Finding(
            "skipped_batches",
            f"The first {skip.batches:,} batches or so were loaded with no step between them, "
            f"which took {duration(skip.wait_ns)}. The verdict leaves them out. If that is a "
            "resume, skip indices in the sampler, or restore a StatefulDataLoader or a pipe from "
            "its state, so that they are never loaded.",
            skip.batches,
        )
