"""A run's totals and open spans, in a time that does not grow with its finished spans."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from export.cli.sources import journals_in, open_profile
from instrument.base.warning import warn
from instrument.reading import runs
from instrument.reading.capture import Capture
from instrument.reading.journal import JournalFile


class Snapshot(NamedTuple):
    capture: Capture
    alive: set[tuple[str, int]]  # host and pid of the processes that are still recording


def take_snapshot(paths: Sequence[str]) -> Snapshot:
    """Parquet files, which have no such short cut, are read as usual."""
    files = [file for path in paths for file in journals_in(path)]
    journals, failures = [], []
    for file in files:
        try:
            journals.append(JournalFile.from_path(file, with_spans=False))
        except (OSError, ValueError) as error:
            failures.append(f"{file} cannot be read: {error}")
    alive = {
        (str(journal.info.get("host")), journal.raw["pid"]) for journal in journals if journal.alive
    }
    if not journals or not all(map(journals_in, paths)):
        return Snapshot(open_profile(paths).capture(), alive)
    for failure in failures:
        warn(failure)
    return Snapshot(runs.capture_journals(journals), alive)
