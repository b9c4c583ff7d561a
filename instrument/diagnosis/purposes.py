"""What each loop is for, as far as its steps were seen to run a model."""

from __future__ import annotations

from weakref import WeakKeyDictionary

from instrument.reading.catalog import Catalog, SiteSummary
from instrument.reading.tallies import TRAINS

_of_all: WeakKeyDictionary[Catalog, tuple[bool, int]] = WeakKeyDictionary()


def purpose_of(root: SiteSummary, catalog: Catalog) -> str | None:
    """One of "training", "validation", "inference" where no loop trains, and None."""
    trained, only_ran = _steps_seen(root)
    if trained:
        return "training"
    if not only_ran:
        return None
    return "validation" if _of_all_loops(catalog.whole)[0] else "inference"


def _of_all_loops(catalog: Catalog) -> tuple[bool, int]:
    """Whether any trains, and the most steps of any. It is kept, as every loop asks."""
    if catalog not in _of_all:
        most = max((each.totals.sums.steps for each in catalog.stages), default=0)
        _of_all[catalog] = any(_steps_seen(each)[0] for each in catalog.stages), most
    return _of_all[catalog]


def may_train(root: SiteSummary, catalog: Catalog) -> bool:
    """Where no loop was seen to train, the one with the most steps is taken to."""
    if (purpose := purpose_of(root, catalog)) is not None:
        return purpose == "training"
    any_trains, most_steps = _of_all_loops(catalog)
    return not any_trains and catalog.sites[root.key].totals.sums.steps == most_steps


def _steps_seen(root: SiteSummary) -> tuple[int, int]:
    rows = [[*process.tallies.numbers(root.key, TRAINS), 0, 0] for process, _ in root.by_process]
    return sum(row[0] for row in rows), sum(row[1] for row in rows)
