"""The one screen."""

from __future__ import annotations

from collections.abc import Iterator

from instrument.analysis.averages import key_averages
from instrument.analysis.lines import lines_of
from instrument.base.text import duration, printable, table
from instrument.diagnosis import hangs, lanes, step_parts, thresholds, wording
from instrument.diagnosis.accounts import UNEXPLAINED
from instrument.diagnosis.advice import sentences
from instrument.diagnosis.findings import is_first_pass_only
from instrument.diagnosis.outliers import SlowProcess, Straggler
from instrument.diagnosis.results import Diagnosis, Loop
from instrument.diagnosis.scope import Scope
from instrument.diagnosis.verdict import Judged
from instrument.reading.capture import Capture
from instrument.reading.catalog import SiteSummary

MOST_LOOPS = 8
MOST_ROWS = 60
MOST_CAUSES = 5
MOST_LINES = 3
MOST_OUTLIERS = 3
DEEPEST_INDENT = 16
SMALLEST_SHARE = 0.02


def report(capture: Capture) -> str:
    diagnosis = Diagnosis(capture)
    shown: set[SiteSummary] = set()
    sections = hangs.in_report(capture.catalog)
    for loop in diagnosis.loops[:MOST_LOOPS] or [diagnosis]:
        title = printable(f"{loop.title}:") + "\n" if len(diagnosis.loops) > 1 else ""
        sections.append(title + headline(loop, diagnosis.dropped))
        if loop.root is not None:
            sections.append(stage_table(loop, [loop.root], shown))
        sections.append("\n".join(advice(loop)))
    if len(diagnosis.loops) > MOST_LOOPS:
        sections.append(f"… and {len(diagnosis.loops) - MOST_LOOPS} more loops: see stages().")
    elif rest := _outermost([stage for stage in capture.catalog.stages if stage not in shown]):
        sections.append(stage_table(Loop(Scope(capture.catalog), None), rest, shown))
    sections += [_user_spans(capture), "\n".join(remarks(diagnosis))]
    return "\n\n".join(section for section in sections if section)


def headline(loop: Loop, dropped: int) -> str:
    details = [f"{loop.steps:,} step{'' if loop.steps == 1 else 's'}"]
    if loop.first_batch_ns is not None:
        again = f" in each of {loop.epochs:,} passes" if loop.epochs > 1 else ""
        details.append(f"first batch {duration(loop.first_batch_ns)}{again}")
    details.append(f"{dropped:,} spans dropped")
    verdict = "NO VERDICT: too little data"
    if loop.wait_fraction is not None and loop.judged is not None:
        when = ", MOSTLY IN THE FIRST EPOCH" * bool(
            loop.starved and is_first_pass_only(loop.judged)
        )
        rank = f" on rank {loop.rank}" if len(loop.ranks) > 1 else ""
        waited = f"{loop.wait_fraction:.0%} of {duration(loop.steady_ns)}{rank}"
        verdict = f"{loop.verdict.upper()}{when}: the loop waited for data {waited}"
        if loop.starved and loop.judged.device_is_unasked:
            verdict += ", by the host's clock: its device was not asked"
    return f"{verdict}   ({', '.join(details)})"


def advice(loop: Loop, brief: bool = False) -> list[str]:
    """The causes and the remedy. Unless `brief`, the slow lines and the findings too."""
    lines, judged = [], loop.judged
    if judged is None or loop.why_no_verdict:
        lines += [loop.why_no_verdict or "", *(wording.hang(judged) if judged else ())]
    elif judged.hung:
        lines += shares_of_wait(loop) + wording.hang(judged)
    else:
        lines += _starved(loop, judged, brief) if loop.starved else []
        lines += sentences.first_batches(judged)
        if not lines and not any(finding.kind == "wrapped" for finding in loop.findings):
            lines.append("The loop is not starved: faster loading would gain little.")
        lines += [] if brief else step_parts.sentences(loop.step_parts, bool(loop.starved))
    findings = [] if brief else [finding.text for finding in loop.findings]
    return [printable(line) for line in lines + findings]


def shares_of_wait(loop: Loop) -> list[str]:
    """One line, or none where there was no wait."""
    judged = loop.judged
    assert judged is not None
    shares = [
        f"{wording.name_of(reason, judged)} {cause.share:.0%}"
        for reason, cause in zip(judged.accounts.waits, loop.causes, strict=True)
        if cause.share >= SMALLEST_SHARE
    ]
    return [f"The wait: {', '.join(shares[:MOST_CAUSES])}."] if shares else []


def _starved(loop: Loop, judged: Judged, brief: bool) -> list[str]:
    lines = shares_of_wait(loop)
    if len(loop.ranks) > 1:
        fed = sum(each.starved is False for each in loop.ranks.values())
        lines.append(
            f"Rank {loop.rank} waits most, and holds back any ranks that keep in step with it. "
            f"{fed} of the {len(loop.ranks)} are fed."
        )
    unexplained = judged.counted.get(UNEXPLAINED, 0) / judged.wait_ns
    if judged.cause is None or unexplained > thresholds.NOTABLE:
        lines.append(
            f"{unexplained:.0%} of the wait is unexplained: nothing that is timed was running."
        )
    if judged.cause is None or loop.culprit is None:
        return lines
    lines.append(sentences.cause(judged.cause, judged))
    if judged.cause.kind in ("stage", "sampler") and not brief:
        costliest = lines_of(judged.scope.catalog.sites[loop.culprit.key])[:MOST_LINES]
        lines += [f"  {wording.line(e)}" for e in costliest if e.share > thresholds.NOTABLE]
    assert loop.advisor is not None
    return lines + [f"  {each}" for each in sentences.advice(loop.advisor)]


def remarks(diagnosis: Diagnosis) -> list[str]:
    """Stragglers, slow processes and the profiler's own cost."""
    alike: dict[object, list[Straggler]] = {}
    for each in (e for e in diagnosis.stragglers if 2 * e.duration_ns > diagnosis.step_ns):
        alike.setdefault(each if each.key is None else (each.stage, each.key), []).append(each)
    lines = [
        ("Stragglers: " if index == 0 else " " * 12) + _straggler(group[0], len(group))
        for index, group in enumerate(list(alike.values())[:MOST_OUTLIERS])
    ]
    for slow in (diagnosis.slow_ranks, diagnosis.slow_workers):
        lines += map(slow_process, slow[:MOST_OUTLIERS])
    return [printable(line) for line in (*lines, overhead(diagnosis))]


def overhead(diagnosis: Diagnosis) -> str:
    whole = sum(
        loop.judged.accounts.total_ns * max(1, len(loop.ranks))
        for loop in diagnosis.loops
        if loop.judged
    )
    share = f", {min(1, diagnosis.overhead_ns / whole):.1%} of the loop's time" if whole else ""
    return f"Profiler overhead: about {duration(diagnosis.overhead_ns)}{share}."


def _place(rank: int | None, worker: int | None) -> str:
    parts = (("rank", rank), ("worker", worker))
    return " ".join(f"{name} {number}" for name, number in parts if number is not None)


def _straggler(each: Straggler, times: int) -> str:
    place = _place(each.rank, each.worker)
    where = f"{each.stage} on {place}" if place else each.stage
    step = "the loop" if each.step is None else f"step {each.step}"
    stalled = f" and stalled {step}" if each.stalled else ""
    again = f" It was slow {times} times." if times > 1 else ""
    return f"{each.sample} took {duration(each.duration_ns)} in {where}{stalled}.{again}"


def slow_process(each: SlowProcess) -> str:
    place = _place(each.rank, each.worker)
    return f"Slow: {place} takes {each.factor:.1f}× as long as its peers in {each.stage}."


def _sources(site: SiteSummary, loop: Loop) -> list[SiteSummary]:
    """A sampler or a wrapper has a row only where it matters."""
    notable = thresholds.DOES_NOTHING * loop.step_ns
    parts = [each for each in site.parts if each in loop.costs]
    return [
        *(e for e in parts if loop.costs[e].measured > notable or e.inputs or e is loop.culprit),
        *lanes.sources(site),
    ]


def _outermost(stages: list[SiteSummary]) -> list[SiteSummary]:
    consumed = {source for stage in stages for source in lanes.sources(stage)}
    return [stage for stage in stages if stage not in consumed]


def _tree(loop: Loop, roots: list[SiteSummary]) -> Iterator[tuple[SiteSummary, int, bool]]:
    """Each stage with its depth, and whether it has appeared already, as one behind a fork does."""
    seen: set[SiteSummary] = set()
    pending = [(root, 0) for root in reversed(roots)]
    while pending:
        site, depth = pending.pop()
        yield site, depth, site in seen
        if site not in seen:
            seen.add(site)
            pending += [(source, depth + 1) for source in reversed(_sources(site, loop))]


def stage_table(loop: Loop, roots: list[SiteSummary], shown: set[SiteSummary]) -> str:
    rows = [["stage", "items", "ms/step", "of wait", "cpu", "p50", "max", ""]]
    hidden = 0
    for site, depth, repeated in _tree(loop, roots):
        shown.add(site)
        name = "  " * (min(depth, DEEPEST_INDENT) - 1) + "└ " * bool(depth) + site.name
        if len(rows) > MOST_ROWS and site is not loop.culprit:
            hidden += 1
        elif repeated:
            rows.append([f"{name} (above)", *[""] * 7])
        else:
            rows.append([name, *_figures(loop, site)])
    return table(rows, left=(0, 7)) + (f"\n… and {hidden:,} more: see stages()." if hidden else "")


def _figures(loop: Loop, site: SiteSummary) -> list[str]:
    cost, definition = loop.costs.get(site), site.definition
    calls = site.work.totals if site.work and definition.queue == "pool" else site.totals
    notes = ["◀ bottleneck"] * (site is loop.culprit)
    if definition.queue in ("pool", "loader") and definition.workers:
        notes.append(f"{definition.workers} worker{'s' * (definition.workers > 1)}")
    if definition.collective:
        notes.append("waits for other ranks")
    if site.totals.sums.errors:
        notes.append(f"{site.totals.sums.errors:,} failed")
    known = cost is not None and loop.steps > loop.epochs
    return [
        f"{site.totals.sums.items:,}" if calls.spans or site.is_stage else "-",
        f"{cost.measured / 1e6:,.{3 if loop.step_ns < 1e6 else 1}f}" if cost and known else "-",
        f"{loop.blame.get(site, 0):.0%}" if loop.blame else "-",
        f"{cost.cpu / cost.measured:.0%}" if cost and cost.measured else "-",
        duration(calls.quantile(0.5)) if calls.spans else "-",
        duration(calls.max_ns) if calls.spans else "-",
        ", ".join(notes),
    ]


def _user_spans(capture: Capture) -> str:
    work = {site.name for site in capture.catalog.sites.values() if site.definition.work_of}
    rows = key_averages(capture, False, 0)
    rows[:] = [row for row in rows if row.scope in ("user", "function") and row.key not in work]
    return rows.table("cpu_time_total", 8) if rows else ""
