"""What `diagnose()` returns: the answers for each loop, gathered from its ranks and epochs."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from instrument.analysis.lines import lines_of
from instrument.analysis.stages import StageRow, calls_of
from instrument.base.text import printable
from instrument.diagnosis import (
    changes,
    collectives,
    outliers,
    purposes,
    skipping,
    state,
    thresholds,
    windows,
    wording,
)
from instrument.diagnosis.advice.advisor import Advisor
from instrument.diagnosis.advice.remedies import Remedy
from instrument.diagnosis.causes import Cause, causes_of, own_shares
from instrument.diagnosis.findings import Finding, findings_of, in_order
from instrument.diagnosis.model import Cost
from instrument.diagnosis.overhead import overhead_ns
from instrument.diagnosis.scope import ALWAYS, Scope
from instrument.diagnosis.step_parts import StepPart, step_parts
from instrument.diagnosis.verdict import Judged
from instrument.reading.capture import Capture
from instrument.reading.catalog import SiteSummary


@dataclass(frozen=True)
class Window:
    start_ns: int
    end_ns: int
    first_step: int
    steps: int
    epoch: int
    wait_fraction: float
    bottleneck: str | None
    causes: list[Cause]
    loop_ns: int  # less than its length where another loop ran meanwhile


class Loop:
    """The diagnosis of one loop: the consumer of one outermost stage.

    Its figures are those of the rank that waits most. With too little data, `starved` and
    `wait_fraction` are None.
    """

    def __init__(self, scope: Scope, key: str | None, recurring: float | None = None) -> None:
        self._scope, self._recurring = scope, recurring
        self.root = None if key is None else scope.catalog.sites[key]
        self._by_rank = {
            rank: Judged(skipping.left_out(each, key), key, recurring)
            for rank, each in scope.ranks.items()
            if key is not None and each.is_read(key)
        }
        self._peers = collectives.Ranks(self._by_rank)  # all, also in the diagnosis of one
        self.rank = max(self._by_rank, key=lambda n: _severity(self._by_rank[n]), default=None)
        self.judged = judged = self._by_rank.get(self.rank) if self.rank is not None else None
        if judged is None and key is not None:
            self.judged = judged = Judged(skipping.left_out(scope, key), key, recurring)
        self.rank_count = len(self._by_rank)
        self.name = self.root.name if self.root else None
        self.purpose = self.root and purposes.purpose_of(self.root, scope.catalog)
        self.epochs = judged.timings.passes if judged else 0
        self.steps = judged.timings.steps + self.epochs if judged else 0
        self.first_batch_ns = (
            round(judged.timings.first_ns / self.epochs) if judged and self.epochs else None
        )
        self.wait_ns = round(judged.wait_ns) if judged else 0
        self.steady_ns = round(judged.total_ns) if judged else 0
        self.starved = judged.starved if judged else None
        self.enough_data = self.starved is not None
        self.wait_fraction = judged.wait_fraction if judged and self.enough_data else None

    @property
    def verdict(self) -> str:
        return {None: "too little data", True: "starved", False: "not starved"}[self.starved]

    @property
    def why_no_verdict(self) -> str | None:
        return wording.why_no_verdict(self.judged)

    @property
    def title(self) -> str | None:
        lead = f"{self.purpose.capitalize()}: " if self.purpose else ""
        return lead + wording.title(self.root) if self.root else None

    @property
    def waits_for(self) -> list[collectives.RankWait]:
        """What this rank waits for in collectives."""
        return collectives.waits_of(self.judged, self._peers) if self.judged else []

    @property
    def step_ns(self) -> float:
        return self.judged.measured.step_ns if self.judged else 0.0

    @functools.cached_property
    def causes(self) -> list[Cause]:
        """Of the wait that the verdict counts, largest first. The shares sum to 1."""
        return causes_of(self.judged) if self.judged else []

    @property
    def once_ns(self) -> int:
        """The start-up that came only once, and so is in neither the verdict nor its causes."""
        judged = self.judged
        opening = sum(judged.accounts.opening.values()) if judged else 0
        return round(opening * (1 - ((judged and judged.recurring) or 0)))

    @functools.cached_property
    def step_parts(self) -> list[StepPart]:
        """The loop's whole time, largest first. The shares sum to 1."""
        return step_parts(self.judged) if self.judged else []

    @functools.cached_property
    def findings(self) -> list[Finding]:
        if self.judged is None or self.root is None:
            return []
        if self._scope.during != ALWAYS:
            return findings_of(self.judged)
        across = collectives.findings_of(self._by_rank, self._peers)
        inside = state.findings_of(self.judged, self.root)
        return in_order([*findings_of(self.judged), *across, *inside])

    @functools.cached_property
    def ranks(self) -> dict[int, Loop]:
        key = self.root.key if self.root else None
        loops = {n: Loop(each.scope, key, self._recurring) for n, each in self._by_rank.items()}
        for loop in loops.values():
            loop._peers = self._peers
        return loops

    @functools.cached_property
    def passes(self) -> list[Loop]:
        """A diagnosis for each epoch, of the rank that decides. Old ones of many are merged."""
        judged = self.judged
        if judged is None or self._scope.during != ALWAYS:
            return []
        return [self._part(cut) for cut in windows.passes(judged.scope, judged.root)]

    def history(self) -> list[Window]:
        judged = self.judged
        if judged is None or self._scope.during != ALWAYS:
            return []
        threads = max(count for _, count in judged.measured.flow.lane.walk())
        found = []
        for cut in windows.windows(judged.scope, judged.root, windows.fewest_steps(threads)):
            part = self._part(cut)
            fraction = part.judged.wait_fraction if part.judged else 0.0
            blamed = part.culprit.name if part.culprit else None
            ran_ns = round(part.judged.accounts.total_ns) if part.judged else 0
            found.append(Window(*cut, fraction, blamed, part.causes, ran_ns))
        return found

    def _part(self, cut: windows.Cut) -> Loop:
        assert self.judged is not None
        recurring = self.judged.recurring if cut.epoch == 0 else 1.0
        scope = self.judged.scope.between(cut.start_ns, cut.end_ns, self.judged.root)
        return Loop(scope, self.judged.root.key, recurring)

    @functools.cached_property
    def costs(self) -> dict[SiteSummary, Cost]:
        """Each stage's cost a step, summed over the threads that share the work."""
        costs: dict[SiteSummary, Cost] = {}
        for cost in self.judged.measured.flow.costs() if self.judged else ():
            if cost.site is not None:
                whole = costs.setdefault(self._scope.catalog.sites[cost.site], Cost(cost.site))
                for part in ("cpu", "blocked", "gil", "no_core"):
                    setattr(whole, part, getattr(whole, part) + getattr(cost, part))
        return costs

    @functools.cached_property
    def blame(self) -> dict[SiteSummary, float]:
        """The share of the wait that is each stage's own work; empty unless the loop is starved."""
        if self.judged is None or not self.starved:
            return {}
        sites, blamed = self._scope.catalog.sites, own_shares(self.judged)
        return dict.fromkeys(self.costs, 0.0) | {sites[key]: each for key, each in blamed.items()}

    @functools.cached_property
    def workers(self) -> dict[str | None, int]:
        """By a stage's key, the threads or processes over which its cost is summed."""
        walk = self.judged.measured.flow.lane.walk() if self.judged else ()
        return {cost.site: count for lane, count in walk for cost in lane.costs}

    def on_its_rank(self, site: SiteSummary) -> SiteSummary:
        """With the totals of the rank that decides, whose slow line healthy ranks would hide."""
        return self.judged.scope.catalog.sites.get(site.key, site) if self.judged else site

    @property
    def culprit(self) -> SiteSummary | None:
        cause = self.judged and self.judged.cause
        return self._scope.catalog.sites[cause.site] if cause and cause.site else None

    @property
    def bottleneck(self) -> StageRow | None:
        if (site := self.culprit) is None:
            return None
        return dataclasses.replace(StageRow.of(site), lines=lines_of(self.on_its_rank(site)))

    @property
    def bound(self) -> str | None:
        """What the bottleneck does, unless it starts up or hangs. Lacking a core is computing."""
        cause = self.judged and self.judged.cause
        if self.judged is None or not cause or cause.site is None:
            return None
        # What a call does is measured when it ends.
        if cause.kind in ("startup", "shutdown") or self.judged.hung:
            return None
        return changes.locate(self.judged.measured.flow, cause.site)[1].bound

    @property
    def doing(self) -> str | None:
        """`bound`, or the word for why the bottleneck has none."""
        judged = self.judged
        if judged is None or judged.cause is None:
            return None
        return self.bound or ("hung" if judged.hung else wording.name_of(judged.cause, judged))

    @functools.cached_property
    def advisor(self) -> Advisor | None:
        if self.judged is None:
            return None
        others = [each for each in self._by_rank.values() if each is not self.judged]
        return Advisor(self.judged, sorted(others, key=_severity)[-thresholds.MOST_RIVALS :])

    @property
    def remedies(self) -> list[Remedy]:
        """The best setting and the best change to the code, the greater gain first."""
        return self.advisor.remedies if self.advisor else []

    @property
    def remedy(self) -> Remedy | None:
        return next(iter(self.remedies), None)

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
        if self.advisor is None or not self.enough_data:
            raise ValueError("too little data to predict from")
        site = self.culprit or max(self.costs, key=lambda each: self.costs[each].measured)
        by_key = {stage.key: factor for stage, factor in factors.items()}
        return self.advisor.predict(by_key, site.key, workers)

    def _stage(self, stage: Any) -> SiteSummary:
        name, stages = getattr(stage, "name", stage), self._scope.catalog.stages
        for site in (*stages, *self.costs):
            if site.name == name:
                return site
        known = ", ".join(site.name for site in stages[:30])
        raise ValueError(f"faster names no stage of this profile: {name!r}. The stages: {known}")

    def to_dict(self) -> dict[str, Any]:
        brief, stages = self._brief(), filter(_has_a_row, self.costs)
        for row, site in zip(brief["stages"], stages, strict=True):
            calls = calls_of(site)
            row["call_p50_ns"], row["call_max_ns"] = calls.quantile(0.5), calls.max_ns
            row["lines"] = [dataclasses.asdict(each) for each in lines_of(self.on_its_rank(site))]
        return brief | {
            "step_parts": [dataclasses.asdict(each) for each in self.step_parts],
            "passes": [each._brief() for each in self.passes],
            "ranks": {str(rank): each._brief() for rank, each in self.ranks.items()},
        }

    def _brief(self) -> dict[str, Any]:
        which = ("name", "title", "verdict", "why_no_verdict", "starved", "wait_fraction", "rank")
        figures = ("steps", "epochs", "first_batch_ns", "wait_ns", "steady_ns", "once_ns", "bound")
        return {
            **{name: getattr(self, name) for name in (*which, *figures)},
            "purpose": self.purpose,
            "waits_for": [dataclasses.asdict(each) for each in self.waits_for],
            "bottleneck": self.culprit and self.culprit.name,
            "remedy": self.remedy and dataclasses.asdict(self.remedy),
            "remedies": [dataclasses.asdict(each) for each in self.remedies],
            "causes": [dataclasses.asdict(each) for each in self.causes],
            "findings": [dataclasses.asdict(each) for each in self.findings],
            "stages": [
                {
                    "name": site.name,
                    "ms_per_step": cost.measured / 1e6,
                    "workers": self.workers[site.key],
                    "share_of_wait": self.blame.get(site, 0.0),
                }
                for site, cost in self.costs.items()
                if _has_a_row(site)
            ],
        }


def _has_a_row(site: SiteSummary) -> bool:
    return site.is_stage or site.definition.part in ("wrapper", "preparing")


def _severity(loop: Judged) -> tuple[bool, bool, float]:
    return loop.starved is not None, bool(loop.starved), loop.wait_ns / max(1, loop.measured.steps)


def _importance(loop: Loop) -> tuple[bool, bool, float]:
    """A loop that is read for the main thread says more than that thread's own stage for it."""
    if loop.judged is None:
        return False, False, 0
    own = sum(loop.judged.measured.accounts.counted(loop.judged.recurring).values())
    own /= thresholds.NEARLY_AS_GOOD if loop.judged.measured.handed_on else 1
    return loop.enough_data, loop.purpose == "training", own


class Diagnosis(Loop):
    """The training loop, or else the one that waited longest, and what concerns all of `loops`."""

    def __init__(self, capture: Capture) -> None:
        scope = Scope(capture.catalog)
        loops = [Loop(scope, root.key) for root in scope.roots]
        self.loops = sorted(loops, key=_importance, reverse=True)
        vars(self).update(vars(self.loops[0] if loops else Loop(scope, None)))
        self.stragglers = outliers.stragglers(scope.catalog, [loop.judged for loop in self.loops])
        self.slow_workers = outliers.slow_processes(scope.catalog, of_workers=True)
        self.slow_ranks = outliers.slow_processes(scope.catalog, of_workers=False)
        self.dropped = capture.dropped
        self.overhead_ns = overhead_ns(capture.processes)

    @functools.cached_property
    def findings(self) -> list[Finding]:
        """Those of every loop, each once, and wrong data first."""
        return in_order(self.loops_with)

    @functools.cached_property
    def loops_with(self) -> dict[Finding, list[Loop]]:
        first: dict[tuple[str, str], Finding] = {}
        found: dict[Finding, list[Loop]] = {}
        for loop in self.loops:
            for each in loop.findings:
                found.setdefault(first.setdefault(each.identity, each), []).append(loop)
        return found

    def to_dict(self) -> dict[str, Any]:
        """Plain values, ready for JSON."""
        loops = [loop.to_dict() for loop in self.loops]
        lists = ("findings", "slow_workers", "slow_ranks")
        return {
            **(loops[0] if loops else super().to_dict()),
            **{name: [dataclasses.asdict(each) for each in getattr(self, name)] for name in lists},
            "stragglers": [dataclasses.asdict(e) | {"sample": e.sample} for e in self.stragglers],
            "dropped": self.dropped,
            "overhead_ns": self.overhead_ns,
            "loops": loops,
        }

    def __repr__(self) -> str:
        blamed = f" by {self.culprit.name} ({self.doing})" if self.culprit else ""
        wrong = "wrong data, " * any(each.affects == "data" for each in self.findings)
        return printable(f"<Diagnosis: {wrong}{self.verdict}{blamed}>")
