"""The part of a profile that gets a verdict: all of it, one rank, or a stretch of time."""

from __future__ import annotations

import functools
from collections import defaultdict

from instrument.diagnosis.measuring import Measured
from instrument.reading.catalog import Catalog, SiteSummary
from instrument.reading.counters import Counters
from instrument.reading.excerpts import Excerpt
from instrument.reading.totals import OpenWait, Process

ALWAYS = range(1 << 63)


class Scope:
    def __init__(
        self, catalog: Catalog, during: range = ALWAYS, everyone: list[Process] | None = None
    ) -> None:
        self.catalog, self.during = catalog, during
        self.everyone = _one_for_each_rank(catalog.processes) if everyone is None else everyone
        self.open_waits: dict[str, list[OpenWait]] = {}  # by loop
        for process in catalog.processes:
            for wait in process.waits:
                self.open_waits.setdefault(wait.loop, []).append(wait)
        self._measured: dict[str, Measured] = {}

    @functools.cached_property
    def roots(self) -> list[SiteSummary]:
        """The stages that loops read."""
        return [stage for stage in self.catalog.stages if self.is_read(stage.key)]

    def is_read(self, key: str) -> bool:
        site = self.catalog.sites.get(key)
        if site is None or not site.is_stage:
            return False
        sums = site.totals.sums
        return bool(sums.steps or sums.first_wait_ns or sums.last_wait_ns) or key in self.open_waits

    @functools.cached_property
    def total_ns(self) -> float:
        """The time of all its loops."""
        return sum(self.measured(root.key).accounts.total_ns for root in self.roots)

    def measured(self, key: str) -> Measured:
        if key not in self._measured:
            root = self.catalog.sites[key]
            self._measured[key] = Measured(root, self.everyone, self.during, self.elapsed_ns(root))
        return self._measured[key]

    @functools.cached_property
    def ranks(self) -> dict[int, Scope]:
        groups: dict[int, list[Process]] = defaultdict(list)
        for process in self.catalog.processes:
            if process.rank is not None:
                groups[process.rank].append(process)
        if len(groups) == 1:
            return dict.fromkeys(groups, self)
        return {
            rank: Scope(Catalog(group, self.catalog), self.during, self.everyone)
            for rank, group in sorted(groups.items())
        }

    def between(self, start_ns: int, end_ns: int, loop: SiteSummary | None = None) -> Scope:
        """With `loop`, the other loops are left out, unless that one waits for some of them."""
        return _Stretch(self, range(start_ns, end_ns), loop)

    def moments(self, root: SiteSummary) -> list[int]:
        """The times at which the counters of the loop are known, from its start to its end."""
        starts = self.pass_starts(root)
        histories = [process.history for process in _loops(root)]
        times = {at for each in histories for at in each.times_around_steps(root.key)} | {*starts}
        if not times:
            return []
        first = starts[0] if starts and not any(sums_before(root, starts[0])) else min(times)
        return [
            *sorted(t for t in times if t >= first),
            max(*times, *(h.ended for h in histories)) + 1,
        ]

    def pass_starts(self, root: SiteSummary) -> list[int]:
        marking = (root.part("start") or root).key
        return sorted(at for each in _loops(root) for at in each.history.starts.get(marking, ()))

    def elapsed_ns(self, root: SiteSummary) -> int:
        """From the first outermost call to the last, in the processes that read `root`."""
        if self.during != ALWAYS:
            return len(self.during)
        histories = [process.history for process in _loops(root)]
        return sum(max(0, each.ended - each.moments[0].at) for each in histories if each.moments)


class _Stretch(Scope):
    def __init__(self, whole: Scope, during: range, loop: SiteSummary | None) -> None:
        super().__init__(Excerpt(whole.catalog, during), during, whole.everyone)
        self._whole, self._loop = whole, loop

    @functools.cached_property
    def roots(self) -> list[SiteSummary]:
        loop = self._loop
        roots = [loop] if loop and not loop.totals.sums.loop_wait_ns else self._whole.roots
        return [self.catalog.sites[root.key] for root in roots if self.is_read(root.key)]

    @functools.cached_property
    def ranks(self) -> dict[int, Scope]:
        return {
            rank: self if each is self._whole else _Stretch(each, self.during, self._loop)
            for rank, each in self._whole.ranks.items()
        }


def gained(root: SiteSummary, start_ns: int, end_ns: int) -> Counters:
    return Counters.summed(
        process.history.gain(start_ns, end_ns, root.key, totals.sums)
        for process, totals in root.by_process
    )


def sums_before(root: SiteSummary, time: int) -> tuple[int, int]:
    """The passes and the later steps that the loop had begun by then."""
    sums = gained(root, 0, time)
    return sums.first_steps, sums.steps


def _loops(root: SiteSummary) -> list[Process]:
    return [p for p, totals in root.by_process if totals.sums.steps or totals.sums.first_wait_ns]


def _one_for_each_rank(processes: list[Process]) -> list[Process]:
    return list({(p.host, p.rank): p for p in processes if p.worker is None}.values())
