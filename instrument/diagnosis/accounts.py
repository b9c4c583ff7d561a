"""Each nanosecond from a loop's `iter()` to its last `next()`: its own, or a wait with a cause."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from instrument.diagnosis import thresholds
from instrument.diagnosis.model import Flow, Lane


class Reason(NamedTuple):
    kind: str
    site: str | None = None


UNEXPLAINED = Reason("unexplained")
Waits = dict[Reason, float]


@dataclass(frozen=True)
class Timings:
    """A loop's time as it was measured, summed over its passes."""

    passes: int = 0
    steps: int = 0  # after the first of each pass
    own_ns: float = 0.0
    wait_ns: float = 0.0  # for those steps
    first_ns: float = 0.0  # `iter()` and the first step
    last_ns: float = 0.0  # the call that found the end
    # Starting and stopping workers and making a sampler's order, apart from the first step:
    launch_ns: float = 0.0
    # The steps that wait for the other workers' first batches. They are among `steps`.
    early_ns: float = 0.0
    early_steps: int = 0
    sampler_ns: float = 0.0  # within `first_ns` and `launch_ns`
    has_queues: bool = False

    @property
    def usual_wait_ns(self) -> float:
        """For a step in the middle of a pass."""
        steps = self.steps - self.early_steps
        return (self.wait_ns - self.early_ns) / steps if steps > 0 else 0.0


@dataclass(frozen=True)
class Accounts:
    own_ns: float = 0.0
    steady: Waits = field(default_factory=dict)
    usual_edges: Waits = field(default_factory=dict)  # as much as any other step would have waited
    opening: Waits = field(default_factory=dict)  # the rest of each pass's start and end

    @property
    def waits(self) -> Waits:
        return combined(self.steady, self.usual_edges, self.opening)

    @property
    def total_ns(self) -> float:
        return self.own_ns + sum(self.waits.values())

    def plus(self, other: Accounts) -> Accounts:
        return Accounts(
            self.own_ns + other.own_ns,
            combined(self.steady, other.steady),
            combined(self.usual_edges, other.usual_edges),
            combined(self.opening, other.opening),
        )

    def counted(self, recurring: float | None) -> Waits:
        """What a longer run would have more of. `recurring` is that share of `opening`, if any."""
        if recurring is None:
            return self.steady
        return combined(self.steady, self.usual_edges, scaled(self.opening, recurring))


def settle(
    timings: Timings, shares: Mapping[Reason, float], sampler: Reason, startup: Reason
) -> Accounts:
    """`shares` says what an ordinary step waits for."""
    usual, first = timings.usual_wait_ns, timings.first_ns + timings.launch_ns
    in_sampler = min(timings.sampler_ns, first)
    first -= in_sampler
    # Workers deliver together, so the first step waits for the next few as well.
    allowed = usual * (timings.passes + timings.early_steps)
    early = min(timings.early_ns, allowed)
    if not timings.has_queues and not timings.steps:  # there is no later step to compare with
        allowed = first
    usual_first = min(first, allowed - early)
    usual_last = min(timings.last_ns, allowed) if timings.has_queues else timings.last_ns
    excess = first + timings.early_ns + timings.last_ns - usual_first - early - usual_last
    return Accounts(
        timings.own_ns,
        scaled(shares, timings.wait_ns - timings.early_ns + early),
        scaled(shares, usual_first + usual_last),
        combined({sampler: in_sampler}, {startup: excess}),
    )


def divide_startup(whole: Accounts, startup: Reason, parts: Mapping[Reason, float]) -> Accounts:
    """Give these causes their parts of what went by the name of `startup`, as far as it lasts."""
    left = whole.opening.get(startup, 0.0)
    taken = scaled(parts, min(1.0, left / (sum(parts.values()) or 1)))
    rest = {**whole.opening, startup: left - sum(taken.values())}
    return replace(whole, opening=combined(rest, taken))


def without_collectives(whole: Accounts, first_ns: float) -> tuple[Accounts, float]:
    """Make waits for other ranks own time, and say how much. `first_ns` was in first steps.

    The ranks start at different times, so their first meetings are left out altogether.
    """
    steady, edges = (
        {reason: ns for reason, ns in waits.items() if reason.kind != "collective"}
        for waits in (whole.steady, whole.usual_edges)
    )
    ns = sum(each for reason, each in whole.steady.items() if reason not in steady)
    first_ns -= sum(each for reason, each in whole.usual_edges.items() if reason not in edges)
    opening = {
        reason: each - max(0, first_ns) * (reason.kind == "startup")
        for reason, each in whole.opening.items()
    }
    return Accounts(whole.own_ns + ns, steady, edges, combined(opening)), ns


def shares_of_wait(flow: Flow, wait_ns: float, step_ns: float) -> Waits:
    """What a step that waits `wait_ns` waits for. The shares sum to 1."""
    shares: Waits = defaultdict(float)
    pending = [(flow.lane, 1, 1.0, wait_ns)]
    while pending:
        lane, threads, share, waited = pending.pop()
        pacers = [each for each in lane.feeders if _sets_the_pace(each, threads, step_ns)]
        costs, feeders = ([], pacers) if pacers else (lane.costs, lane.feeders)
        seen = sum(cost.measured for cost in costs) + sum(each.waited for each in feeders)
        # Nobody waits for a lane for longer than all of its work takes.
        whole = seen if pacers else max(seen, waited)
        shares[UNEXPLAINED] += share * (1 - seen / whole if whole else 1)
        for cost in costs:
            shares[Reason(cost.kind, cost.site)] += share * cost.measured / (whole or 1)
        for each in feeders:
            pending.append(
                (each, threads * each.workers, share * each.waited / (whole or 1), each.waited)
            )
    garbage = combined({each: ns for each, ns in shares.items() if each.kind == "gc"})
    rest = {each: ns for each, ns in shares.items() if each.kind != "gc"}
    # It is one cause, which goes by the stage that it struck most.
    return combined(rest, dict.fromkeys(list(garbage)[:1], sum(garbage.values())))


def _sets_the_pace(lane: Lane, consumers: int, step_ns: float) -> bool:
    """Then speeding up anything after it would only make its queue wait longer."""
    waits = lane.waited > thresholds.WAITED_FOR * step_ns * consumers
    return waits and lane.busiest(consumers) > thresholds.SATURATED * step_ns


def scaled(waits: Mapping[Reason, float], factor: float) -> Waits:
    return combined({reason: ns * factor for reason, ns in waits.items()})


def spread(waits: Mapping[Reason, float], ns: float) -> Waits:
    """`ns`, divided in the proportions of `waits`."""
    whole = sum(waits.values())
    return scaled(waits, ns / whole) if whole else combined({UNEXPLAINED: ns})


def combined(*parts: Mapping[Reason, float]) -> Waits:
    """Their sums, largest first."""
    sums: Waits = defaultdict(float)
    for part in parts:
        for reason, ns in part.items():
            sums[reason] += ns
    return {reason: ns for reason, ns in sorted(sums.items(), key=lambda x: -x[1]) if ns > 0}
