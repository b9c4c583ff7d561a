"""What each loop is for, as far as its steps were seen to run a model."""

from __future__ import annotations

from instrument.reading.catalog import Catalog, SiteSummary
from instrument.reading.tallies import TRAINS


def purpose_of(root: SiteSummary, catalog: Catalog) -> str | None:
    """One of "training", "validation", "inference" where no loop trains, and None."""
    trained, only_ran = _steps_seen(root)
    if trained:
        return "training"
    if not only_ran:
        return None
    return "validation" if any(_steps_seen(each)[0] for each in catalog.stages) else "inference"


def may_train(root: SiteSummary, catalog: Catalog) -> bool:
    """Where no loop was seen to train, the one with the most steps is taken to."""
    if (purpose := purpose_of(root, catalog)) is not None:
        return purpose == "training"
    if any(_steps_seen(each)[0] for each in catalog.stages):
        return False
    steps = {each.key: each.totals.sums.steps for each in catalog.stages}
    return steps.get(root.key, 0) == max(steps.values(), default=0)


def _steps_seen(root: SiteSummary) -> tuple[int, int]:
    rows = [[*process.tallies.numbers(root.key, TRAINS), 0, 0] for process, _ in root.by_process]
    return sum(row[0] for row in rows), sum(row[1] for row in rows)
