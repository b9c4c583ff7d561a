"""The stages in the order in which data passes them, where a profile has them as they are called.

A loader calls its dataset and then its collate function, and a dataset calls its transforms.
"""

from __future__ import annotations

from itertools import pairwise

from instrument.diagnosis import lanes
from instrument.reading.catalog import Catalog, SiteSummary


def inputs_by_flow(catalog: Catalog) -> dict[str, list[str]]:
    """For each stage, those whose items it gets."""
    after: dict[SiteSummary, list[SiteSummary]] = {}  # what it has its own items go through
    inputs: dict[SiteSummary, list[SiteSummary]] = {}
    for site in catalog.stages:
        sources = [each for each in lanes.sources(site) if each.is_stage]
        after[site] = sorted((each for each in sources if _is_a_step(each, site)), key=_turn)
        inputs[site] = [each for each in sources if each not in after[site]]

    def chain(site: SiteSummary, seen: frozenset[SiteSummary] = frozenset()) -> list[SiteSummary]:
        steps = [] if site in seen else after[site]
        rest = [each for step in steps for each in chain(step, seen | {site})]
        return [*rest, site] if site.definition.queue == "loader" else [site, *rest]

    found: dict[str, list[str]] = {site.name: [] for site in catalog.stages}
    steps = {each for some in after.values() for each in some}
    for site in catalog.stages:
        whole = chain(site)
        found[whole[0].name] += [chain(each)[-1].name for each in inputs[site]]
        if site not in steps:
            for earlier, later in pairwise(whole):
                found[later.name].insert(0, earlier.name)
    return found


def _is_a_step(site: SiteSummary, caller: SiteSummary) -> bool:
    if caller.definition.queue == "loader":
        return site.definition.pins or site.definition.label.startswith("Collate(")
    return site.definition.role == "transform"


def _turn(site: SiteSummary) -> tuple[bool, int]:
    return site.definition.pins, site.index
