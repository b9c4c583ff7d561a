"""What each loop is for, as far as its steps were seen to run a model."""

from __future__ import annotations

from weakref import WeakKeyDictionary

from instrument.reading.catalog import Catalog, SiteSummary
from instrument.reading.tallies import TRAINS

_trains: WeakKeyDictionary[Catalog, bool] = WeakKeyDictionary()


def purpose_of(root: SiteSummary, catalog: Catalog) -> str | None:
    """One of "training", "validation", "inference" where no loop trains, and None."""
    trained, only_ran = _steps_seen(root)
    if trained:
        return "training"
    if not only_ran:
        return None
    return "validation" if _any_trains(catalog.whole) else "inference"


def _any_trains(catalog: Catalog) -> bool:
    if catalog not in _trains:  # every loop asks
        _trains[catalog] = any(_steps_seen(each)[0] for each in catalog.stages)
    return _trains[catalog]


def _steps_seen(root: SiteSummary) -> tuple[int, int]:
    rows = [[*process.tallies.numbers(root.key, TRAINS), 0, 0] for process, _ in root.by_process]
    return sum(row[0] for row in rows), sum(row[1] for row in rows)
