"""A running profile's counters and nothing else, read in a time that suits every logging step."""

from __future__ import annotations

import json
import os
import re
from array import array
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

from _native.journal import totals
from _native.system.clock import now_ns
from _native.system.errors import pass_on_interrupt
from instrument.base import machine
from instrument.reading.catalog import Catalog
from instrument.reading.counters import Counters
from instrument.reading.journal import is_locked
from instrument.reading.open_waits import OpenCalls, OpenSpan, less_counted
from instrument.reading.totals import Definition, OpenWait, Process, SiteTotals, Totals
from instrument.writing import files
from instrument.writing.session import Session

Sums = dict[bytes, "array[int]"]


class _Snapshot(NamedTuple):
    name: str
    data: bytes
    read_at: int
    alive: bool

    def open_spans(self) -> list[OpenSpan]:
        try:
            raw = totals.parse(self.data)
        except ValueError:  # caught while it grew
            return []
        return OpenSpan.all_in(raw, [site["key"] for site in raw["sites"]], self.read_at)

    @property
    def is_a_workers(self) -> bool:
        return re.search(r"-w\d+-", self.name) is not None


class RunningSums:
    """Each `gains()` is what has been counted since the last, with all workers as one process."""

    def __init__(self) -> None:
        self._session: str | None = None
        self._before: Sums = {}
        self._waits: tuple[OpenWait, ...] = ()
        self._owed: dict[str, OpenWait] = {}
        self._definitions: dict[bytes, Definition | None] = {}
        self._described: dict[bytes, tuple[bytes, bytes | None]] = {}
        self.workers_memory = 0

    def gains(self, session: Session) -> Process:
        if session.id != self._session:  # a schedule's next window
            self._session, self._before, self._waits = session.id, {}, ()
        now: Sums = {}
        journals = list(_journals(session))
        pids = {totals.add_sums(each.data, now, self._described) for each in journals}
        self.workers_memory = sum(map(machine.anonymous_bytes, pids - {os.getpid(), 0}))
        earlier, self._waits = self._waits, self._open_waits(journals, now)
        gains = replace(self._process(now, self._before), waits=self._waits)
        self._before |= now
        return less_counted(gains, earlier, self._owed)

    def _open_waits(self, journals: list[_Snapshot], now: Sums) -> tuple[OpenWait, ...]:
        living = [each for each in journals if each.alive]
        spans = [span for each in living if not each.is_a_workers for span in each.open_spans()]
        if not any(self._definitions.get(span.site.encode(), True) for span in spans):
            return ()
        theirs = [span for each in living if each.is_a_workers for span in each.open_spans()]
        return OpenCalls(spans + theirs, Catalog([self._process(now, {})])).waits(spans)

    def _process(self, now: Sums, before: Sums) -> Process:
        sites = []
        for key, sums in now.items():
            if (definition := self._definition(key)) is not None:
                gained = Counters._make(totals.gained(sums, before.get(key)))
                caller = self._described[key][1]
                called_by = _text(caller) if caller else None
                sites.append(SiteTotals(_text(key), definition, called_by, Totals(gained)))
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


def _journals(session: Session) -> Iterator[_Snapshot]:
    own = set()
    for name, writer in list(session.journals.items()):
        own.add(os.path.basename(files.path_in(session, name, files.TOTALS)))
        yield _Snapshot(name, writer.snapshot(), now_ns(), True)
    try:
        names = os.listdir(session.directory) if session.directory else []
    except OSError as error:
        pass_on_interrupt(error)
        return
    for name in names:
        if name.endswith(files.TOTALS) and name.startswith(session.id) and name not in own:
            try:
                with open(path := f"{session.directory}/{name}", "rb", buffering=0) as file:
                    found = _Snapshot(name, file.read(), now_ns(), is_locked(file.fileno(), path))
            except OSError as error:  # it has just been merged into another
                pass_on_interrupt(error)
                continue
            yield found
