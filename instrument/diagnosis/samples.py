"""How many samples a loop's step has, so that runs with other batch sizes can be compared."""

from __future__ import annotations

from instrument.diagnosis import lanes, thresholds
from instrument.diagnosis.results import Loop
from instrument.reading.catalog import SiteSummary


def samples_a_step(one: Loop, other: Loop) -> tuple[float, float]:
    """Counted at the stage nearest to the loop that makes several items a step, in either run."""
    ones, others = _rates(one), _rates(other)
    for name, rate in ones.items():
        if name in others and max(rate, others[name]) > thresholds.BATCHED_ABOVE:
            return rate, others[name]
    return _first_batched(ones), _first_batched(others)


def items_a_step(loop: Loop) -> dict[str, float]:
    """By a stage's name."""
    found: dict[str, float] = {}
    if loop.judged is not None:
        for cost in (each for each in loop.judged.measured.flow.costs() if each.site):
            name = loop.judged.scope.catalog.sites[cost.site or ""].name
            found[name] = max(cost.items, found.get(name, 0))
    return found


def _rates(loop: Loop) -> dict[str, float]:
    """The stages' items a step, from the loop outwards."""
    items, found = items_a_step(loop), dict[str, float]()
    pending: list[SiteSummary] = [loop.root] if loop.root else []
    for site in pending:
        definition, sources = site.definition, lanes.sources(site)
        if site.name in found or not (rate := items.get(site.name)):
            continue
        # A dataset with `__getitems__` makes a whole batch in one call.
        if definition.batch_size > 1 and all(
            items.get(each.name, 0) < thresholds.BATCHED_ABOVE * rate for each in sources
        ):
            counted = sources or [site]
            return found | {each.name: rate * definition.batch_size for each in counted}
        found[site.name] = rate
        # Before a sharding filter, each worker makes every item.
        if definition.queue == "loader" or not definition.shards:
            pending += sources
    return found


def _first_batched(rates: dict[str, float]) -> float:
    return next((rate for rate in rates.values() if rate > thresholds.BATCHED_ABOVE), 1.0)
