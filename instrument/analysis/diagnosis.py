"""The verdict: is the loop starved, by which stage, why, and what would help."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Mapping
from typing import Any

from instrument.analysis import outliers, remedies
from instrument.analysis.flow import Cost, Flow
from instrument.analysis.stages import StageRow
from instrument.reading.capture import Capture
from instrument.reading.catalog import Catalog, Site
from instrument.reading.totals import Totals

STARVED_ABOVE = 0.10
MOSTLY = 0.8
FEWEST_STEPS = 4
SHORTEST_NS = 1_000_000
LONG_STRETCH_NS = 40_000  # as in offcpu.pxd


class Loop:
    """The diagnosis of one loop: the consumer of one outermost stage.

    With too little data, `starved` and `wait_fraction` are None.
    """

    def __init__(self, root: Site | None, catalog: Catalog) -> None:
        self.root, self._catalog = root, catalog
        sums: Mapping[str, int] = root.totals.sums if root else {}
        self.name = root.name if root else None
        self.epochs = sums.get("first_steps", 0)
        self.steps = sums.get("steps", 0) + self.epochs
        self.first_batch_ns = sums["first_wait_ns"] // self.epochs if self.epochs else None
        self.wait_ns = sums.get("wait_ns", 0)
        self.flow = None if root is None else Flow.of(root)
        self.wait_ns += round(self.flow.stolen * sums["steps"]) if self.flow else 0
        # Waiting for other pipelines in the same loop counts, unless this one has no part in it.
        if self.wait_ns > STARVED_ABOVE * sums.get("loop_wait_ns", 0):
            self.wait_ns += sums.get("loop_wait_ns", 0)
        self.steady_ns = sums.get("wait_ns", 0) + sums.get("loop_ns", 0)
        self.enough_data = (
            self.steps - self.epochs >= FEWEST_STEPS and self.steady_ns >= SHORTEST_NS
        )
        self.wait_fraction: float | None = None
        self.starved: bool | None = None
        if self.enough_data:
            self.wait_fraction = min(1.0, self.wait_ns / self.steady_ns)
            self.starved = self.wait_fraction > STARVED_ABOVE

    @property
    def verdict(self) -> str:
        return {None: "too little data", True: "starved", False: "not starved"}[self.starved]

    @property
    def step_ns(self) -> float:
        return self.steady_ns / max(1, self.steps - self.epochs)

    @functools.cached_property
    def costs(self) -> dict[Site, Cost]:
        """Each stage's cost a step, summed over the threads that share the work."""
        costs: dict[Site, Cost] = {}
        for cost in self.flow.costs() if self.flow else ():
            if cost.site is not None:
                whole = costs.setdefault(cost.site, Cost(cost.site))
                for part in ("cpu", "blocked", "gil", "no_core"):
                    setattr(whole, part, getattr(whole, part) + getattr(cost, part))
        return costs

    @functools.cached_property
    def blame(self) -> dict[Site, float]:
        """Each stage's share of the wait; empty unless the loop is starved."""
        return self.flow.blame(self.step_ns) if self.flow and self.starved else {}

    @functools.cached_property
    def culprit(self) -> Site | None:
        def only_waits(site: Site) -> bool:
            # A DataLoader's own share is work that no adapter could name, such as a list's.
            if site.definition.queue == "loader" and self.blame[site] > MOSTLY:
                return False
            return site.definition.queue in ("prefetch", "loader") and len(self.blame) > 1

        suspects = [site for site in self.blame if not only_waits(site)]
        return max(suspects, key=self.blame.__getitem__, default=None)

    @property
    def slowest_to_start(self) -> Site | None:
        """The stage that did the most work for first batches."""
        working = [site for site in self.costs if site.definition.queue is None]
        return max(working, key=lambda site: site.totals.sums["first_ns"], default=None)

    @property
    def bottleneck(self) -> StageRow | None:
        return None if self.culprit is None else StageRow.of(self.culprit)

    @property
    def bound(self) -> str | None:
        """What the bottleneck does. Waiting for a core counts as computing."""
        if self.flow is None or self.culprit is None:
            return None
        _, cost = remedies.locate(self.flow, self.culprit)
        if cost.gil > max(0.25 * cost.measured, cost.blocked):
            return "gil"
        return "blocked" if cost.blocked > cost.cpu + cost.no_core * self._computes(cost) else "cpu"

    @staticmethod
    def _computes(cost: Cost) -> bool:
        """A sleeper on a busy machine waits for a core too, each time that it wakes."""
        return cost.cpu > 0.2 * cost.service

    @property
    def short_of_cores(self) -> bool:
        if self.culprit is None:
            return False
        return self.costs[self.culprit].no_core > 0.2 * self.costs[self.culprit].measured

    @functools.cached_property
    def remedy(self) -> remedies.Remedy | None:
        if self.flow is None or self.culprit is None or self.bound is None:
            return None
        return remedies.best_remedy(self.flow, self.culprit, self.bound, self._gain)

    def predict(
        self, faster: Mapping[Any, float] | None = None, workers: int | None = None
    ) -> float:
        """The speed-up of a step, after the first batch.

        `faster` maps stages, by name or row, to how many times faster they become. `workers` is
        the new size of the pool or DataLoader that runs the bottleneck, or of a new pool for it.
        """
        factors = {self._stage(name): factor for name, factor in (faster or {}).items()}
        for stage, factor in factors.items():
            if not isinstance(factor, int | float) or math.isnan(factor) or factor <= 0:
                raise ValueError(f"faster[{stage.name!r}] must be above 0, not {factor!r}")
        if workers is not None and (not isinstance(workers, int) or workers < 1):
            raise ValueError(f"workers must be at least 1, not {workers!r}")
        if self.flow is None or not self.enough_data:
            raise ValueError("too little data to predict from")
        model = remedies.cloned(self.flow)
        remedies.speed_up(model, factors)
        if workers is not None and self.costs:
            heaviest = max(self.costs, key=lambda site: self.costs[site].measured)
            remedies.set_workers(model, self.culprit or heaviest, workers)
        return self._gain(model)

    def _gain(self, model: Flow) -> float:
        """A ratio of two models, in which what both leave out cancels."""
        assert self.flow is not None
        ceiling = self.step_ns / max(self.flow.loop.service, 1)
        return min(self.flow.period() / model.period(), max(1.0, ceiling))

    def _stage(self, stage: Any) -> Site:
        name = getattr(stage, "name", stage)
        for site in self._catalog.stages:
            if site.name == name:
                return site
        known = ", ".join(site.name for site in self._catalog.stages[:30])
        raise ValueError(f"faster names no stage of this profile: {name!r}. The stages: {known}")

    def to_dict(self) -> dict[str, Any]:
        plain = ("name", "verdict", "starved", "wait_fraction", "steps", "epochs", "first_batch_ns")
        return {
            **{name: getattr(self, name) for name in (*plain, "wait_ns", "steady_ns", "bound")},
            "bottleneck": self.culprit and self.culprit.name,
            "remedy": self.remedy and dataclasses.asdict(self.remedy),
            "stages": [
                {
                    "name": site.name,
                    "ms_per_step": cost.measured / 1e6,
                    "share_of_wait": self.blame.get(site, 0.0),
                }
                for site, cost in self.costs.items()
            ],
        }


class Diagnosis(Loop):
    """The loop that waited longest, with what concerns the whole profile. `loops` has them all."""

    def __init__(self, capture: Capture) -> None:
        catalog = capture.catalog
        roots = [
            stage
            for stage in catalog.stages
            if any(stage.totals.sums[name] for name in ("steps", "first_wait_ns", "last_wait_ns"))
        ]
        self.loops = sorted(
            (Loop(root, catalog) for root in roots),
            key=lambda loop: (
                not loop.enough_data,
                -(loop.root.totals.sums["wait_ns"] if loop.root else 0),
            ),
        )
        super().__init__(self.loops[0].root if self.loops else None, catalog)
        self.stragglers = outliers.stragglers(catalog)
        self.slow_workers = outliers.slow_processes(catalog, of_workers=True)
        self.slow_ranks = outliers.slow_processes(catalog, of_workers=False)
        self.dropped = capture.dropped
        self.overhead_ns = sum(
            site.totals.spans * process.span_cost_ns
            + _readings(site.totals) * process.stretch_cost_ns
            for process in capture.processes
            for site in process.sites
        )

    def to_dict(self) -> dict[str, Any]:
        """Plain values, ready for JSON."""
        lists = ("stragglers", "slow_workers", "slow_ranks")
        return {
            **super().to_dict(),
            **{name: [dataclasses.asdict(each) for each in getattr(self, name)] for name in lists},
            "dropped": self.dropped,
            "overhead_ns": self.overhead_ns,
            "loops": [loop.to_dict() for loop in self.loops],
        }

    def __repr__(self) -> str:
        blamed = f" by {self.culprit.name} ({self.bound})" if self.culprit else ""
        return f"<Diagnosis: {self.verdict}{blamed}>"


def _readings(totals: Totals) -> int:
    """About how often the CPU clock was read: after the long spans that were measured."""
    long = sum(count for low, _, count in totals.buckets() if low >= LONG_STRETCH_NS)
    return round(long * min(1.0, totals.sums["measured_ns"] / max(1, totals.sums["self_ns"])))
