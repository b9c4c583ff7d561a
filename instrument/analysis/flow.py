"""A loop as lanes of work joined by queues, in nanoseconds a step: see docs/diagnosis.md.

A lane is the stages that run on the same threads: the loop's own, a prefetch's, or a pool's.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, field

from instrument.reading.catalog import Site
from instrument.reading.totals import Totals

# A producer this busy sets the pace, whatever its consumer does in the meantime.
SATURATED = 0.85
STALL_FACTOR = 10


@dataclass
class Cost:
    site: Site | None  # None for the loop's own work
    cpu: float = 0.0
    blocked: float = 0.0
    gil: float = 0.0
    no_core: float = 0.0
    items: float = 0.0  # a step
    holds_gil: bool = False  # while it computes
    stalls: list[tuple[float, float]] = field(default_factory=list)  # very slow calls: ns, a step

    @classmethod
    def of(cls, site: Site, totals: Totals, scale: float) -> Cost:
        own, sums = totals.steady_ns, totals.sums
        parts = [max(0, sums[f"{part}_ns"]) for part in ("blocked", "gil", "no_core")]
        # A wait on a queue was counted as time off the CPU too, but is not the stage's own.
        off = min(own, max(0, sum(parts) - sums["queue_wait_ns"]))
        blocked, gil, no_core = (part * off / (sum(parts) or 1) * scale for part in parts)
        cost = cls(site, (own - off) * scale, blocked, gil, no_core, totals.steady_items * scale)
        if not sums["queue_wait_ns"]:
            long = STALL_FACTOR * totals.quantile(0.5)
            served = cost.service / (cost.measured or 1)
            slow = [each for each in totals.slowest if each.item and each.duration_ns > long]
            cost.stalls = [(each.duration_ns * served, scale) for each in slow]
        return cost

    @property
    def measured(self) -> float:
        return self.cpu + self.blocked + self.gil + self.no_core

    @property
    def service(self) -> float:
        """What it would take with the GIL and a core to itself."""
        return self.cpu + self.blocked


@dataclass
class Lane:
    queue: Site | None = None  # the stage that takes from it; None for the loop's lane
    workers: int = 1
    processes: bool = False
    buffer: float = 0.0
    demand: float = 1.0  # items taken from it a step
    waited: float = 0.0  # by its consumer
    costs: list[Cost] = field(default_factory=list)
    feeders: list[Lane] = field(default_factory=list)

    def walk(self, copies: int = 1) -> Iterator[tuple[Lane, int]]:
        """This lane and those that feed it, each with the number of threads that run it."""
        yield self, copies * self.workers
        for feeder in self.feeders:
            yield from feeder.walk(copies * self.workers)


@dataclass
class Flow:
    loop: Cost
    lane: Lane
    cores: float
    stolen: float = 0.0  # the loop's wait for a GIL that the pipeline's threads held

    @classmethod
    def of(cls, root: Site) -> Flow:
        sums = root.totals.sums
        steps = max(1, sums["steps"])
        gil, no_core = (max(0, sums[f"loop_{part}_ns"]) / steps for part in ("gil", "no_core"))
        blocked = max(0, sums["loop_blocked_ns"] + sums["loop_wait_ns"]) / steps
        cpu = max(0.0, sums["loop_ns"] / steps - blocked - gil - no_core)
        loop = Cost(None, cpu, blocked, gil, no_core)
        lane = Lane()
        _fill(lane, [root], 1 / steps, set(), 0)
        step_ns = (sums["wait_ns"] + sums["loop_ns"]) / steps
        for costs, copies in _by_process(lane, 1, [loop]):
            _mark_contenders(costs, step_ns * copies)
        # Threads that fight over the GIL also hold up the loop between its calls.
        stolen = 0.0
        for feeder in (each for each in lane.feeders if not each.processes):
            held = sum(c.cpu for c in feeder.costs if c.gil > 0.15 * c.measured)
            taken = min(loop.gil - stolen, held)
            feeder.waited, stolen = feeder.waited + taken, stolen + taken
        return cls(loop, lane, _cores(root), stolen)

    def costs(self) -> list[Cost]:
        return [cost for lane, _ in self.lane.walk() for cost in lane.costs]

    def period(self) -> float:
        """The time of a step: that of the tightest limit."""
        costs = [self.loop, *self.costs()]
        limits = [sum(cost.cpu for cost in costs) / self.cores]
        away = self.loop.service + sum(c.service for c in self.lane.costs if 0 < c.items < 1.1)
        for lane, threads in self.lane.walk():
            busy = sum(cost.service for cost in lane.costs) / threads
            limits += [busy + self.loop.service * (lane is self.lane), self._stalled(lane, threads)]
            # While the loop is away, producers get only as far ahead as the buffer allows.
            short = lane.demand - lane.buffer * threads / lane.workers
            if lane.queue is not None and short > 0.1:
                rounds = math.ceil(short / threads - 0.1) if threads > 1 else short
                limits.append(away + rounds * busy * threads / lane.demand)
        for sharing, copies in _by_process(self.lane, 1, [self.loop]):
            limits.append(sum(cost.cpu for cost in sharing if cost.holds_gil) / copies)
        return max(*limits, 1e-9)

    def _stalled(self, lane: Lane, threads: int) -> float:
        """No number of workers shortens one slow call, and the buffer covers only so much of it."""
        stalls = [stall for cost in lane.costs for stall in cost.stalls]
        whole = sum(cost.service for cost in lane.costs)
        stalling = sum(ns * rate for ns, rate in stalls)
        pace = max((whole - stalling) / threads, self.loop.service)
        covered = pace * lane.buffer / lane.demand if lane.demand else 0
        uncovered = sum(max(0, ns - covered) * rate for ns, rate in stalls)
        return pace + min(uncovered, whole)

    def blame(self, step_ns: float) -> dict[Site, float]:
        """Each stage's share of the loop's wait."""
        shares: dict[Site, float] = {}
        pending = [(self.lane, 1, 1.0)]
        while pending:
            lane, threads, share = pending.pop()
            feeders = [f for f in lane.feeders if _sets_the_pace(f, threads, step_ns)]
            costs = [] if feeders else lane.costs
            feeders = feeders or lane.feeders
            whole = sum(c.measured for c in costs) + sum(f.waited for f in feeders) or 1
            for cost in costs:
                if cost.site is not None:
                    shares[cost.site] = shares.get(cost.site, 0) + share * cost.measured / whole
            pending += [(f, threads * f.workers, share * f.waited / whole) for f in feeders]
        return shares


def _by_process(lane: Lane, copies: int, costs: list[Cost]) -> Iterator[tuple[list[Cost], int]]:
    """The costs that share a GIL, with the number of processes that divide their work."""
    pending, costs = [lane], list(costs)
    while pending:
        each = pending.pop()
        costs += each.costs
        for feeder in each.feeders:
            if feeder.processes:
                yield from _by_process(feeder, copies * feeder.workers, [])
            else:
                pending.append(feeder)
    yield costs, copies


def _mark_contenders(costs: list[Cost], step_ns: float) -> None:
    """Those that waited for the GIL hold it, and so may any others that fit into a step."""
    for cost in costs:
        cost.holds_gil = cost.gil > 0.15 * cost.measured
    held = sum(cost.cpu for cost in costs if cost.holds_gil)
    if any(cost.holds_gil and cost.gil > 0.1 * step_ns for cost in costs):
        for cost in sorted(costs, key=lambda each: -each.cpu):
            if not cost.holds_gil and held + cost.cpu <= 1.05 * step_ns:
                cost.holds_gil, held = True, held + cost.cpu


def _sets_the_pace(lane: Lane, consumers: int, step_ns: float) -> bool:
    waits = lane.waited > 0.03 * step_ns * consumers
    return waits and _busiest(lane, consumers) > SATURATED * step_ns


def _fill(lane: Lane, sites: list[Site], scale: float, seen: set[Site], depth: int) -> None:
    """Put `sites` and their inputs in `lane`. `scale` turns their totals into a step's worth."""
    pending = sites[::-1]
    while pending:
        site = pending.pop()
        if site in seen:
            continue
        seen.add(site)
        cost, definition = Cost.of(site, site.totals, scale), site.definition
        lane.costs.append(cost)
        if definition.queue is None or definition.workers < 1 or depth > 100:
            pending += site.inputs[::-1]
            continue

        feeder = Lane(site, definition.workers, definition.processes, definition.buffer, cost.items)
        feeder.waited = site.totals.sums["queue_wait_ns"] * scale
        lane.feeders.append(feeder)
        behind = [each for each in site.inputs if not each.definition.relay]
        if definition.queue == "pool":  # its consumer's thread reads the source
            pending += behind[::-1]
            behind = []
        # Producers run ahead, so their totals are scaled to the items that were taken.
        producer = site.work or (behind[0] if behind else None)
        feeder_scale = cost.items / max(1, producer.totals.steady_items if producer else 0)
        if site.work is not None:
            feeder.costs.append(Cost.of(site, site.work.totals, feeder_scale))
            behind += site.work.inputs
        _fill(feeder, behind, feeder_scale, seen, depth + 1)
        if producer is not None:
            held_up = max(0, producer.totals.sums["held_up_ns"]) * feeder_scale
            computing = sum(each.cpu for each in feeder.costs) or 1
            for each in feeder.costs:
                each.gil += held_up * each.cpu / computing
        lane.feeders += [_relay(each, feeder) for each in site.inputs if each.definition.relay]


def _relay(site: Site, workers: Lane) -> Lane:
    """The consumer waits for the workers and this thread at once: the busier takes more of it."""
    lane = Lane(site, buffer=workers.buffer, demand=workers.demand)
    _fill(lane, [site], workers.demand / max(1, site.totals.steady_items), set(), 0)
    own, theirs = _busiest(lane), _busiest(workers)
    lane.waited = workers.waited * own / (own + theirs or 1)
    workers.waited -= lane.waited
    return lane


def _busiest(lane: Lane, consumers: int = 1) -> float:
    """A step's work for each thread, in this lane or whichever has most among its feeders."""
    return max(sum(c.measured for c in each.costs) / n for each, n in lane.walk(consumers))


def _cores(root: Site) -> float:
    """A loop's share of its machine: ranks on one host divide it."""
    loops = [process for process, totals in root.by_process if totals.sums["steps"]]
    loops = loops or [process for process, _ in root.by_process]
    ranks = {process.rank for process in loops if process.host == loops[0].host}
    return max(loops[0].cores / len(ranks), min(1.0, loops[0].cores))
