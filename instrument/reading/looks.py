"""Reads the watchdog's looks at threads, and keeps the stalls that did not end well."""

from __future__ import annotations

import contextlib
import functools
import json
import os
import re
import sys
import threading
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from instrument.base import locations
from instrument.reading import stalls
from instrument.reading.journal import JournalFile
from instrument.reading.stalls import Place, Retry, Stall, Standing
from instrument.reading.stored_json import expect, typed
from instrument.reading.tallies import STOPPED, WHOLE_PROCESS
from instrument.reading.totals import Process
from instrument.writing import files, watching

SHORTEST_NS = 900_000_000  # a younger span merely happened to be open
RECENT_LOOKS = 8
BUSY_SHARE = 0.2  # of the time on a core or ready for one; threads may share the GIL
INNERMOST_FRAMES, MOST_FRAMES = 8, 24
CLEAN_UP_SPANS = 4  # that a program may begin between an exception and its end
MOST_BYTES = 1 << 20
_STATES = {watching.BY_AN_ERROR: stalls.FAILED, watching.BY_AN_INTERRUPT: stalls.INTERRUPTED}
_INSTALLED = re.compile(r"/(site|dist)-packages/|/lib/python3\.\d+/")  # in any environment


class _Key(NamedTuple):
    text: str
    number: int
    item: int
    counts: int


class _Span(NamedTuple):
    id: int
    site: str
    start: int
    item: int
    returned: int  # the site's calls so far that raised nothing
    cancelled: int
    stage: int
    key: _Key | None


class _Swallowed(NamedTuple):
    place: Place
    error: str
    message: str
    at: int


class _Look(NamedTuple):
    since: int
    at: int
    main: int
    background: int
    window: int
    busy: int
    gil: int
    still_since: int
    last_id: int
    stack: Any  # checked only where it is used, as most looks are not
    spans: list[_Span]
    swallowed: list[_Swallowed]

    @property
    def root(self) -> _Span | None:
        return next((span for span in self.spans if span.stage), None)


class _Stretch:
    """The looks at one thread during one call, or during one gap between calls."""

    def __init__(self, first: _Look) -> None:
        self.looks, self.is_over = [first], False

    def goes_on_in(self, look: _Look) -> bool:
        ours, theirs = self.looks[-1].root, look.root
        if ours is None or theirs is None:
            return ours is theirs and look.since == self.looks[-1].since
        return ours.id == theirs.id


def find_standings(read: Sequence[tuple[JournalFile, Process]]) -> None:
    """A process has a journal for each set of profiles that were open together."""
    by_pid = defaultdict(list)
    for journal, process in read:
        by_pid[process.host, process.pid].append((journal, process))
    for group in by_pid.values():
        journals = [journal for journal, _ in group]
        last = max(map(_last_call, journals))
        state = _state(group, last)
        for journal, process in group:
            reader, found = _Reader(journal, process, journals, state), []
            for tid, stretches in _stretches(journal).items():
                with contextlib.suppress(ValueError):  # a damaged stack
                    found.append(reader.stall(tid, stretches))
            process.standing = Standing(state, last, [stall for stall in found if stall])


def _last_call(journal: JournalFile) -> int:
    ends = [site["ended"] for site in journal.raw["sites"]]
    return int(max([0, *ends, *(slot["start"] for slot in journal.raw["open"])]))


def _state(group: Sequence[tuple[JournalFile, Process]], last: int) -> str:
    stops = []
    for journal, process in group:
        at, pid, manner, *_ = [*process.tallies.numbers(WHOLE_PROCESS, STOPPED), 0, 0, 0]
        if pid == process.pid and at:
            stops.append((at, manner))
        elif journal.alive:
            return stalls.RUNNING
    at, manner = max(stops, default=(0, 0))
    # After a stop, other threads may still end their calls, and a journal stays locked for them.
    is_outlived = len(stops) < len(group) and last > at
    return stalls.KILLED if not stops or is_outlived else _STATES.get(manner, stalls.FINISHED)


def _lines(journal: JournalFile) -> Iterator[bytes]:
    for suffix in files.LOOKS:
        path = journal.path.removesuffix(files.TOTALS) + suffix
        if os.path.isfile(path):
            with contextlib.suppress(OSError), open(path, "rb") as file:
                yield from filter(None, file.read(MOST_BYTES).split(b"\n"))


def _stretches(journal: JournalFile) -> dict[int, list[_Stretch]]:
    threads: dict[int, list[_Stretch]] = defaultdict(list)
    for line in _lines(journal):
        # A line may be torn by a kill or a full disk.
        with contextlib.suppress(ValueError, RecursionError):
            found = expect(json.loads(line.decode("utf-8", "replace")), dict, "a look")
            if found.get("pid") != journal.raw["pid"]:  # an earlier worker in this place
                continue
            stretches = threads[expect(found.get("tid"), int, "tid")]
            if found.get("over"):
                for stretch in stretches[-1:]:
                    stretch.is_over = True
            elif (look := _look(found)).root and look.at - look.root.start < SHORTEST_NS:
                continue
            elif stretches and stretches[-1].goes_on_in(look):
                stretches[-1].looks = [*stretches[-1].looks[1 - RECENT_LOOKS :], look]
            else:
                stretches.append(_Stretch(look))
    return threads


def _look(found: dict[str, Any]) -> _Look:
    def row(value: Any, kind: Any) -> list[Any]:
        named = {"stage": 0} | expect(value, dict, "a look")
        return [named.get(name) for name in kind._fields]

    for name, kind in (("spans", _Span), ("swallowed", _Swallowed)):
        found[name] = [row(each, kind) for each in expect(found.get(name), list, name)]
    look: _Look = typed(row(found, _Look), _Look)
    return look


class _Reader:
    def __init__(
        self, journal: JournalFile, process: Process, all_its: list[JournalFile], state: str
    ) -> None:
        self._journal, self._process, self._state = journal, process, state
        sites = journal.raw["sites"]
        self._public = {
            raw["key"]: site.key for raw, site in zip(sites, process.sites, strict=True)
        }
        self._sums = {site["key"]: site["sums"] for site in sites}
        self._open = {slot["id"] for slot in journal.raw["open"]}
        self._steps = [
            (site["key"], site["ended"])
            for each in all_its
            for site, definition in zip(each.raw["sites"], each.definitions, strict=True)
            if site["sums"]["first_steps"] + site["sums"]["steps"] and not definition.get("part")
        ]

    def stall(self, tid: int, stretches: list[_Stretch]) -> Stall | None:
        """Where the thread is now, or else where it was when the program began to end."""
        is_here = (self._process.pid, tid) == (os.getpid(), threading.get_native_id())
        may_be_stuck = self._state != stalls.FINISHED and not is_here
        gap = next((each for each in reversed(stretches) if each.looks[-1].root is None), None)
        in_gap = may_be_stuck and gap is not None and gap is stretches[-1] and not gap.is_over
        if gap is not None and in_gap and self._state == stalls.RUNNING:
            return self._describe(tid, gap)
        for stretch in reversed(stretches):
            look = stretch.looks[-1]
            if (root := look.root) is None or (sums := self._sums.get(root.site)) is None:
                continue
            if root.id in self._open:
                return self._describe(tid, stretch) if may_be_stuck else None
            has_raised = sums["items"] + sums["exhausted"] == root.returned
            if has_raised and not self._has_stepped_since(look):
                return self._describe(tid, stretch, True, sums["cancelled"] > root.cancelled)
        if gap is None or self._has_stepped_since(look := gap.looks[-1]):
            return None
        later = self._journal.raw["last_id"] - (look.last_id or self._journal.raw["first_id"])
        is_handling = is_here and self._state == stalls.RUNNING and sys.exc_info()[1] is not None
        has_raised = is_handling or self._state in (stalls.FAILED, stalls.INTERRUPTED)
        if has_raised and look.main and (later <= CLEAN_UP_SPANS or not gap.is_over):
            return self._describe(tid, gap, True, self._state == stalls.INTERRUPTED)
        return self._describe(tid, gap) if in_gap else None

    def _has_stepped_since(self, look: _Look) -> bool:
        its = look.root and look.root.site
        return any(ended > look.at and site != its for site, ended in self._steps)

    def _describe(
        self,
        tid: int,
        stretch: _Stretch,
        was_cut_short: bool = False,
        was_interrupted: bool = False,
    ) -> Stall:
        looks = [each._replace(stack=typed(each.stack, list[Place])) for each in stretch.looks]
        # The last looks may have found the interpreter on its way out.
        looks = [e for e in looks if any(_is_the_programs(f.file) for f in e.stack)] or looks
        look, goes_on = looks[-1], self._state == stalls.RUNNING and not was_cut_short
        known = [span for span in look.spans if span.site in self._public]
        stuck = [span for span in known if look.at - span.start >= SHORTEST_NS]
        young = [s for e in looks for s in e.spans if e.at - s.start < SHORTEST_NS]
        young = [s for s in young if s.site in self._public and s.id not in {e.id for e in stuck}]
        alike = [each for each in looks if each.still_since == look.still_since]
        is_still = len(alike) > 1 or len(looks) == 1
        since = look.still_since if is_still else look.since
        since = stuck[-1].start if stuck and look.root else since
        measured = [each for each in (alike if is_still else looks) if each.busy >= 0]
        busy, window = sum(e.busy for e in measured), sum(e.window for e in measured)
        stages = [span for span in stuck if span.stage]
        sample, is_earlier = next(filter(None, map(_sample, reversed(stages))), (None, False))
        return Stall(
            tid=tid,
            thread=self._journal.raw["thread_names"].get(tid, b"").decode("utf-8", "replace")
            or ("MainThread" if look.main else ""),
            is_main=bool(look.main),
            is_background=bool(look.background),
            since_ns=since,
            ns=max(0, (max(look.at, self._journal.read_at) if goes_on else look.at) - since),
            was_cut_short=was_cut_short,
            was_interrupted=was_interrupted,
            stack=_shown(look.stack, since),
            sites=[self._public[span.site] for span in stuck],
            in_a_stage=look.root is not None,
            inner_site=self._public[young[0].site] if young else None,
            item=stages[-1].item if stages and stages[-1].item >= 0 else None,
            sample=sample,
            sample_is_earlier=is_earlier,
            is_busy=busy > BUSY_SHARE * window if window > 0 else None,
            is_still=is_still,
            holds_gil=len(alike) > 1 and all(each.gil for each in alike),
            retry=_retry(looks, since),
        )


def _sample(span: _Span) -> tuple[str, bool] | None:
    """Its key, and whether that is of an earlier item."""
    if span.key is None:
        return None
    text, number, item, counts = span.key
    if counts:
        number, item = number + span.item - item, span.item
    return text + ("" if number < 0 else str(number)), item != span.item


def _retry(looks: list[_Look], since: int) -> Retry | None:
    """The outermost function that has lately swallowed errors, and that never returns."""
    look, seen = looks[-1], [each.stack for each in looks if each.stack]
    for place, error, message, at in look.swallowed:
        found = sum(place[:2] in [frame[:2] for frame in stack] for stack in seen)
        # A look at a running thread may miss part of its stack.
        if 3 * found >= 2 * len(seen) and at - since >= (look.at - since) / 4:
            return Retry(_with_text(place, since), error, message)
    return None


@functools.lru_cache(maxsize=1024)
def _is_the_programs(file: str) -> bool:
    return locations.is_the_programs(file) and not _INSTALLED.search(file)


def _shown(stack: list[Place], since: int) -> list[Place]:
    """The innermost frames, the program's own, and what each of those has called."""
    stack = [frame for frame in stack if not locations.is_ours(frame.file)]
    own = [*(_is_the_programs(frame.file) for frame in stack), False]
    kept = [f for i, f in enumerate(stack) if i < INNERMOST_FRAMES or own[i] or own[i + 1]]
    return [_with_text(frame, since) for frame in list(dict.fromkeys(kept))[:MOST_FRAMES]]


def _with_text(place: Place, since: int) -> Place:
    """A file that has been edited meanwhile would give some other line."""
    is_own, text = _is_the_programs(place.file), ""
    with contextlib.suppress(OSError, ValueError):
        if is_own and os.path.isfile(place.file) and os.stat(place.file).st_mtime_ns <= since:
            text = locations.source_line(place.file, place.line)
    return place._replace(is_the_programs=is_own, text=text)
