"""The verdict on one loop and rank: how much of its wait counts, and whether it is starved."""

from __future__ import annotations

import functools
from dataclasses import replace

from instrument.diagnosis import accounts, thresholds, windows
from instrument.diagnosis.accounts import UNEXPLAINED, Accounts, Reason, Waits
from instrument.diagnosis.measuring import Measured, sums_of
from instrument.diagnosis.model import Run
from instrument.diagnosis.scope import ALWAYS, Scope
from instrument.reading.counters import Counters
from instrument.reading.tallies import AROUND, OPENING
from instrument.reading.totals import OpenWait


def _idle(sums: Counters, unchecked: float) -> float:
    return (
        min(1.0, sums.gpu_idle_ns / sums.gpu_checked_ns) if sums.gpu_checked_ns > 0 else unchecked
    )


class Judged:
    """The loop that reads `key`. In part of a run, `recurring` is taken over from the whole."""

    def __init__(self, scope: Scope, key: str, recurring: float | None = None) -> None:
        self.scope, self.measured = scope, scope.measured(key)
        self.root, self.timings = self.measured.root, self.measured.timings
        self.open_waits = scope.open_waits.get(key, [])
        ended = self._with_other_loops(self.measured.accounts)
        self._open = Accounts(steady=self._waiting(False), opening=self._waiting(True))
        self.accounts = ended.plus(self._open)
        self.recurring = self._recurring() if scope.during == ALWAYS else recurring
        self.counted = accounts.combined(
            self._while_idle(ended).counted(self.recurring),
            self._open.counted(self.recurring),
        )
        self.total_ns = self.accounts.own_ns + sum(self.accounts.counted(self.recurring).values())
        self.wait_ns = sum(self.counted.values())
        self.wait_fraction = min(1.0, self.wait_ns / (self.total_ns or 1))

    def _waiting(self, first: bool) -> Waits:
        waits = (each for each in self.open_waits if each.is_first == first)
        return accounts.combined(*({self._reason(each): each.ns} for each in waits))

    def _reason(self, wait: OpenWait) -> Reason:
        if wait.is_first:
            return Reason("startup", wait.loop)
        costs = (c for c in self.measured.flow.costs() if c.site and c.site == wait.culprit)
        ranked = sorted(costs, key=lambda cost: cost.kind != "stage")  # a pool hands over too
        return next((Reason(cost.kind, cost.site) for cost in ranked), UNEXPLAINED)

    @property
    def hung(self) -> OpenWait | None:
        """A long open call that is most of the wait. The model knows nothing of it."""
        longest = max(self.open_waits, key=lambda wait: wait.ns, default=None)
        least = max(thresholds.HUNG_NS, thresholds.MOSTLY * sum(self.accounts.waits.values()))
        return longest if longest and longest.ns > least else None

    def _while_idle(self, waits: Accounts) -> Accounts:
        """Each kind of wait counts as far as the device was idle in those that were checked."""
        usual = _idle(self.measured.sums, 1.0)
        around = _idle(sums_of(self.root.part(AROUND)), usual)
        wrappers = {each.site.key for each in self.measured.wrappers}

        def counting(some: Waits) -> Waits:
            return {
                why: ns * (around if why.site in wrappers else usual) for why, ns in some.items()
            }

        opening = accounts.scaled(waits.opening, _idle(sums_of(self.root.part(OPENING)), 1.0))
        return Accounts(waits.own_ns, counting(waits.steady), counting(waits.usual_edges), opening)

    @property
    def gpu_idle(self) -> float:
        """The share of the host's wait in which the device had nothing to do."""
        waited = self.total_ns - self.accounts.own_ns
        return min(1.0, self.wait_ns / waited) if waited > 0 else 1.0

    @property
    def device_is_unasked(self) -> bool:
        """The model runs on an asynchronous device, which may not have waited at all."""
        sums = self.measured.sums
        return bool(sums.looks_with_cuda) and not sums.gpu_checked_ns

    @property
    def lacks(self) -> str | None:
        """What stands in the way of a verdict: "steps", "time" or "consumer"."""
        if self.measured.steps < thresholds.FEWEST_STEPS:
            return "steps"
        if self.total_ns < thresholds.SHORTEST_NS:
            return "time"
        return "consumer" if self._consumer_is_unseen() else None

    @property
    def starved(self) -> bool | None:
        return None if self.lacks else self.wait_fraction > thresholds.STARVED_ABOVE

    def _consumer_is_unseen(self) -> bool:
        """A thread does nothing with its items, while the main thread is at work on something."""
        sums = self.measured.sums
        by_chance = max(thresholds.STRAY_LOOKS, thresholds.MOSTLY * sums.looks)
        main_works = sums.looks_while_main_ran > by_chance
        return main_works and not sums.taker_ns and self.wait_fraction > 1 - thresholds.DOES_NOTHING

    def _with_other_loops(self, own: Accounts) -> Accounts:
        """Waiting for other pipelines in the same loop counts, unless this one hardly waits."""
        ns = min(own.own_ns, 0 if self.measured.handed_on else self.measured.sums.loop_wait_ns)
        if ns <= 0 or sum(own.steady.values()) <= thresholds.STARVED_ABOVE * ns:
            return own
        theirs = accounts.combined(*(each.accounts.steady for each in self._others()))
        steady = accounts.combined(own.steady, accounts.spread(theirs, ns))
        return replace(own, own_ns=own.own_ns - ns, steady=steady)

    def _others(self) -> list[Measured]:
        return [self.scope.measured(each.key) for each in self.scope.roots if each is not self.root]

    @functools.cached_property
    def later_passes(self) -> Scope | None:
        cuts = windows.passes(self.scope, self.root) if self.timings.passes > 1 else []
        return self.scope.between(cuts[1].start_ns, cuts[-1].end_ns) if len(cuts) > 1 else None

    def _recurring(self) -> float | None:
        """The share of the start-up that comes again in each epoch; None if there was only one."""
        starts = (sums_of(loader.part("start")).items for loader in self.measured.loaders)
        if max([self.timings.passes, *starts]) < 2:
            return None
        if self.later_passes is None:
            return 1.0
        later = self.later_passes.measured(self.root.key)
        usual = sum(later.accounts.opening.values()) / max(1, later.timings.passes)
        return min(1.0, usual * self.timings.passes / (sum(self.accounts.opening.values()) or 1))

    @functools.cached_property
    def cause(self) -> Reason | None:
        """What a starved loop waits for most, of its own pipeline. None if that is not known."""
        own = self._while_idle(self.measured.accounts).plus(self._open).counted(self.recurring)
        own = accounts.combined(own)
        first = next(iter(own), UNEXPLAINED)
        return first if self.starved and first != UNEXPLAINED else None

    @property
    def unexplained(self) -> float:
        """As a share of a step."""
        return self.counted.get(UNEXPLAINED, 0) / (self.total_ns or 1)

    def run(self) -> Run:
        own, timings, flow = self.measured.accounts, self.timings, self.measured.flow
        # Loops may lie within one another.
        total = max(own.total_ns, min(self.scope.total_ns, self.scope.elapsed_ns(self.root)))
        steps, passes = timings.steps + timings.passes, max(1, timings.passes)
        filling = passes * flow.pass_time(steps / passes) - steps * flow.period()
        filling = min(filling, max(0, sum(own.opening.values()) - flow.start_time()))
        explained = own.total_ns - sum(own.opening.values()) - own.waits.get(UNEXPLAINED, 0)
        once = sum(own.opening.values()) * (1 - (self.recurring or 0))
        wait = min(sum(own.waits.values()) - once, self.wait_fraction * (own.total_ns - once))
        return Run(flow, passes, steps, total, explained + filling, wait, self.recurring or 0.0)
