"""A row per stage, from the exact totals."""

from __future__ import annotations

from dataclasses import dataclass, field

from instrument.analysis.lines import Line, lines_of
from instrument.reading.catalog import SiteSummary
from instrument.reading.totals import Totals


def calls_of(site: SiteSummary) -> Totals:
    """A pool's own spans only wait, so it is described by its workers' calls."""
    return (site.work if site.work and site.definition.queue == "pool" else site).totals


def work_of(site: SiteSummary) -> tuple[int, int]:
    """Its own time and its workers', and the items for that, without first batches and queues."""
    parts = [each.totals for each in (site, site.work) if each is not None]
    if items := site.totals.steady_items:
        return sum(part.steady_ns for part in parts), items
    # All its work went into the first batch.
    return sum(part.sums.self_ns for part in parts), site.totals.sums.items


@dataclass(frozen=True)
class StageRow:
    """Times are summed over threads and processes. The quantiles are of one call's self time."""

    name: str
    stage_id: int
    items: int
    errors: int
    exhausted: int
    total_ns: int
    self_ns: int
    cpu_ns: int
    cpu_coverage: float  # the share of self time measured; the rest is taken for computing
    p50_ns: int
    p99_ns: int
    max_ns: int
    inputs: list[str]
    source: str | None
    memory_bytes: int
    self_memory_bytes: int
    # Behind a queue:
    work_ns: int  # in the workers' calls
    queue_wait_ns: int  # the consumer, on an empty queue, after the first batch
    queue_full_ns: int  # the producer, on a full one
    mean_occupancy: float | None
    lines: list[Line] = field(default_factory=list)  # the costliest, largest first

    @classmethod
    def of(cls, site: SiteSummary) -> StageRow:
        totals, sums = site.totals, site.totals.sums
        inputs = dict.fromkeys(site.inputs + (site.work.inputs if site.work else []))
        return cls(
            name=site.name,
            stage_id=site.definition.stage_id or 0,
            items=sums.items,
            errors=sums.errors,
            exhausted=sums.exhausted,
            total_ns=sums.total_ns,
            self_ns=sums.self_ns,
            cpu_ns=max(0, sums.self_ns - sums.off_cpu_ns),
            cpu_coverage=min(1.0, sums.measured_ns / max(1, sums.self_ns)),
            p50_ns=totals.quantile(0.5),
            p99_ns=totals.quantile(0.99),
            max_ns=totals.max_ns,
            inputs=[each.name for each in inputs],
            source=site.definition.source,
            memory_bytes=sums.memory_bytes,
            self_memory_bytes=sums.self_memory_bytes,
            work_ns=site.work.totals.sums.total_ns if site.work else 0,
            queue_wait_ns=sums.queue_wait_ns,
            queue_full_ns=sums.queue_full_ns,
            mean_occupancy=sums.occupancy / sums.deliveries if sums.deliveries else None,
            lines=lines_of(site),
        )
