"""Whether a run hangs or has hung, and the paragraphs that explain it."""

from __future__ import annotations

from instrument.base.text import printable
from instrument.diagnosis import deaths, hung_ranks, stuck_threads, thresholds
from instrument.reading import stalls
from instrument.reading.catalog import Catalog
from instrument.reading.stalls import Stall
from instrument.reading.totals import Process

MOST_THREADS, MOST_ALIKE, MOST_DEATHS = 6, 2, 4


def in_report(catalog: Catalog) -> list[str]:
    """Paragraphs, or none for a run whose loops were never stuck and whose workers lived."""
    found, paragraphs = hung_threads(catalog), summary(catalog)
    shown: dict[object, int] = {}
    for process, stall in found:
        alike = stall.sites[-1:], stuck_threads.at_line(stall)
        count = shown.get(repr(alike), 0)
        if count < MOST_ALIKE and sum(shown.values()) < MOST_THREADS:
            shown[repr(alike)] = count + 1
            lines = stuck_threads.details(process, stall, catalog)
            heading = f"{name_of(process, stall.thread or str(stall.tid))}:"
            paragraphs.append("\n".join(map(printable, [heading, *(f"  {e}" for e in lines)])))
    if more := len(found) - sum(shown.values()):
        paragraphs.append(f"… and {more:,} more: `pipespan where` shows every stuck thread.")
    return paragraphs


def summary(catalog: Catalog) -> list[str]:
    """One paragraph on the job as a whole, or none."""
    dead = deaths.dead_workers(catalog)
    lines = [f"DIED: {name_of(process)} {cause}" for process, cause in dead[:MOST_DEATHS]]
    if len(dead) > MOST_DEATHS:
        lines.append(f"… and {len(dead) - MOST_DEATHS:,} more workers.")
    if found := hung_threads(catalog):
        process, stall = found[0]
        who = name_of(process, None if stall.is_main else stall.thread or str(stall.tid))
        doing = stuck_threads.doing(process, stall, catalog)
        retry = f", in a retry loop that swallows {stall.retry.error}" if stall.retry else ""
        alone = f"{who}: {doing}{retry}{stuck_threads.at_line(stall)}."
        first, *rest = hung_ranks.explain(catalog) or [alone]
        lines += [f"HUNG: {first}", *rest]
    return ["\n".join(map(printable, lines))] if lines else []


def hung_threads(catalog: Catalog) -> list[tuple[Process, Stall]]:
    """Workers may take long over a batch. That is a hang only if it holds up a loop."""
    found = [(p, stall) for p, stall in stuck_threads.all_in(catalog) if matters(p, stall, catalog)]
    loops = [(p, stall) for p, stall in found if _is_unusual_in_a_loop(p, stall)]
    left_stuck = any(not stall.was_cut_short for _, stall in found if stall.in_a_stage)
    if any(_is_a_hang(process, stall, left_stuck) for process, stall in loops):
        return found
    return found if loops and hung_ranks.explain(catalog) else []


def matters(process: Process, stall: Stall, catalog: Catalog) -> bool:
    """Launchers, servers and helper threads spend their lives outside any stage."""
    if stall.in_a_stage or stall.sites or hung_ranks.collective_of(stall, catalog):
        return True
    has_a_part = process.rank is not None or process.worker is not None or process.sites
    return stall.is_main and bool(has_a_part or not catalog.sites)


def name_of(process: Process, thread: str | None = None) -> str:
    parts = ("rank", process.rank), ("worker", process.worker), ("pid", process.pid)
    return ", ".join(f"{name} {n}" for name, n in (*parts, ("thread", thread)) if n is not None)


def _is_unusual_in_a_loop(process: Process, stall: Stall) -> bool:
    sums = [site.totals.sums for site in process.sites]
    step_ns = max(((e.wait_ns + e.loop_ns) / e.steps for e in sums if e.steps), default=0)
    is_unusual = stall.ns >= thresholds.UNUSUAL_STALL * step_ns
    return process.worker is None and not stall.is_background and is_unusual


def _is_a_hang(process: Process, stall: Stall, left_stuck: bool) -> bool:
    if not stall.in_a_stage:
        # There a program may do anything for long. It hangs if someone had to end it.
        was_killed = process.standing is not None and process.standing.state == stalls.KILLED
        was_ended = stall.is_main and (was_killed or stall.was_interrupted)
        return was_ended and (stall.is_still or stall.ns >= thresholds.LONG_STALL_NS)
    # A slow call that then fails is no hang, unless the error is a timeout's.
    has_failed = stall.was_cut_short and not stall.was_interrupted
    return (
        not has_failed
        or left_stuck
        or stall.retry is not None
        or stall.ns >= thresholds.LONG_STALL_NS
    )
