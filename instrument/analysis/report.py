"""The one screen."""

from __future__ import annotations

import os
from collections.abc import Iterator

from instrument.analysis.averages import key_averages
from instrument.analysis.diagnosis import Diagnosis, Loop
from instrument.analysis.outliers import SlowProcess, Straggler
from instrument.analysis.text import duration, printable, table
from instrument.reading.capture import Capture
from instrument.reading.catalog import Site

MOST_LOOPS = 8
MOST_ROWS = 60
DEEPEST_INDENT = 16
_DOING = {
    "cpu": "is computing",
    "blocked": "is blocked (I/O, a sleep or a lock), not computing",
    "gil": "is waiting for the GIL",
}


def report(capture: Capture) -> str:
    diagnosis = Diagnosis(capture)
    shown: set[Site] = set()
    sections = []
    for loop in diagnosis.loops[:MOST_LOOPS] or [diagnosis]:
        sections.append(headline(loop, diagnosis.dropped))
        if loop.root is not None:
            sections += [_stage_table(loop, [loop.root], shown), "\n".join(advice(loop))]
    if len(diagnosis.loops) > MOST_LOOPS:
        sections.append(f"… and {len(diagnosis.loops) - MOST_LOOPS} more loops: see stages().")
    elif rest := _outermost([stage for stage in capture.catalog.stages if stage not in shown]):
        sections.append(_stage_table(Loop(None, capture.catalog), rest, shown))
    sections += [_user_spans(capture), "\n".join(findings(diagnosis))]
    return "\n\n".join(section for section in sections if section)


def headline(loop: Loop, dropped: int) -> str:
    details = [f"{loop.steps:,} step{'' if loop.steps == 1 else 's'}"]
    if loop.first_batch_ns is not None:
        again = f" in each of {loop.epochs:,} passes" if loop.epochs > 1 else ""
        details.append(f"first batch {duration(loop.first_batch_ns)}{again}")
    details.append(f"{dropped:,} spans dropped")
    verdict = "NO VERDICT: too little data"
    if loop.wait_fraction is not None:
        waited = f"{loop.wait_fraction:.0%} of {duration(loop.steady_ns)}"
        verdict = f"{loop.verdict.upper()}: the loop waited for data {waited}"
    return f"{verdict}   ({', '.join(details)})"


def advice(loop: Loop) -> list[str]:
    """What the bottleneck does, and the remedy."""
    lines = []
    if loop.culprit is not None and loop.bound is not None and loop.remedy is not None:
        source, remedy = loop.culprit.definition.source, loop.remedy
        place = f" ({os.path.basename(source)})" if source else ""
        cores = ", and waiting for a free core" if loop.short_of_cores else ""
        following = f"; {remedy.next_bottleneck} is next" if remedy.next_bottleneck else ""
        lines += [
            f"{loop.culprit.name}{place} {_DOING[loop.bound]}{cores}.",
            f"  {remedy.text}: about {remedy.speedup:.1f}× faster{following}.",
        ]
    first = (loop.first_batch_ns or 0) * loop.epochs
    if loop.enough_data and first > max(0.25 * loop.steady_ns, 5 * loop.step_ns * loop.epochs):
        lead = "Apart from that," if loop.starved else "Later steps are well fed, but"
        share = first / (first + loop.steady_ns)
        lines.append(f"{lead} waiting for first batches took {share:.0%} of the time.")
        site = loop.slowest_to_start
        if site is not None and (sums := site.totals.sums)["first_ns"] > first / 2:
            lines.append(
                f"  {site.name} spent {duration(sums['first_ns'])} on them, for "
                f"{sums['first_items']:,} items. A shuffle fills its buffer before it yields."
                if sums["first_items"] > 0.25 * sums["items"]
                else f"  {site.name} spent {duration(sums['first_ns'])} on them."
            )
    elif loop.starved is False:
        lines.append("The loop is not starved: faster loading would gain little.")
    return [printable(line) for line in lines]


def findings(diagnosis: Diagnosis) -> list[str]:
    """Stragglers, slow processes and the profiler's own cost."""
    lines = [
        ("Stragglers: " if index == 0 else " " * 12) + _straggler(each)
        for index, each in enumerate(diagnosis.stragglers[:3])
    ]
    lines += map(_slow_process, (diagnosis.slow_ranks[:3] + diagnosis.slow_workers[:3]))
    whole = sum(
        loop.steady_ns + (loop.first_batch_ns or 0) * loop.epochs for loop in diagnosis.loops
    )
    share = f", {min(1, diagnosis.overhead_ns / whole):.1%} of the loop's time" if whole else ""
    lines.append(f"Profiler overhead: about {duration(diagnosis.overhead_ns)}{share}.")
    return [printable(line) for line in lines]


def _place(rank: int | None, worker: int | None) -> str:
    parts = (("rank", rank), ("worker", worker))
    return " ".join(f"{name} {number}" for name, number in parts if number is not None)


def _straggler(each: Straggler) -> str:
    sample = each.key if each.key is not None else f"item {each.item}"
    place = _place(each.rank, each.worker)
    step = "" if each.step is None else f" and stalled step {each.step}"
    where = f"{each.stage} on {place}" if place else each.stage
    return f"{sample} took {duration(each.duration_ns)} in {where}{step}."


def _slow_process(each: SlowProcess) -> str:
    place = _place(each.rank, each.worker)
    return f"Slow: {place} takes {each.factor:.1f}× as long as its peers in {each.stage}."


def _sources(site: Site) -> list[Site]:
    return list(dict.fromkeys((site.work.inputs if site.work else []) + site.inputs))


def _outermost(stages: list[Site]) -> list[Site]:
    consumed = {source for stage in stages for source in _sources(stage)}
    return [stage for stage in stages if stage not in consumed]


def _tree(roots: list[Site]) -> Iterator[tuple[Site, int, bool]]:
    """Each stage with its depth, and whether it has appeared already, as one behind a fork does."""
    seen: set[Site] = set()
    pending = [(root, 0) for root in reversed(roots)]
    while pending:
        site, depth = pending.pop()
        yield site, depth, site in seen
        if site not in seen:
            seen.add(site)
            pending += [(source, depth + 1) for source in reversed(_sources(site))]


def _stage_table(loop: Loop, roots: list[Site], shown: set[Site]) -> str:
    rows = [["stage", "items", "ms/step", "of wait", "cpu", "p50", "max", ""]]
    hidden = 0
    for site, depth, repeated in _tree(roots):
        shown.add(site)
        name = "  " * (min(depth, DEEPEST_INDENT) - 1) + "└ " * bool(depth) + site.name
        if len(rows) > MOST_ROWS and site is not loop.culprit:
            hidden += 1
        elif repeated:
            rows.append([f"{name} (above)", *[""] * 7])
        else:
            rows.append([name, *_figures(loop, site)])
    return table(rows, left=(0, 7)) + (f"\n… and {hidden:,} more: see stages()." if hidden else "")


def _figures(loop: Loop, site: Site) -> list[str]:
    cost, definition = loop.costs.get(site), site.definition
    calls = site.work.totals if site.work and definition.queue == "pool" else site.totals
    remarks = ["◀ bottleneck"] * (site is loop.culprit)
    if definition.queue in ("pool", "loader") and definition.workers:
        remarks.append(f"{definition.workers} worker{'s' * (definition.workers > 1)}")
    if site.totals.sums["errors"]:
        remarks.append(f"{site.totals.sums['errors']:,} failed")
    known = cost is not None and loop.steps > loop.epochs
    return [
        f"{site.totals.sums['items']:,}",
        f"{cost.measured / 1e6:,.{3 if loop.step_ns < 1e6 else 1}f}" if cost and known else "-",
        f"{loop.blame.get(site, 0):.0%}" if loop.blame else "-",
        f"{cost.cpu / cost.measured:.0%}" if cost and cost.measured else "-",
        duration(calls.quantile(0.5)),
        duration(calls.max_ns),
        ", ".join(remarks),
    ]


def _user_spans(capture: Capture) -> str:
    work = {site.work.name for site in capture.catalog.stages if site.work}
    rows = key_averages(capture, False, 0)
    rows[:] = [row for row in rows if row.scope in ("user", "function") and row.key not in work]
    return rows.table("cpu_time_total", 8) if rows else ""
