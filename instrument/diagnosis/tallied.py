"""The tallies of a loop's stages, in each process that has them."""

from __future__ import annotations

from collections.abc import Iterator

from instrument.diagnosis import lanes
from instrument.reading.catalog import SiteSummary
from instrument.reading.totals import Process


def sites_of(root: SiteSummary) -> list[SiteSummary]:
    stages = sorted(lanes.upstream(root) | {root}, key=lambda site: site.index)
    return stages + [stage.work for stage in stages if stage.work]


def loaders_of(root: SiteSummary) -> list[SiteSummary]:
    return [site for site in sites_of(root) if site.definition.queue == "loader"]


def kept(sites: list[SiteSummary], name: str) -> Iterator[tuple[Process, list[int]]]:
    for site in sites:
        for process, _ in site.by_process:
            if numbers := process.tallies.numbers(site.key, name):
                yield process, numbers


def named(sites: list[SiteSummary], prefix: str) -> Iterator[tuple[Process, str, list[int]]]:
    """With the rest of each name."""
    for site in sites:
        for process, _ in site.by_process:
            for name, tally in process.tallies.beginning(site.key, prefix):
                if tally.numbers:
                    yield process, name, tally.numbers
