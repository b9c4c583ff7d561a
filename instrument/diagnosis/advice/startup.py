"""What the start of a loop's passes consists of, and what helps with each part."""

from __future__ import annotations

from typing import NamedTuple

from instrument.diagnosis import thresholds
from instrument.diagnosis.measuring import sums_of
from instrument.diagnosis.verdict import Judged

_ONCE = "Do what is the same in each epoch once, in __init__"


class Part(NamedTuple):
    ns: float  # for one pass
    what: str
    advice: str
    ends_with_persistence: bool = True


def parts_of(loop: Judged) -> list[Part]:
    """The notable ones, largest first."""
    whole = sum(ns for reason, ns in loop.accounts.opening.items() if reason.kind == "startup")
    parts, workers = [], 1
    for loader in loop.measured.loaders:
        start, workers = sums_of(loader.part("start")), max(1, loader.definition.workers)
        opening = start.open_ns / workers + start.self_ns * (not loader.definition.workers)
        parts += [
            Part(opening, "the dataset's __iter__", _ONCE, False),
            Part(
                start.init_ns / workers, "worker_init_fn", "Do that work before the workers start"
            ),
        ]
        if loader.definition.workers:
            parts.append(Part(start.self_ns, "starting workers", "Start fewer of them"))
    parts += _in_the_slowest_stage(loop, workers)
    parts.append(_rest(loop, whole - sum(each.ns for each in parts)))
    passes = passes_of(loop)
    notable = (each for each in parts if each.ns > thresholds.NOTABLE * whole > 0)
    return sorted(
        (each._replace(ns=min(whole, each.ns) / passes) for each in notable), reverse=True
    )


def passes_of(loop: Judged) -> int:
    starts = (sums_of(loader.part("start")).items for loader in loop.measured.loaders)
    return max([1, loop.timings.passes, *starts])


def _in_the_slowest_stage(loop: Judged, workers: int) -> list[Part]:
    if (slowest := loop.measured.slowest_to_start) is None:
        return []
    sums, totals, passes = slowest.totals.sums, slowest.totals, max(1, loop.timings.passes)
    root = loop.root.definition
    if not totals.steady_items and root.queue == "loader" and not root.iterable:
        return []  # each worker has made one batch, so there is nothing to compare it with
    at_first, later = sums.first_items * loop.timings.steps, totals.steady_items * passes * workers
    if at_first > thresholds.READ_AHEAD * later:
        what = (
            f"{slowest.name} to make the {sums.first_items // passes:,} items that are read ahead"
        )
        advice = "Use a smaller buffer, or shuffle before the costly work"
        return [Part(sums.first_ns / workers, what, advice, False)]
    usual = sums.first_items * totals.steady_ns / max(1, totals.steady_items)
    what = f"the first call of {slowest.name}"
    advice = "Open or build what that call needs once, before the loop"
    return [Part((sums.first_ns - usual) / workers, what, advice, not root.iterable)]


def _rest(loop: Judged, ns: float) -> Part:
    loaders = [each.definition for each in loop.measured.loaders if each.definition.workers]
    if any(each.start_method not in (None, "fork") for each in loaders):
        return Part(ns, "the new workers' imports", "Import less at the top of the script, or fork")
    if loaders:
        return Part(ns, "the new workers' first batch", "Start fewer of them")
    return Part(ns, "the first batch", "Do that work once, and not in each epoch", False)
