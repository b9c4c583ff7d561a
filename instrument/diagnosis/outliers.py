"""The samples, workers and ranks that were much slower than their peers."""

from __future__ import annotations

import re
import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from instrument.analysis.stages import calls_of
from instrument.diagnosis import lanes, thresholds
from instrument.diagnosis.model import Lane
from instrument.diagnosis.verdict import Judged
from instrument.reading.catalog import Catalog, SiteSummary
from instrument.reading.totals import Process, Slow, Totals

MOST_STRAGGLERS = 10
MOST_INDICES = 3
_INDICES = re.compile(r"(\.\.\.\d*,)?\d+(,\d+)*")  # a long batch's have lost their start


@dataclass(frozen=True)
class Straggler:
    stage: str
    key: str | None
    duration_ns: int
    step: int | None  # None if the item was never taken, or in summary mode behind a queue
    item: int | None
    rank: int | None
    worker: int | None
    stalled: bool = False  # the loop is known to have waited for it
    is_index: bool = False  # `key` is what a dataset was asked for

    @property
    def sample(self) -> str:
        if self.key is None:
            return f"item {self.item} of its pass"
        if not self.is_index:
            return f"key {self.key}"
        indices = [each for each in self.key.split(",") if each.isdecimal()]
        more = ", …" * (self.key.count(",") >= MOST_INDICES)
        return f"{'indices' if indices[1:] else 'index'} {', '.join(indices[:MOST_INDICES])}{more}"


@dataclass(frozen=True)
class SlowProcess:
    """A worker, or with `worker` None a rank, that took `factor` times its peers' time an item."""

    rank: int | None
    worker: int | None
    stage: str
    factor: float


def _working(catalog: Catalog) -> Iterator[tuple[SiteSummary, SiteSummary]]:
    """Each stage with the site that does its work: a queue's own spans only wait."""
    for stage in (each for each in catalog.stages if not each.definition.collective):
        if stage.definition.queue is None:
            yield stage, stage
        elif stage.definition.queue == "pool" and stage.work is not None:
            yield stage, stage.work


def stragglers(catalog: Catalog, loops: Sequence[Judged | None]) -> list[Straggler]:
    found: list[tuple[SiteSummary, Process, Slow]] = []
    pools = [each for each in catalog.stages if each.definition.threads_setting and each.work]
    crowded = {each for pool in pools for each in (pool, *lanes.upstream(pool))}
    reading = _loops_by_stage(loops)
    for stage, site in _working(catalog):
        if site.totals.sums.queue_wait_ns:  # a fork's branch that waited for another
            continue
        found += [
            (stage, process, slow)
            for process, totals in site.by_process
            for slow in totals.slowest
            if _is_exception(slow, totals, site.totals)
            and _matters(slow, site.totals, process, reading.get(stage.key))
            and not (stage in crowded and _queued_for_the_gil(stage, slow, totals))
        ]
    found.sort(key=lambda each: -each[2].duration_ns)
    return [
        Straggler(
            *(stage.name, s.key, s.duration_ns, s.step, s.item, process.rank, process.worker),
            stalled=any(_stalled(loop, catalog, stage, process, s) for loop in loops if loop),
            is_index=bool(_INDICES.fullmatch(s.key or "")) and is_looked_up(stage, catalog),
        )
        for stage, process, s in found[:MOST_STRAGGLERS]
    ]


def _loops_by_stage(loops: Sequence[Judged | None]) -> dict[str | None, tuple[Judged, float]]:
    """The first loop that reads each stage, with the time of its usual step."""
    found: dict[str | None, tuple[Judged, float]] = {}
    for loop in filter(None, reversed(loops)):
        flow, sites = loop.measured.flow, loop.scope.catalog.sites
        # From medians, as one long stall would raise the mean and hide the other stragglers.
        usual = flow.loop.measured + sum(
            calls_of(sites[cost.site]).quantile(0.5) * cost.items / threads
            for lane, threads in flow.lane.walk()
            for cost in lane.costs
            if cost.site is not None
        )
        step_ns = min(usual, loop.measured.step_ns)
        found |= {cost.site: (loop, step_ns) for cost in flow.costs()}
    return found


def _matters(
    slow: Slow, calls: Totals, where: Process, reader: tuple[Judged, float] | None
) -> bool:
    """It is long beside a step. Half of that will do for a stall on the rank that is starved."""
    if reader is None:
        return True
    loop, step_ns = reader
    if slow.duration_ns > thresholds.STRAGGLER_OF_STEP * step_ns:
        return True
    least = max(
        thresholds.STRAGGLER_OF_STARVED_STEP * step_ns,
        thresholds.STALL_FACTOR * calls.quantile(0.5),
    )
    is_there = any(process.rank == where.rank for process in loop.measured.processes)
    return bool(loop.starved) and is_there and slow.duration_ns > least


def _queued_for_the_gil(stage: SiteSummary, slow: Slow, totals: Totals) -> bool:
    """Where many threads take turns, a call is slow by bad luck and not for its sample."""
    if stage.definition.never_blocks:
        return True
    sums = totals.sums
    waiting, mean = sums.gil_ns + sums.no_core_ns, sums.self_ns / max(1, totals.spans)
    mostly_waits = waiting > thresholds.MOSTLY * sums.self_ns
    return mostly_waits and slow.duration_ns < thresholds.UNLUCKY_TURN * mean


def is_looked_up(stage: SiteSummary, catalog: Catalog) -> bool:
    """A transform has the key of the lookup that runs it."""
    if stage.definition.role != "transform":
        return stage.definition.role == "lookup"
    lookups = (each for each in catalog.stages if each.definition.role == "lookup")
    return any(stage in lanes.upstream(each) for each in lookups)


def _well_above(usual_ns: int) -> int:
    return max(thresholds.STRAGGLER_FACTOR * usual_ns, usual_ns + thresholds.STRAGGLER_EXCESS_NS)


def _is_exception(slow: Slow, here: Totals, everywhere: Totals) -> bool:
    """What a fifth of its own process's calls come near to is none, as on a slow rank."""
    has_enough = here.spans >= thresholds.FEWEST_OWN_CALLS
    usual = max(
        everywhere.quantile(0.5), here.quantile(thresholds.USUAL_CALLS) if has_enough else 0
    )
    # A first call with no key is more likely to be setting up than to be a sample.
    return slow.duration_ns > _well_above(usual) and bool(slow.item or slow.key is not None)


def _stalled(
    loop: Judged, catalog: Catalog, stage: SiteSummary, where: Process, slow: Slow
) -> bool:
    """It ran on the loop's own thread, or one of the loop's longest waits was for its end."""

    def runs_it(lane: Lane) -> bool:
        return any(cost.site == stage.key and cost.kind != "transfer" for cost in lane.costs)

    own = loop.measured.flow.lane
    if runs_it(own):
        return loop.lacks != "consumer"
    end = slow.start_ns + slow.duration_ns
    return any(
        wait.start_ns < end <= wait.start_ns + wait.duration_ns * thresholds.ENDS_NEAR_A_WAIT
        and end - max(wait.start_ns, slow.start_ns) > thresholds.NOTABLE * slow.duration_ns
        for feeder in own.feeders
        if feeder.queue is not None and any(runs_it(lane) for lane, _ in feeder.walk())
        for process, totals in catalog.sites[feeder.queue].by_process
        if process.rank == where.rank
        for wait in totals.slowest
    )


def slow_processes(catalog: Catalog, of_workers: bool) -> list[SlowProcess]:
    """Workers are compared within their rank, and ranks with each other."""
    Reader = tuple[int | None, int | None]
    busy: dict[Reader, int] = defaultdict(int)
    worst: dict[Reader, tuple[float, SlowProcess]] = {}
    for stage, site in _working(catalog):
        peers: dict[int | None, dict[Reader, list[Totals]]] = defaultdict(lambda: defaultdict(list))
        for process, totals in site.by_process:
            if (process.worker if of_workers else process.rank) is not None:
                place = (process.rank, process.worker if of_workers else None)
                peers[process.rank if of_workers else None][place].append(totals)
                busy[place] += totals.steady_ns
        for group in peers.values():
            merged = {place: Totals.merged(parts) for place, parts in group.items()}
            # Medians, so that one straggler does not make its worker slow.
            times = {
                p: t.quantile(0.5)
                for p, t in merged.items()
                if t.steady_items >= thresholds.FEWEST_CALLS_TO_COMPARE
            }
            typical = statistics.median_low(times.values()) if times else 0
            for place, time in times.items():
                excess = (time - typical) * merged[place].steady_items
                if (
                    time > thresholds.SLOW_FACTOR * typical > 0
                    and excess > worst.get(place, (0, None))[0]
                ):
                    worst[place] = excess, SlowProcess(*place, stage.name, time / typical)
    return [
        slow
        for place, (excess, slow) in sorted(worst.items(), key=lambda entry: -entry[1][0])
        if excess > max(thresholds.SLOW_SHARE * busy[place], thresholds.SLOW_EXCESS_NS)
    ]
