"""A running profile's counters and nothing else, read in a time that suits every logging step."""

from __future__ import annotations

import json
import os
from array import array
from collections.abc import Iterator
from typing import Any

from _native.journal import totals
from _native.system.errors import pass_on_interrupt
from instrument.base import machine
from instrument.reading.counters import Counters
from instrument.reading.totals import Definition, Process, SiteTotals, Totals
from instrument.writing import files
from instrument.writing.session import Session

Sums = dict[bytes, "array[int]"]


class RunningSums:
    """Each `gains()` is what has been counted since the last, with all workers as one process."""

    def __init__(self) -> None:
        self._session: str | None = None
        self._before: Sums = {}
        self._definitions: dict[bytes, Definition | None] = {}
        self._described: dict[bytes, tuple[bytes, bytes | None]] = {}
        self.workers_memory = 0

    def gains(self, session: Session) -> Process:
        if session.id != self._session:  # a schedule's next window
            self._session, self._before = session.id, {}
        now: Sums = {}
        pids = {totals.add_sums(data, now, self._described) for data in _journals(session)}
        self.workers_memory = sum(map(machine.anonymous_bytes, pids - {os.getpid(), 0}))
        sites = []
        for key, sums in now.items():
            if (definition := self._definition(key)) is not None:
                gained = Counters._make(totals.gained(sums, self._before.get(key)))
                caller = self._described[key][1]
                called_by = _text(caller) if caller else None
                sites.append(SiteTotals(_text(key), definition, called_by, Totals(gained)))
        self._before |= now
        return Process(0, "", None, None, 0, _cores(), "summary", 0, 0, 0, sites)

    def _definition(self, key: bytes) -> Definition | None:
        """None for a user's span, which is no part of the wait."""
        if key not in self._definitions:
            text = self._described[key][0]
            found: dict[str, Any] = json.loads(text) if text else {}
            if found.get("scope") == "datapipe":
                found["stage_id"] = len(self._definitions)
            self._definitions[key] = Definition.from_json(found) if found else None
        return self._definitions[key]


def _text(key: bytes) -> str:
    return key.decode("utf-8", "backslashreplace")


def _cores() -> float:
    return float(len(machine.allowed_cores()))


def _journals(session: Session) -> Iterator[bytes]:
    own = set()
    for name, writer in list(session.journals.items()):
        own.add(os.path.basename(files.path_in(session, name, files.TOTALS)))
        yield writer.snapshot()
    try:
        names = os.listdir(session.directory) if session.directory else []
    except OSError as error:
        pass_on_interrupt(error)
        return
    for name in names:
        if name.endswith(files.TOTALS) and name.startswith(session.id) and name not in own:
            try:
                with open(f"{session.directory}/{name}", "rb", buffering=0) as file:
                    data = file.read()
            except OSError as error:  # it has just been merged into another
                pass_on_interrupt(error)
                continue
            yield data
