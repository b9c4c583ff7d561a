"""A loop as lanes of work joined by queues, in nanoseconds a step: see docs/diagnosis.md.

A lane is the work that runs on the same threads: the loop's own, a prefetch's, or a pool's.
"""

from __future__ import annotations

import copy
import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

from instrument.diagnosis import thresholds
from instrument.diagnosis.prices import Prices


@dataclass
class Cost:
    site: str | None = None  # None for the loop's own work
    cpu: float = 0.0
    blocked: float = 0.0
    gil: float = 0.0
    no_core: float = 0.0
    items: float = 0.0  # a step
    kind: str = "stage"  # of cause
    holds_gil: bool = False  # while it computes
    stalls: tuple[tuple[float, float], ...] = ()  # very slow calls: ns, and how many a step

    @property
    def measured(self) -> float:
        return self.cpu + self.blocked + self.gil + self.no_core

    @property
    def service(self) -> float:
        """What it would take with the GIL and a core to itself."""
        return self.cpu + self.blocked

    @property
    def bound(self) -> str:
        """A wait for a core is shared out: a sleeper on a busy machine waits too, as it wakes."""
        if self.gil > max(thresholds.GIL_BOUND * self.measured, self.blocked):
            return "gil"
        computing = self.cpu + self.no_core * self.cpu / (self.service or 1)
        return "blocked" if self.blocked > computing else "cpu"


@dataclass
class Lane:
    queue: str | None = None  # the site that takes from it; None for the loop's lane
    workers: int = 1
    processes: bool = False
    buffer: float = 0.0
    demand: float = 1.0  # items taken from it a step
    waited: float = 0.0  # by its consumer
    costs: list[Cost] = field(default_factory=list)
    feeders: list[Lane] = field(default_factory=list)
    unseen_cpu: float = 0.0  # of its processes' other threads
    # A DataLoader's workers. These two are for one start, and not for a step:
    launch_ns: float = 0.0  # starting and stopping them, one after another
    boot_ns: float = 0.0  # what each then does before it is up to speed
    starts: int = 0
    burst: int = 1  # steps whose items are taken at once

    def walk(self, copies: int = 1) -> Iterator[tuple[Lane, int]]:
        """This lane and those that feed it, each with the number of threads that run it."""
        yield self, copies * self.workers
        for feeder in self.feeders:
            yield from feeder.walk(copies * self.workers)

    def busiest(self, consumers: int = 1) -> float:
        """A step's work for each thread, here or in whichever of the feeders has most."""
        return max(sum(c.measured for c in lane.costs) / n for lane, n in self.walk(consumers))

    def clone(self) -> Lane:
        costs = [copy.copy(cost) for cost in self.costs]
        return replace(self, costs=costs, feeders=[feeder.clone() for feeder in self.feeders])


@dataclass
class Flow:
    loop: Cost
    lane: Lane
    cores: float
    prices: Prices = field(default_factory=Prices)

    def clone(self, outlook: int | None = None) -> Flow:
        prices = self.prices if outlook is None else replace(self.prices, outlook=outlook)
        return Flow(copy.copy(self.loop), self.lane.clone(), self.cores, prices)

    def lanes(self) -> list[Lane]:
        return [lane for lane, _ in self.lane.walk()]

    def costs(self) -> list[Cost]:
        return [cost for lane in self.lanes() for cost in lane.costs]

    @property
    def cpu(self) -> float:
        unseen = sum(lane.unseen_cpu for lane in self.lanes())
        return self.loop.cpu + sum(cost.cpu for cost in self.costs()) + unseen

    @property
    def serial(self) -> float:
        """What stays on the loop's thread."""
        return self.loop.service + sum(cost.service for cost in self.lane.costs)

    def period(self) -> float:
        """The time of a step: that of the tightest limit."""
        limits = [self.cpu / self.cores, self.serial]
        once = (c for c in self.lane.costs if 0 < c.items < thresholds.ONCE_A_STEP)
        away = self.loop.service + sum(cost.service for cost in once)
        for lane, threads in self.lane.walk():
            busy = sum(cost.service for cost in lane.costs) / threads
            limits.append(self._with_stalls(lane, threads))
            # While the loop is away, producers get only as far ahead as the buffer allows.
            short = lane.demand - lane.buffer * threads / lane.workers
            if lane.queue is not None and short > thresholds.SHORTFALL:
                rounds = math.ceil(short / threads - thresholds.SHORTFALL) if threads > 1 else short
                limits.append(away + rounds * busy * threads / lane.demand)
            if lane.burst > 1 and lane.demand:
                lacking = max(0, 1 - lane.buffer / (lane.burst * lane.demand))
                making = max(busy, sum(cost.cpu for cost in lane.costs) / self.cores)
                limits.append(self.serial + lacking * making)
        for sharing, copies in self._by_process():
            limits.append(sum(cost.cpu for cost in sharing if cost.holds_gil) / copies)
        return max(*limits, 1e-9)

    def _with_stalls(self, lane: Lane, threads: int) -> float:
        """No number of workers shortens one slow call, and the buffer covers only so much of it."""
        stalls = [stall for cost in lane.costs for stall in cost.stalls]
        whole = sum(cost.service for cost in lane.costs)
        if not stalls or not lane.demand:
            return whole / threads
        pace = max((whole - sum(ns * rate for ns, rate in stalls)) / threads, self.loop.service)
        covered = pace * min(lane.buffer / lane.demand, 1 / sum(rate for _, rate in stalls))
        uncovered = sum(max(0, ns - covered) * rate for ns, rate in stalls)
        return max(whole / threads, pace + uncovered)

    def pass_time(self, steps: float) -> float:
        """A DataLoader's first batch takes as long as one worker needs, however many there are."""
        period = self.period()
        times = [steps * period]
        for lane in (each for each in self.lane.feeders if each.starts and each.demand):
            busy = min(lane.workers, steps * lane.demand)
            cpu = sum(cost.cpu for cost in lane.costs) / lane.demand
            blocked = sum(cost.blocked for cost in lane.costs) / lane.demand
            first = max(cpu + blocked, cpu * busy / self.cores)
            at_once = busy / lane.demand  # steps whose batches come together
            times.append(first + (steps - at_once) * period + at_once * self.serial)
        for lane, threads in self.lane.walk():  # threads beyond the number of items are idle
            if lane.queue is not None and lane.demand:
                rounds = math.ceil(steps * lane.demand / threads - 1e-9)
                times.append(rounds * sum(cost.service for cost in lane.costs) / lane.demand)
        return max(times)

    def start_time(self) -> float:
        """Of all starts of a DataLoader's workers in the run."""
        return sum((lane.launch_ns + lane.boot_ns) * lane.starts for lane in self.lanes())

    def mark_contenders(self, step_ns: float) -> None:
        """Those that waited for the GIL hold it, and so may any others that fit into a step."""
        for costs, copies in self._by_process():
            for cost in costs:
                cost.holds_gil = cost.gil > thresholds.CONTENDS_FOR_GIL * cost.measured
            room = step_ns * copies
            if any(c.holds_gil and c.gil > thresholds.GIL_IS_SCARCE * room for c in costs):
                held = sum(cost.cpu for cost in costs if cost.holds_gil)
                for cost in sorted(costs, key=lambda each: -each.cpu):
                    if not cost.holds_gil and held + cost.cpu <= thresholds.GIL_ROOM * room:
                        cost.holds_gil, held = True, held + cost.cpu

    def _by_process(self) -> Iterator[tuple[list[Cost], int]]:
        """The costs that share a GIL, with the number of processes that divide their work."""
        processes = [(self.lane, 1, [self.loop])]
        for first, copies, costs in processes:
            lanes = [first]
            for lane in lanes:
                costs += lane.costs
                lanes += [each for each in lane.feeders if not each.processes]
                processes += [(e, copies * e.workers, []) for e in lane.feeders if e.processes]
            yield costs, copies


@dataclass(frozen=True)
class Run:
    """What was measured of a loop, against which a changed flow is judged."""

    flow: Flow
    passes: int
    steps: int
    total_ns: float  # with the program's other loops
    explained_ns: float  # the part of that which the flow stands for
    wait_ns: float  # without what came only once
    recurring: float = 1.0  # the share of the start-up that a longer run would have more of

    def saved_ns(self, changed: Flow, lasting: bool = False, uneven: float = 1.0) -> float:
        """In the whole run, or if `lasting`, without what is saved only once.

        The model is used as a ratio, in which what it leaves out cancels. `uneven` corrects that
        ratio for costs that differ from one part of the run to another.
        """
        steps = self.steps / max(1, self.passes)
        ratio = uneven * changed.pass_time(steps) / self.flow.pass_time(steps)
        sooner = self.flow.start_time() - changed.start_time()
        once = max(0.0, sooner * (1 - self.recurring))
        saved = min(self.explained_ns * (1 - ratio) + sooner - once, self.wait_ns)
        return saved + once * (not lasting)


def gain(total_ns: float, saved_ns: float) -> float:
    return total_ns / max(1.0, total_ns - saved_ns)


def step_gain(ratio: float, wait: float, unexplained: float) -> float:
    """For a step whose period changes by `ratio`. `wait` and `unexplained` are shares of it."""
    return 1 / max(1e-9, 1 - min((1 - unexplained) * (1 - ratio), wait))
