"""The one screen."""

from __future__ import annotations

from instrument.analysis.averages import key_averages
from instrument.base.text import duration, printable
from instrument.diagnosis import hangs, step_parts, thresholds, wording
from instrument.diagnosis.accounts import UNEXPLAINED
from instrument.diagnosis.advice import sentences
from instrument.diagnosis.causes import OWN_WORK, by_name
from instrument.diagnosis.findings import Finding, is_first_pass_only
from instrument.diagnosis.outliers import SlowProcess, Straggler
from instrument.diagnosis.results import Diagnosis, Loop
from instrument.diagnosis.stage_table import other_stages, stage_table
from instrument.diagnosis.verdict import Judged
from instrument.reading.capture import Capture
from instrument.reading.catalog import SiteSummary

MOST_LOOPS = 8
MOST_CAUSES = 5
MOST_OUTLIERS = 3
MOST_WRONG_DATA = 10


def report(capture: Capture) -> str:
    return text_of(Diagnosis(capture), capture)


def text_of(diagnosis: Diagnosis, capture: Capture) -> str:
    shown: set[SiteSummary] = set()
    sections = ["\n".join(wrong_data(diagnosis)), *hangs.in_report(capture.catalog)]
    for loop in diagnosis.loops[:MOST_LOOPS] or [diagnosis]:
        title = printable(f"{loop.title}:") + "\n" if len(diagnosis.loops) > 1 else ""
        sections += [title + headline(loop, diagnosis.dropped), stage_table(loop, shown)]
        sections.append("\n".join(advice(loop) + own_findings(diagnosis, loop)))
    if len(diagnosis.loops) > MOST_LOOPS:
        sections.append(f"… and {len(diagnosis.loops) - MOST_LOOPS} more loops: see stages().")
    else:
        sections.append(other_stages(capture.catalog, shown))
    sections += ["\n".join(shared_findings(diagnosis)), _user_spans(capture)]
    sections.append("\n".join(remarks(diagnosis)))
    return "\n\n".join(section for section in sections if section)


def wrong_data(diagnosis: Diagnosis) -> list[str]:
    """These stand above the verdict, and nowhere else."""
    lines = []
    for each in (each for each in diagnosis.findings if each.affects == "data"):
        where = loops_named(diagnosis, each)
        lines.append(printable(f"WRONG DATA{where and f' in {where}'}: {each.text}"))
    if len(lines) > MOST_WRONG_DATA:
        lines[MOST_WRONG_DATA:] = [f"… and {len(lines) - MOST_WRONG_DATA:,} more: see findings."]
    return lines


def own_findings(diagnosis: Diagnosis, loop: Loop) -> list[str]:
    """Those of this loop alone, apart from wrong data."""
    alone = (each for each in loop.findings if diagnosis.loops_with.get(each) == [loop])
    return [printable(each.text) for each in alone if each.affects != "data"]


def shared_findings(diagnosis: Diagnosis) -> list[str]:
    """Those that several loops have, apart from wrong data."""
    return [
        printable(f"In {loops_named(diagnosis, each)}: {each.text}")
        for each, loops in diagnosis.loops_with.items()
        if len(loops) > 1 and each.affects != "data"
    ]


def loops_named(diagnosis: Diagnosis, finding: Finding) -> str:
    """The loops that have it; empty if there is only one loop."""
    roots = [loop.root for loop in diagnosis.loops_with[finding] if loop.root]
    return wording.loops(roots) if len(diagnosis.loops) > 1 else ""


def headline(loop: Loop, dropped: int) -> str:
    details = [f"{loop.steps:,} step{'' if loop.steps == 1 else 's'}"]
    if loop.first_batch_ns is not None:
        again = f" in each of {loop.epochs:,} passes" if loop.epochs > 1 else ""
        details.append(f"first batch {duration(loop.first_batch_ns)}{again}")
    details.append(f"{dropped:,} spans dropped")
    return f"{verdict(loop, duration(loop.steady_ns))}   ({', '.join(details)})"


def verdict(loop: Loop, of_what: str) -> str:
    if loop.wait_fraction is None or loop.judged is None:
        return "NO VERDICT: too little data"
    when = ", MOSTLY IN THE FIRST EPOCH" * bool(loop.starved and is_first_pass_only(loop.judged))
    rank = f" on rank {loop.rank}" if loop.rank_count > 1 else ""
    unasked = bool(loop.starved) and loop.judged.device_is_unasked
    # At the threshold, whole numbers would not show on which side it is.
    digits = int(round(loop.wait_fraction, 2) == thresholds.STARVED_ABOVE)
    waited = f"the loop waited for data {loop.wait_fraction:.{digits}%} of {of_what}{rank}"
    clock = ", by the host's clock: its device was not asked" * unasked
    return f"{loop.verdict.upper()}{when}: {waited}{clock}"


def advice(loop: Loop) -> list[str]:
    """The causes, the slow lines and the remedy."""
    lines, judged = [], loop.judged
    if judged is None or loop.why_no_verdict:
        lines += [loop.why_no_verdict or "", *(wording.hang(judged) if judged else ())]
    elif judged.hung:
        lines += shares_of_wait(loop) + wording.hang(judged)
    else:
        lines += _starved(loop, judged) if loop.starved else []
        lines += sentences.first_batches(judged)
        if not lines and not any(each.kind in ("wrapped", "slowdown") for each in loop.findings):
            lines.append("The loop is not starved: faster loading would gain little.")
        lines += step_parts.sentences(loop.step_parts, judged)
    return [printable(line) for line in lines]


def shares_of_wait(loop: Loop) -> list[str]:
    """One line, or none where the loop is not starved."""
    shares = by_name(loop.causes).items() if loop.starved else ()
    named = [f"{name} {share:.0%}" for name, share in shares if share >= thresholds.SMALLEST_CAUSE]
    return [f"The wait: {', '.join(named[:MOST_CAUSES])}."] if named else []


def _starved(loop: Loop, judged: Judged) -> list[str]:
    lines = shares_of_wait(loop)
    if len(loop.ranks) > 1:
        starved = sum(each.starved is True for each in loop.ranks.values())
        lines.append(
            f"Rank {loop.rank} waits most, and holds back any ranks that keep in step with it. "
            f"{starved} of the {len(loop.ranks)} {'is' if starved == 1 else 'are'} starved."
        )
    unexplained = judged.counted.get(UNEXPLAINED, 0) / judged.wait_ns
    if judged.cause is None or unexplained > thresholds.NOTABLE:
        lines.append(
            f"{unexplained:.0%} of the wait is unexplained: nothing that is timed was running."
        )
    if judged.cause is None or loop.culprit is None:
        return lines
    lines.append(sentences.cause(judged.cause, judged))
    if judged.cause.kind in OWN_WORK:
        slow = wording.notable_lines(loop.on_its_rank(loop.culprit))
        lines += [f"  {wording.line(each)}" for each in slow]
    assert loop.advisor is not None
    return lines + [f"  {each}" for each in sentences.advice(loop.advisor)]


def remarks(diagnosis: Diagnosis) -> list[str]:
    """Stragglers, slow processes and the profiler's own cost."""
    alike: dict[object, list[Straggler]] = {}
    for each in diagnosis.stragglers:
        alike.setdefault(each if each.key is None else (each.stage, each.key), []).append(each)
    lines = [
        ("Stragglers: " if index == 0 else " " * 12) + _straggler(group[0], len(group))
        for index, group in enumerate(list(alike.values())[:MOST_OUTLIERS])
    ]
    return [printable(line) for line in (*lines, *slow_processes(diagnosis), overhead(diagnosis))]


def slow_processes(diagnosis: Diagnosis) -> list[str]:
    slow = diagnosis.slow_ranks[:MOST_OUTLIERS] + diagnosis.slow_workers[:MOST_OUTLIERS]
    return list(map(_slow_process, slow))


def overhead(diagnosis: Diagnosis) -> str:
    whole = sum(
        loop.judged.accounts.total_ns * max(1, loop.rank_count)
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


def _slow_process(each: SlowProcess) -> str:
    place = _place(each.rank, each.worker)
    return f"Slow: {place} takes {each.factor:.1f}× as long as its peers in {each.stage}."


def _user_spans(capture: Capture) -> str:
    work = {site.name for site in capture.catalog.sites.values() if site.definition.work_of}
    rows = key_averages(capture, False, 0)
    rows[:] = [row for row in rows if row.scope in ("user", "function") and row.key not in work]
    return rows.table("cpu_time_total", 8) if rows else ""
