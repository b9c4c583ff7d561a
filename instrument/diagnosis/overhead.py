"""What recording cost, from the price of a span as it was measured when recording began."""

from __future__ import annotations

from collections.abc import Iterable

from instrument.reading.totals import Definition, Process, Totals

LONG_STRETCH_NS = 40_000  # as in offcpu.pxd


# What a call costs, in bare spans, as benchmarks/inside.py finds.
OF_A_LOADER, OF_AN_INTERCEPTED_METHOD, OF_ANOTHER_LIBRARY = 400, 5, 2


def overhead_ns(processes: Iterable[Process]) -> int:
    return sum(
        site.totals.spans * _weight(site.definition) * process.span_cost_ns
        + _readings(site.totals) * process.stretch_cost_ns
        + site.totals.sums.overhead_ns
        for process in processes
        for site in process.sites
    )


def _weight(definition: Definition) -> int:
    if definition.queue == "loader":
        return OF_A_LOADER
    if definition.intercepted:
        return OF_AN_INTERCEPTED_METHOD
    return OF_ANOTHER_LIBRARY if definition.stage_id is not None and not definition.is_pipe else 1


def _readings(totals: Totals) -> int:
    """About how often the CPU clock was read: after the long spans that were measured."""
    long = sum(count for low, _, count in totals.buckets() if low >= LONG_STRETCH_NS)
    return round(long * min(1.0, totals.sums.measured_ns / max(1, totals.sums.self_ns)))
