"""Two profiles side by side: each stage's cost and each loop's wait, and whether they grew."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from instrument.analysis.stages import work_of
from instrument.diagnosis import thresholds
from instrument.diagnosis.results import Diagnosis, Loop
from instrument.diagnosis.samples import items_a_step, samples_a_step
from instrument.reading.capture import Capture

TOTAL = "(all stages)"


@dataclass(frozen=True)
class Row:
    """Times are in ns for one unit, and None in a profile that lacks the row."""

    name: str
    before: float | None
    after: float | None
    run_ns: float = 0.0  # over all of the second profile
    is_heavy: bool = False  # enough to matter there
    excused: float = 0.0  # the growth that another batch size alone would bring

    @property
    def change(self) -> float | None:
        """In percent."""
        if self.before is None or self.after is None:
            return None
        return (
            100 * (self.after / self.before - 1) if self.before else math.inf if self.after else 0
        )

    def judged(self, limit: float) -> str | None:
        """Beyond `limit` percent: "slower", "negligible", or "batch size" if that explains it."""
        if self.before is None or not self.after or (self.change or 0) <= limit:
            return None
        growth = self.after - self.before - self.excused
        if growth <= self.before * limit / 100:
            return "batch size"
        matters = self.is_heavy and self.run_ns * growth / self.after >= thresholds.LEAST_GROWTH_NS
        return "slower" if matters else "negligible"


class Side:
    """One profile's stages by name, without first batches and waits on queues."""

    def __init__(self, capture: Capture) -> None:
        self.loops = [loop for loop in Diagnosis(capture).loops if loop.enough_data]
        self.loops_ns = sum(loop.steady_ns for loop in self.loops)
        self.run_ns: dict[str, int] = {}
        self.an_item: dict[str, float] = {}
        for stage in capture.catalog.stages:
            ns, items = work_of(stage)
            if items:
                self.run_ns[stage.name], self.an_item[stage.name] = ns, ns / items
        self.negligible_ns = max(
            thresholds.LEAST_OF_STAGES * sum(self.run_ns.values()),
            thresholds.LEAST_OF_LOOP * self.loops_ns,
        )

    def row(self, name: str, before: float | None, after: float | None) -> Row:
        run_ns = sum(self.run_ns.values()) if name == TOTAL else self.run_ns.get(name, 0)
        return Row(name, before, after, run_ns, run_ns >= self.negligible_ns)


class Pair:
    """One loop in both profiles. Its figures are for a sample, or else for a step."""

    def __init__(self, old: Loop, new: Loop, by_sample: bool = True) -> None:
        self.old, self.new = old, new
        self.sizes = before, after = samples_a_step(old, new) if by_sample else (1.0, 1.0)
        self.is_resized = abs(math.log(after / before)) > thresholds.SAME_SIZE

    def excuses(self) -> dict[str, float]:
        """By stage. What is done once a batch falls on fewer samples in a smaller one."""
        if not self.is_resized or self.sizes[1] > self.sizes[0]:
            return {}
        (before, after), old, new = self.sizes, _a_step(self.old), _a_step(self.new)
        made, makes = items_a_step(self.old), items_a_step(self.new)
        return {
            name: max(0, min(ns, new[name]) / after - ns / before)
            for name, ns in old.items()
            # Its count of items is nearer to what it was than to what the batch size would give.
            if name in new and makes[name] ** 2 > made[name] ** 2 * after / before
        }

    def wait(self, name: str, loops_ns: int) -> Row:
        # A run of one epoch does not show what a start-up that recurs would cost.
        recurs = all(
            each.judged and each.judged.recurring is not None for each in (self.old, self.new)
        )
        (wait, starting, own), (now, _, now_own) = (
            [ns / size for ns in _parts_of_a_step(loop, recurs)]
            for loop, size in zip((self.old, self.new), self.sizes, strict=True)
        )
        excused = sum(self.excuses().values())
        feeders = self.old.judged.measured.flow.lane.feeders if self.old.judged else []
        if self.is_resized and feeders:
            # Less of the loop's own work for each sample hides less of the workers'.
            pace = max(each.busiest() for each in feeders) / thresholds.SATURATED / self.sizes[0]
            excused += max(0, min(own, pace) - now_own)
            # A larger first batch takes longer, with nothing to hide it.
            excused += starting * max(0, self.sizes[1] / self.sizes[0] - 1)
        run_ns = self.new.steady_ns * now / (now + now_own or 1)
        return Row(name, wait, now, run_ns, run_ns >= thresholds.LEAST_WAIT * loops_ns, excused)


def _a_step(loop: Loop) -> dict[str, float]:
    return {site.name: cost.measured for site, cost in loop.costs.items()}


def _parts_of_a_step(loop: Loop, with_startup: bool) -> tuple[float, float, float]:
    """Its wait, the start-up within that, and the rest of its time."""
    judged = loop.judged
    assert judged is not None
    counts_firsts = judged.recurring is not None and not judged.measured.only_firsts
    steps = max(1, judged.measured.steps + counts_firsts * judged.timings.passes)
    edges = sum(ns for why, ns in judged.counted.items() if why.kind in ("startup", "shutdown"))
    first_batches = sum(ns for why, ns in judged.accounts.opening.items() if why.kind == "stage")
    edges += min(first_batches * (judged.recurring or 0), judged.wait_ns - edges)
    left_out = edges * (judged.recurring is not None and not with_startup)
    own = judged.total_ns - judged.wait_ns
    return (judged.wait_ns - left_out) / steps, (edges - left_out) / steps, own / steps


class Comparison:
    """`per` is "step", "sample" or "item". By default, a sample only if the batch size differs."""

    def __init__(self, old: Side, new: Side, per: str | None = None) -> None:
        self.old, self.new = old, new
        matched = list(_matched(old.loops, new.loops))
        self.resized = [pair for loops in matched if (pair := Pair(*loops)).is_resized]
        self.per = per or ("sample" if self.resized else "step" if matched else "item")
        self.pairs = [Pair(*loops, by_sample=self.per != "step") for loops in matched]

    def rows(self) -> list[Row]:
        waits = [pair.wait(self._name_of_wait(pair.new), self.new.loops_ns) for pair in self.pairs]
        return self._stages() + waits

    def _name_of_wait(self, loop: Loop) -> str:
        which = f" for {loop.name}" * (len(self.pairs) > 1)
        return f"(the wait{which}{', a sample' * (self.per == 'item')})"

    def _stages(self) -> list[Row]:
        if self.per == "item":
            before, after = self.old.an_item, self.new.an_item
            return [self.new.row(n, before.get(n), after.get(n)) for n in after | before]
        before = self._costs(self.old, {pair.old: pair.sizes[0] for pair in self.pairs})
        after = self._costs(self.new, {pair.new: pair.sizes[1] for pair in self.pairs})
        excuses = {n: ns for pair in reversed(self.pairs) for n, ns in pair.excuses().items()}
        rows = [
            replace(self.new.row(n, before.get(n), after.get(n)), excused=excuses.get(n, 0))
            for n in after | before
        ]
        total = self.new.row(TOTAL, sum(before.values()), sum(after.values()))
        return [*rows, replace(total, excused=sum(row.excused for row in rows))]

    def _costs(self, side: Side, sizes: dict[Loop, float]) -> dict[str, float]:
        """A stage of several loops counts in the first."""
        costs: dict[str, float] = {}
        for loop in side.loops:
            size = sizes.get(loop) or (1 if self.per == "step" else samples_a_step(loop, loop)[0])
            for name, ns in _a_step(loop).items():
                if name in side.an_item:
                    costs.setdefault(name, ns / size)
        return costs


def _matched(old: list[Loop], new: list[Loop]) -> Iterator[tuple[Loop, Loop]]:
    """By name. Those that are left, as after a prefetch was added at the end, go by their order."""
    named, names = {loop.name: loop for loop in old}, {loop.name for loop in new}
    left = (loop for loop in old if loop.name not in names)
    for loop in new:
        if (earlier := named.get(loop.name) or next(left, None)) is not None:
            yield earlier, loop
