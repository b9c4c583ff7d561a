"""The report's table: a loop's stages as a tree."""

from __future__ import annotations

from collections.abc import Iterator

from instrument.base.text import duration, table
from instrument.diagnosis import lanes, thresholds
from instrument.diagnosis.figures import Figures, caveats, figures_of
from instrument.diagnosis.results import Loop
from instrument.reading.catalog import Catalog, SiteSummary

MOST_ROWS = 60
DEEPEST_INDENT = 16
_Known = dict[SiteSummary, Figures]


def stage_table(loop: Loop, shown: set[SiteSummary]) -> str:
    """Empty without a loop. Its stages are added to `shown`."""
    if loop.root is None:
        return ""
    rows = _table([loop.root], figures_of(loop), loop.step_ns, shown)
    return "\n".join([rows, *caveats(loop, "ms/step, of wait and cpu", "ms/step")])


def other_stages(catalog: Catalog, shown: set[SiteSummary]) -> str:
    """Those that no loop reads."""
    rest = [stage for stage in catalog.stages if stage not in shown]
    consumed = {source for stage in rest for source in lanes.sources(stage)}
    roots = [stage for stage in rest if stage not in consumed]
    return _table(roots, {}, 0, shown) if roots else ""


def _table(roots: list[SiteSummary], known: _Known, step_ns: float, shown: set[SiteSummary]) -> str:
    rows = [["stage", "items", "ms/step", "of wait", "cpu", "own p50", "own max", ""]]
    hidden = 0
    for site, depth, repeated in _tree(roots, known, step_ns):
        shown.add(site)
        figures = known.get(site) or Figures(site)
        name = "  " * (min(depth, DEEPEST_INDENT) - 1) + "└ " * bool(depth) + site.name
        if len(rows) > MOST_ROWS and not figures.is_bottleneck:
            hidden += 1
        elif repeated:
            rows.append([f"{name} (above)", *[""] * 7])
        else:
            rows.append([name, *_cells(figures, digits=3 if step_ns < 1e6 else 1)])
    return table(rows, left=(0, 7)) + (f"\n… and {hidden:,} more: see stages()." if hidden else "")


def _tree(
    roots: list[SiteSummary], known: _Known, step_ns: float
) -> Iterator[tuple[SiteSummary, int, bool]]:
    """Each stage with its depth, and whether it has appeared already, as one behind a fork does."""
    seen: set[SiteSummary] = set()
    pending = [(root, 0) for root in reversed(roots)]
    while pending:
        site, depth = pending.pop()
        yield site, depth, site in seen
        if site not in seen:
            seen.add(site)
            parts = [
                each for each in site.parts if each in known and _matters(known[each], step_ns)
            ]
            pending += [(source, depth + 1) for source in reversed(parts + lanes.sources(site))]


def _matters(part: Figures, step_ns: float) -> bool:
    """A sampler or a wrapper has a row only then."""
    costly = (part.step_ns or 0) > thresholds.DOES_NOTHING * step_ns
    return costly or part.is_blamed or bool(part.site.inputs)


def _cells(figures: Figures, digits: int) -> list[str]:
    site, calls, definition = figures.site, figures.calls, figures.site.definition
    notes = ["◀ bottleneck"] * figures.is_bottleneck + figures.besides_named
    if definition.queue in ("pool", "loader") and definition.workers:
        notes.append(f"{definition.workers} worker{'s' * (definition.workers > 1)}")
    if definition.collective:
        notes.append("waits for other ranks")
    if site.totals.sums.errors:
        notes.append(f"{site.totals.sums.errors:,} failed")
    return [
        f"{site.totals.sums.items:,}" if calls.spans or site.is_stage else "-",
        "-" if figures.step_ns is None else f"{figures.step_ns / 1e6:,.{digits}f}",
        "-" if figures.share is None else f"{figures.share:.0%}",
        "-" if figures.cpu is None else f"{figures.cpu:.0%}",
        duration(calls.quantile(0.5)) if calls.spans else "-",
        duration(calls.max_ns) if calls.spans else "-",
        ", ".join(notes),
    ]
