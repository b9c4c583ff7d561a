"""The waits that loops are in now. The totals count a call only once it has ended."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from instrument.reading.catalog import Catalog, SiteSummary
from instrument.reading.counters import Counters
from instrument.reading.totals import OpenWait, Process

STEPS_AHEAD = 10  # a thread that reads for the main thread may have this many items ready


class OpenSpan(NamedTuple):
    id: int
    parent: int
    site: str
    ns: int
    item: int
    on_main_thread: bool

    @classmethod
    def all_in(cls, raw: dict[str, Any], keys: Sequence[str], now: int) -> list[OpenSpan]:
        """`raw` is from `_native.journal.totals.parse`, and `keys` names its sites."""
        return [
            cls(
                *(slot["id"], slot["parent"], keys[slot["site"]], max(0, now - slot["start"])),
                *(slot["item"], slot["tid"] == raw["pid"]),
            )
            for slot in raw["open"]
            if 0 <= slot["site"] < len(keys)
        ]


class OpenCalls:
    """The open calls of stages in one rank and its workers."""

    def __init__(self, spans: Iterable[OpenSpan], catalog: Catalog) -> None:
        self._sites, self._consumers = catalog.sites, defaultdict(set)
        for each in catalog.sites.values():
            for source in filter(None, [*each.inputs, *each.parts, each.work]):
                self._consumers[source.key].add(each.key)
        self._outermost: dict[int, OpenSpan] = {}
        self._innermost: dict[int, OpenSpan] = {}  # by the id of the outermost
        for span in sorted(spans):  # a parent's id is the lower
            outer, site = self._outermost.get(span.parent), self._sites.get(span.site)
            if site is not None and (site.is_stage or site.definition.work_of):
                outer = outer or span
                self._innermost[outer.id] = span
            if outer is not None:
                self._outermost[span.id] = outer

    def waits(self, spans: Iterable[OpenSpan]) -> tuple[OpenWait, ...]:
        """Those of a process that is no worker, and has these `spans` open."""
        outermost = (span for span in spans if span.id in self._innermost)
        return tuple(filter(None, map(self._wait, outermost)))

    def _wait(self, span: OpenSpan) -> OpenWait | None:
        site = self._sites[span.site]
        if site.definition.part in ("start", "stop") and site.definition.work_of in self._sites:
            loop, is_first = self._sites[site.definition.work_of or ""], True
        elif site.is_stage:
            loop, is_first = site, span.item == 0
        else:
            return None
        sums = loop.totals.sums
        if self._consumers[loop.key] and not span.on_main_thread:  # it fills a queue
            return None
        if span.ns * max(1, sums.steps) < STEPS_AHEAD * sums.taker_ns:
            return None
        culprit = self._culprit(self._sites[self._innermost[span.id].site])
        return OpenWait(
            span.id, loop.key, site.key, culprit, span.ns, is_first, span.on_main_thread
        )

    def _culprit(self, site: SiteSummary) -> str | None:
        """The stage that is running. Behind a queue, it is the call that has run longest."""
        seen = set()
        while site.definition.queue and site.definition.workers and site.key not in seen:
            seen.add(site.key)
            behind = [
                inner
                for id, inner in self._innermost.items()
                if site.key in self._consumers[self._outermost[id].site]
            ]
            if not behind:
                return None
            site = self._sites[max(behind, key=lambda span: span.ns).site]
        is_work = site.definition.work_of and not site.definition.part
        return site.definition.work_of if is_work else site.key


def less_counted(gains: Process, earlier: Sequence[OpenWait], owed: dict[str, OpenWait]) -> Process:
    """What a process has gained since a reading that counted the `earlier` waits in part.

    A wait is also in the time of any loop around it, from that loop's next step. `owed` keeps it
    until then.
    """
    if not earlier and not owed:
        return gains
    sums = {site.key: site.totals.sums for site in gains.sites}
    waits = {wait.id: wait for wait in gains.waits}
    for wait in earlier:
        if (still := waits.get(wait.id)) is not None:
            waits[wait.id] = still._replace(ns=max(0, still.ns - wait.ns))
            continue
        for key in sums:
            if key == wait.site:
                sums[key] = _less_wait(sums[key], wait)
            else:
                owed[key] = wait
        if wait.culprit in sums:
            own = "first_ns" if wait.is_first else "blocked_ns"
            sums[wait.culprit] = _less(sums[wait.culprit], wait.ns, "self_ns", own)
    for key in [key for key in owed if key in sums and sums[key].items]:
        sums[key] = _less_inner_wait(sums[key], owed.pop(key))
    sites = [replace(e, totals=replace(e.totals, sums=sums[e.key])) for e in gains.sites]
    return replace(gains, sites=sites, waits=tuple(waits.values()))


def _less_wait(sums: Counters, wait: OpenWait) -> Counters:
    if wait.is_first:
        return _less(sums, wait.ns, "first_wait_ns", "total_ns")
    at_the_end = max(0, wait.ns - sums.wait_ns)  # the call may have found no item
    sums = _less(_less(sums, wait.ns, "wait_ns", "early_wait_ns"), at_the_end, "last_wait_ns")
    sums = _less(sums, min(wait.ns, sums.queue_wait_ns), "queue_wait_ns", "self_ns", "blocked_ns")
    return _less(sums, min(wait.ns, sums.taker_wait_ns), "taker_ns", "taker_wait_ns")


def _less_inner_wait(sums: Counters, wait: OpenWait) -> Counters:
    if not wait.is_first:
        return _less(sums, min(wait.ns, sums.loop_wait_ns), "loop_ns", "loop_wait_ns")
    # Another pipeline's start-up passes for the loop's own work, if the loop was under way.
    return _less(sums, wait.ns, "loop_ns") if wait.on_main_thread and not sums.first_steps else sums


def _less(sums: Counters, ns: int, *names: str) -> Counters:
    return sums._replace(**{name: max(0, getattr(sums, name) - ns) for name in names})
