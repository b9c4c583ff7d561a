"""Workers that died: of what, and in which sample."""

from __future__ import annotations

import signal
from array import array

from instrument.base.text import size
from instrument.reading.catalog import Catalog
from instrument.reading.tallies import DIED, LATEST_LOOKUP, MEMORY, WHOLE_PROCESS, WorkerMemory
from instrument.reading.totals import Process

_USUAL_REASONS = {
    "SIGKILL": "which the kernel sends when memory runs out",
    "SIGBUS": "as when shared memory is full or a mapped file has shrunk",
    "SIGSEGV": "a crash in native code",
    "SIGABRT": "with which native code gives up",
}


def dead_workers(catalog: Catalog) -> list[tuple[Process, str]]:
    """Each with the rest of a sentence about it."""
    notes, found = _notes(catalog), {}
    for process in catalog.processes:
        if process.worker is not None and (note := notes.get((process.host, process.pid))):
            sample = last_sample(process)
            last = "" if sample is None else f" Its last sample was {sample}."
            if sample is not None or (process.host, process.pid) not in found:
                found[process.host, process.pid] = process, f"{_cause(process, note)}.{last}"
    return list(found.values())


def cause_of(process: Process, catalog: Catalog) -> str | None:
    """None unless its parent saw it die."""
    note = _notes(catalog).get((process.host, process.pid))
    return _cause(process, note) if note else None


def last_sample(process: Process) -> str | None:
    """The key that a worker last asked a map-style dataset for."""
    numbers = process.tallies.numbers(WHOLE_PROCESS, LATEST_LOOKUP)
    if len(numbers) < 3 or numbers[0] != process.pid:  # workers take turns at a journal
        return None
    _, number, length, *words = numbers
    text = array("q", words).tobytes()
    cut = "..." if length > len(text) else ""
    return cut + text[: max(0, length)].decode("utf-8", "ignore") + str(number) * (number >= 0)


def _notes(catalog: Catalog) -> dict[tuple[str, int], list[int]]:
    return {
        (process.host, int(pid)): tally.numbers
        for process in catalog.processes
        for pid, tally in process.tallies.beginning(WHOLE_PROCESS, DIED)
        if pid.isdecimal() and len(pid) < 20 and len(tally.numbers) == 2
    }


def _cause(process: Process, note: list[int]) -> str:
    status, peak = note
    if status > 0:
        return f"exited with status {status}"
    name = next((each.name for each in signal.Signals if each == -status), f"signal {-status}")
    text = f"was killed by {name}" + (f", {_USUAL_REASONS[name]}" if name in _USUAL_REASONS else "")
    if name != "SIGKILL":
        return text
    if peak:
        return f"{text}. Its memory had reached {size(peak)}"
    readings = [WorkerMemory.of(process.tallies.numbers(e.key, MEMORY)) for e in process.sites]
    held = max((point for each in readings for point in each.points), default=0)
    return f"{text}. It had at least {size(held)} of memory" if held else text
