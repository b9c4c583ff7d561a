"""The samples, workers and ranks that were much slower than their peers."""

from __future__ import annotations

import statistics
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from instrument.reading.catalog import Catalog, Site
from instrument.reading.totals import Totals

MOST_STRAGGLERS = 10
STRAGGLER_FACTOR = 3
STRAGGLER_EXCESS_NS = 1_000_000
SLOW_FACTOR = 1.5


@dataclass(frozen=True)
class Straggler:
    stage: str
    key: str | None
    duration_ns: int
    step: int | None  # None if the item was never taken, or in summary mode behind a queue
    item: int | None
    rank: int | None
    worker: int | None


@dataclass(frozen=True)
class SlowProcess:
    """A worker, or with `worker` None a rank, that took `factor` times its peers' time an item."""

    rank: int | None
    worker: int | None
    stage: str
    factor: float


def _working(catalog: Catalog) -> Iterator[tuple[Site, Site]]:
    """Each stage with the site that does its work: a queue's own spans only wait."""
    for stage in catalog.stages:
        if stage.definition.queue is None:
            yield stage, stage
        elif stage.definition.queue == "pool" and stage.work is not None:
            yield stage, stage.work


def stragglers(catalog: Catalog) -> list[Straggler]:
    found = []
    for stage, site in _working(catalog):
        typical = site.totals.quantile(0.5)
        limit = max(STRAGGLER_FACTOR * typical, typical + STRAGGLER_EXCESS_NS)
        if site.totals.sums["queue_wait_ns"]:  # a fork's branch that waited for another
            continue
        found += [
            Straggler(
                stage.name, s.key, s.duration_ns, s.step, s.item, process.rank, process.worker
            )
            for process, totals in site.by_process
            for s in totals.slowest
            # A first call with no key is more likely to be setting up than to be a sample.
            if s.duration_ns > limit and (s.item or s.key is not None)
        ]
    return sorted(found, key=lambda each: -each.duration_ns)[:MOST_STRAGGLERS]


def slow_processes(catalog: Catalog, of_workers: bool) -> list[SlowProcess]:
    """Workers are compared within their rank, and ranks with each other."""
    Place = tuple[int | None, int | None]
    busy: dict[Place, int] = defaultdict(int)
    worst: dict[Place, tuple[float, SlowProcess]] = {}
    for stage, site in _working(catalog):
        peers: dict[int | None, dict[Place, list[Totals]]] = defaultdict(lambda: defaultdict(list))
        for process, totals in site.by_process:
            if (process.worker if of_workers else process.rank) is not None:
                place = (process.rank, process.worker if of_workers else None)
                peers[process.rank if of_workers else None][place].append(totals)
                busy[place] += totals.steady_ns
        for group in peers.values():
            merged = {place: Totals.merged(parts) for place, parts in group.items()}
            # Medians, so that one straggler does not make its worker slow.
            times = {p: t.quantile(0.5) for p, t in merged.items() if t.steady_items >= 3}
            typical = statistics.median_low(times.values()) if times else 0
            for place, time in times.items():
                excess = (time - typical) * merged[place].steady_items
                if time > SLOW_FACTOR * typical > 0 and excess > worst.get(place, (0, None))[0]:
                    worst[place] = excess, SlowProcess(*place, stage.name, time / typical)
    return [
        slow
        for place, (excess, slow) in sorted(worst.items(), key=lambda entry: -entry[1][0])
        if excess > max(0.2 * busy[place], 10 * STRAGGLER_EXCESS_NS)
    ]
