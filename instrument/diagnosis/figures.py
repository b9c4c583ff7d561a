"""A stage's figures in one loop, as the report, `top` and the page all show them."""

from __future__ import annotations

from dataclasses import dataclass, field

from instrument.analysis.stages import calls_of
from instrument.diagnosis import thresholds
from instrument.diagnosis.causes import OWN_WORK, by_name
from instrument.diagnosis.results import Loop
from instrument.reading.catalog import SiteSummary
from instrument.reading.totals import Totals


@dataclass(frozen=True)
class Figures:
    """`site` and `calls` cover all ranks, and the rest is of the rank that decides."""

    site: SiteSummary
    step_ns: float | None = None  # summed over `workers`
    workers: int = 1
    cpu: float | None = None
    share: float | None = None  # of the wait, for its own work
    besides: dict[str, float] = field(default_factory=dict)  # other causes there, by name
    is_bottleneck: bool = False

    @property
    def calls(self) -> Totals:
        return calls_of(self.site)

    @property
    def is_blamed(self) -> bool:
        """Then even a sampler or a wrapper has a row."""
        return self.is_bottleneck or (self.share or 0) >= thresholds.SMALLEST_CAUSE

    @property
    def besides_named(self) -> list[str]:
        return [f"{name} {share:.0%}" for name, share in self.besides.items()]


def figures_of(loop: Loop) -> dict[SiteSummary, Figures]:
    """Of the stages that it reads, outermost first."""
    shares, besides = by_name(loop.causes), dict[str | None, dict[str, float]]()
    for cause in loop.causes if loop.starved else ():
        if cause.kind not in OWN_WORK and shares[cause.name] >= thresholds.SMALLEST_CAUSE:
            besides.setdefault(cause.stage, {})[cause.name] = shares[cause.name]
            shares[cause.name] = 0  # it is told at the stage that has most of it
    has_steps = loop.judged is not None and loop.judged.measured.steps > 0
    return {
        site: Figures(
            site,
            step_ns=cost.measured if has_steps else None,
            workers=loop.workers[site.key],
            cpu=cost.cpu / cost.measured if cost.measured else None,
            share=loop.blame.get(site),
            besides=besides.get(site.name, {}),
            is_bottleneck=site is loop.culprit,
        )
        for site, cost in loop.costs.items()
    }


def caveats(loop: Loop, columns: str, per_step: str) -> list[str]:
    """What a reader of its table could not tell. `columns` names those that are one rank's."""
    notes = []
    if loop.rank_count > 1:
        others = f"The others cover all {loop.rank_count:,} ranks."
        notes.append(f"The columns {columns} are rank {loop.rank}'s. {others}")
    if max(loop.workers.values(), default=1) > 1 and loop.steps > loop.epochs:
        notes.append(f"Where workers share a stage, {per_step} is the sum over them all.")
    return notes
