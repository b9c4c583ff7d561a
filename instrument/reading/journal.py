"""Reads one journal, which its writer may be adding to or may have died over."""

from __future__ import annotations

import fcntl
import json
import os
from collections.abc import Iterator
from typing import Any

from _native.journal import blocks, totals
from _native.journal.writer import Journal
from _native.recording.merging import LOST_SPANS
from _native.system.clock import now_ns
from instrument.base import owners
from instrument.base.warning import warn
from instrument.reading.history import History
from instrument.reading.stored_json import expect
from instrument.reading.tallies import Tallies
from instrument.reading.totals import Process
from instrument.writing.files import OWNER, SPANS, TOTALS


class JournalFile:
    """A journal as it stood when this was made. Its finished spans stay on disk until asked for."""

    def __init__(
        self,
        data: bytes,
        path: str,
        profile: str,
        alive: bool,
        writer: Journal | None = None,
        with_spans: bool = True,
    ) -> None:
        self.path, self.profile, self.alive, self._writer = path, profile, alive, writer
        self.read_at = now_ns()
        self.raw = raw = totals.parse(data)
        self.info: dict[str, Any] = {}
        for text in raw["infos"]:
            self.info.update(expect(json.loads(text), dict, "the journal's description"))
        profiles = expect(self.info.get("profiles"), dict, "profiles")
        # A renamed file no longer says which of its profiles it is in.
        self.options = expect(
            profiles.get(profile, next(iter(profiles.values()), None)), dict, "options"
        )
        self.tracing = with_spans and self.options.get("mode") == "trace"
        self.definitions = [_definition(site) for site in raw["sites"]]
        self._tail: bytes = raw["tail"]
        self._ring: list[tuple[int, int, int]] = []  # serial, offset, spans
        self.lost = 0
        blocks.last_time(self._tail)  # raises if the tail is damaged
        self._open = self._open_blocks(alive)
        self.dropped = self._index() if self.tracing else 0

    @classmethod
    def from_path(cls, path: str, with_spans: bool = True) -> JournalFile:
        """Without spans it is read as a summary, in a time that does not grow with them."""
        with open(path, "rb") as file:
            alive = is_locked(file.fileno(), path)
            data = file.read()
            for _ in range(20 if alive else 0):  # until no flush has come in between
                file.seek(0)
                data, earlier = file.read(), data
                if _tail_serial(data) == _tail_serial(earlier):
                    data = earlier
                    break
        return cls(data, path, os.path.basename(path).partition("-")[0], alive, None, with_spans)

    @classmethod
    def from_writer(cls, writer: Journal, path: str, profile: str) -> JournalFile:
        return cls(writer.snapshot(), path, profile, True, writer)

    def process(self, sites: list[dict[str, Any]]) -> Process:
        process = Process.from_json(
            {
                **self.info,
                **{name: self.raw[name] for name in ("pid", "rank")},
                "id": self.raw["first_id"],
                "mode": "trace" if self.tracing else "summary",
                "dropped": self.dropped,
                "sites": sites,
            }
        )
        keys = [site["key"] for site in sites]
        process.history = History.from_journal(self.raw, keys)
        process.tallies = Tallies.from_journal(self.raw, keys, self.profile)
        return process

    def blocks(self) -> Iterator[tuple[bytes, int]]:
        """Each block with its number of spans, oldest first. `lost` counts those gone meanwhile."""
        self.lost = 0
        if self.tracing:
            size, fd = self.raw["block_size"], self._open_ring() if self._ring else None
            try:
                for serial, offset, count in self._ring:
                    data = b"" if fd is None else os.pread(fd, size, offset)
                    # The writer overwrites the header first, so an unchanged one vouches for all.
                    if fd is not None and _describe(fd, offset) == (serial, count):
                        yield data, count
                    else:
                        self.lost += count
            finally:
                if fd is not None:
                    os.close(fd)
            yield self._tail, self._tail_state[1]
        for data in self._open:
            yield data, 1

    @property
    def stored_spans(self) -> int:
        finished = self._tail_state[1] + sum(count for _, _, count in self._ring)
        return len(self._open) + (finished if self.tracing else 0)

    @property
    def _tail_state(self) -> tuple[int, int]:
        return blocks.describe(self._tail) or (0, 0)

    def _open_ring(self) -> int | None:
        try:
            if self._writer is not None and self._writer.spans is not None:
                return os.dup(self._writer.spans.fileno())
            return os.open(self.path.removesuffix(TOTALS) + SPANS, os.O_RDONLY | os.O_NONBLOCK)
        except OSError:
            return None

    def _index(self) -> int:
        """Find the ring's blocks, and return how many spans are missing."""
        flushed, present = self._tail_state
        size, fd = self.raw["block_size"], self._open_ring() if flushed else None
        found: dict[int, tuple[int, int, int]] = {}
        if fd is not None:
            wrapped = self.raw["wrapped"]
            try:
                end, damaged = os.fstat(fd).st_size, False
                for offset in range(0, end - size + 1, size):
                    state = _describe(fd, offset)
                    damaged |= state is None
                    if state is not None and state[0] < flushed:
                        found[state[0]] = (state[0], offset, state[1])
                    elif state is not None and offset < flushed * size:
                        wrapped = True  # since the totals were read
            finally:
                os.close(fd)
            cut = len(found) < flushed and self._writer is None and not wrapped
            if damaged or cut:
                self.warn_of_damage("part of it is cut off or overwritten")
        self._ring = sorted(found.values())
        if len(found) == flushed:
            return sum(sum(each[3]) for each in self.raw["tallies"] if each[1] == LOST_SPANS)
        outcomes = ("items", "exhausted", "errors", "cancelled")
        written: int = sum(site["sums"][name] for site in self.raw["sites"] for name in outcomes)
        return max(0, written - present - sum(count for _, _, count in self._ring))

    def warn_of_damage(self, reason: object) -> None:
        spans = self.path.removesuffix(TOTALS) + SPANS
        warn(f"some spans in {spans} cannot be read: {reason}")

    def _open_blocks(self, alive: bool) -> list[bytes]:
        """A dead process's open spans last until the last thing that it is known to have done."""
        stored = blocks.span_ids(self._tail) if self.raw["open"] else set()
        slots = [slot for slot in self.raw["open"] if slot["id"] not in stored]
        slots.sort(key=lambda slot: slot["id"])
        until = max([blocks.last_time(self._tail), *(slot["start"] for slot in slots)])
        until = max(until, self.read_at) if alive else until
        names = self.raw["thread_names"]
        return [
            totals.open_block(
                slot,
                self.raw["pid"],
                names.get(slot["tid"], b""),
                min(until - slot["start"], 1 << 62),
            )
            for slot in slots
            if 0 <= slot["site"] < len(self.definitions)
        ]


def _definition(site: dict[str, Any]) -> dict[str, Any]:
    if site["definition"]:
        return expect(json.loads(site["definition"]), dict, "a stage's definition")
    scope, _, label = site["key"].partition(":")
    return {"scope": scope, "label": label}


def _describe(fd: int, offset: int) -> tuple[int, int] | None:
    return blocks.describe(os.pread(fd, blocks.HEADER_SIZE, offset))


def _tail_serial(data: bytes) -> int | None:
    try:
        state = blocks.describe(totals.parse(data)["tail"])
    except ValueError:  # caught while it grew
        return None
    return state[0] if state else None


def is_locked(fd: int, path: str) -> bool:
    try:
        fcntl.flock(fd, fcntl.LOCK_SH | fcntl.LOCK_NB)
        fcntl.flock(fd, fcntl.LOCK_UN)
    except OSError as error:
        return isinstance(error, BlockingIOError) or owners.is_held(path + OWNER)
    return False
