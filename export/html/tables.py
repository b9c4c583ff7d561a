"""Which stages, spans and lines the page has room for, and in what order."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Mapping
from typing import NamedTuple

from instrument.analysis.lines import Line, lines_of, own_first
from instrument.diagnosis.figures import Figures, caveats, figures_of
from instrument.diagnosis.report import MOST_LOOPS
from instrument.diagnosis.results import Diagnosis, Loop
from instrument.reading.catalog import Catalog, SiteSummary

MOST_STAGES = 120
MOST_STAGES_WITH_LINES, MOST_LINES = 4, 5
LEAST_WITH_LINES = 0.05  # of the wait


class Group(NamedTuple):
    """One loop's rows: shares of different waits must not stand side by side unmarked."""

    title: str | None
    caveats: list[str]
    rows: list[Figures]


def groups_of(catalog: Catalog, diagnosis: Diagnosis) -> list[Group]:
    """The loops' stages, outermost first, then the rest. One of several loops is in the first."""
    groups, seen = [], set[SiteSummary]()
    for loop in diagnosis.loops:
        rows = [
            each
            for site, each in figures_of(loop).items()
            if site not in seen and (site.is_stage or each.is_blamed)
        ]
        seen.update(each.site for each in rows)
        title = loop.title if len(diagnosis.loops) > 1 else None
        groups.append(
            Group(title, caveats(loop, "“a step”, “of wait” and “cpu”", "“a step”"), rows)
        )
    rest = [Figures(site) for site in reversed(catalog.stages) if site not in seen]
    groups.append(Group("In no loop" if groups else None, [], rest))
    kept = _weightiest([each for group in groups for each in group.rows], diagnosis)
    groups = [group._replace(rows=[e for e in group.rows if e.site in kept]) for group in groups]
    return [group for group in groups if group.rows]


def _weightiest(rows: list[Figures], diagnosis: Diagnosis) -> set[SiteSummary]:
    roots = {loop.root for loop in diagnosis.loops[:MOST_LOOPS]}

    def weight(each: Figures) -> tuple[bool, bool, bool, int]:
        site = each.site
        needed = site in roots or site is diagnosis.culprit
        queue = site.definition.queue is not None and site in diagnosis.costs
        return needed, queue, each.is_bottleneck, each.calls.steady_ns

    return {each.site for each in sorted(rows, key=weight)[-MOST_STAGES:]}


def other_spans(catalog: Catalog, shown: Collection[SiteSummary]) -> list[Figures]:
    work = {stage.work for stage in catalog.stages}
    sites = [s for s in catalog.sites.values() if not (s.is_stage or s in work or s in shown)]
    sites.sort(key=lambda site: -site.totals.sums.self_ns)
    return [Figures(site) for site in sites if site.totals.spans]


def span_names(site: SiteSummary) -> list[str]:
    """A pool's work is in its workers' spans."""
    return [site.name, *([site.work.name] if site.work and site.definition.queue == "pool" else [])]


def longest_spans(catalog: Catalog, by_name: Mapping[str, int]) -> dict[SiteSummary, int]:
    """Spans are known by name, so a name that two sites share says nothing of either."""
    users = Counter(site.name for site in catalog.sites.values())
    return {
        site: max(by_name.get(name, 0) * (users[name] == 1) for name in span_names(site))
        for site in catalog.sites.values()
    }


def slow_lines(loops: list[Loop]) -> list[tuple[Loop, SiteSummary, list[Line]]]:
    """Of the stages that a starved loop waits for. Those with the program's own lines are first."""
    found: dict[SiteSummary, tuple[Loop, SiteSummary, list[Line]]] = {}
    for loop in loops:
        for site, share in loop.blame.items():
            if share >= LEAST_WITH_LINES and (lines := lines_of(loop.on_its_rank(site))):
                found.setdefault(site, (loop, site, own_first(lines[:MOST_LINES])))
    heaviest = sorted(found.values(), key=lambda e: -e[0].blame[e[1]] * e[0].wait_ns)
    return sorted(heaviest[:MOST_STAGES_WITH_LINES], key=lambda e: e[2][0].library is not None)
