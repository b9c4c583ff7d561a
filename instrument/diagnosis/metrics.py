"""The diagnosis of the latest stretch of time, as a flat dict of numbers."""

from __future__ import annotations

import re
import threading
from collections import Counter
from collections.abc import Collection
from typing import NamedTuple

from _native.system.clock import now_ns
from instrument.diagnosis.scope import ALWAYS, Scope
from instrument.diagnosis.verdict import Judged
from instrument.reading.catalog import Catalog, SiteSummary
from instrument.reading.running_sums import RunningSums
from instrument.reading.totals import Process
from instrument.writing.session import Session

KINDS = ("stage", "sampler", "transfer", "startup", "shutdown", "gc", "unexplained")
MOST_STAGES = 5


class Reading(NamedTuple):
    """Of the loop that took the most time. Times are in seconds."""

    steps: int = 0
    seconds: float = 0.0
    by_kind: dict[str, float] = dict.fromkeys(KINDS, 0.0)
    by_stage: dict[str, float] = {}  # noqa: RUF012 (largest first, and never changed)
    workers_memory: int = 0
    loop: str | None = None  # the key of the stage that it reads

    @property
    def waited(self) -> float:
        return sum(self.by_kind.values())

    def flat(self) -> dict[str, float]:
        seconds, waited = self.seconds or 1, self.waited or 1
        stages: Counter[str] = Counter()
        for name, spent in list(self.by_stage.items())[:MOST_STAGES]:
            stages[_for_loggers(name)] += spent / waited  # type: ignore[assignment]
        return {
            "pipespan/wait_fraction": min(1.0, self.waited / seconds),
            "pipespan/items_per_second": self.steps / seconds,
            "pipespan/steps": float(self.steps),
            **{f"pipespan/cause/{kind}": spent / waited for kind, spent in self.by_kind.items()},
            **{f"pipespan/stage/{name}": float(share) for name, share in stages.items()},
            "pipespan/workers_memory_bytes": float(self.workers_memory),
        }


def _for_loggers(name: str) -> str:
    """MLflow refuses other characters, and TensorBoard groups by slashes."""
    return re.sub(r"[^A-Za-z0-9_-]+", "_", name).strip("_")[:80] or "stage"


class Meter:
    """Each reading covers the time since this meter's last, with a wait that is in progress."""

    has_read = False  # of a stored profile, which has nothing new after that

    def __init__(self) -> None:
        self._sums, self._lock = RunningSums(), threading.Lock()
        self._since: int | None = None
        self.loops: set[str] = set()  # if any, no other loop is read

    def read(self, session: Session) -> Reading:
        with self._lock:
            process = self._sums.gains(session)
            since, self._since = self._since or session.born_ns, now_ns()
            reading = reading_of([process], range(since, self._since), self.loops)
            return reading._replace(workers_memory=self._sums.workers_memory)


def reading_of(
    processes: list[Process], during: range = ALWAYS, loops: Collection[str] = ()
) -> Reading:
    """Within a stretch of time, all start-up counts as waiting."""
    scope = Scope(Catalog(processes), during)
    roots = [root for root in scope.roots if not loops or root.key in loops]
    if not roots:
        return Reading()
    judged = Judged(scope, max(roots, key=lambda root: _time_of(root, scope)).key, recurring=1.0)
    by_kind, by_stage = dict.fromkeys(KINDS, 0.0), Counter[str]()
    for (kind, key), ns in judged.counted.items():
        by_kind[kind] += ns / 1e9
        if key is not None and kind not in ("startup", "shutdown"):
            by_stage[scope.catalog.sites[key].name] += ns / 1e9  # type: ignore[assignment]
    steps = judged.timings.steps + judged.timings.passes
    return Reading(
        steps, judged.total_ns / 1e9, by_kind, dict(by_stage.most_common()), loop=judged.root.key
    )


def _time_of(root: SiteSummary, scope: Scope) -> int:
    """Another thread may idle in a call for good, which must not hide a loop that is running."""
    sums, waits = root.totals.sums, scope.open_waits.get(root.key, ())
    waiting = sum(wait.ns for wait in waits if wait.on_main_thread)
    return sums.first_wait_ns + sums.wait_ns + sums.loop_ns + waiting
