"""Which setting to try next. Plain numbers in and out, with no clock."""

from __future__ import annotations

import math
import statistics
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from instrument.tuning.settings import Setting

EQUAL = 1.05  # rates that differ by less are the same, and the cheaper setting wins
CLOSE = 1.25
DISTURBED = 2  # a trial that is this much slower than it should be may have met a stall
SIZES = (0, 1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64)


class Outcome(NamedTuple):
    """What one trial measured, and what the diagnosis made of it."""

    rate: float  # 0 if it failed
    wait: float = 0.0  # the share of the time
    startup: float = 0.0  # of an epoch, for starting and stopping workers
    gains: Mapping[int, float] = {}  # that the model expects of other numbers of workers
    moves_more_than_it_makes: bool = False  # transfer or start-up is the largest cause
    is_uneven: bool = False
    has_library_threads: bool = False
    worker_bytes: int = 0
    batch_bytes: int = 0


class Limits(NamedTuple):
    cores: float
    memory: int
    shared_memory: int
    fewest_workers: int = 0
    most_workers: int = SIZES[-1]
    may_persist: bool = True


@dataclass
class Search:
    first: Setting
    limits: Limits
    outcomes: dict[Setting, list[Outcome]] = field(default_factory=dict)

    def record(self, setting: Setting, outcome: Outcome) -> None:
        """A setting that has failed once is out, unless it is the user's own."""
        earlier = self.outcomes.setdefault(setting, [])
        earlier.append(
            earlier[0] if earlier and not outcome.rate and setting == self.first else outcome
        )

    def rate(self, setting: Setting) -> float:
        rates = [each.rate for each in self.outcomes.get(setting, ())]
        if not rates or not all(rates):
            return 0.0
        return statistics.mean(rate for rate in rates if rate * DISTURBED > max(rates))

    def best(self) -> Setting:
        """The cheapest that is as good as the fastest, and is no slower than the first."""
        enough = max(map(self.rate, self.outcomes), default=0) / EQUAL
        return min(
            (each for each in self.outcomes if self.rate(each) >= enough), default=self.first
        )

    def trials(self) -> Iterator[Setting]:
        """Each must be recorded before the next is asked for."""
        yield self.first
        while setting := self._unlucky() or self._untried() or self._in_doubt():
            yield setting

    def _untried(self) -> Setting | None:
        return next(filter(self._is_new, self._ideas()), None)

    def _unlucky(self) -> Setting | None:
        """More workers that should have gained, and lost much, would end the search too soon."""
        best = self.best()
        for workers, gain in self.outcomes[best][-1].gains.items():
            setting = best.with_workers(workers)
            is_surprise = gain > EQUAL and 0 < self.rate(setting) * DISTURBED < self.rate(best)
            if is_surprise and len(self.outcomes[setting]) == 1:
                return setting
        return None

    def _in_doubt(self) -> Setting | None:
        """The best of many short trials is partly luck, so what is close to it is timed again."""
        best = self.best()
        close = [each for each in self.outcomes if self.rate(each) * CLOSE > self.rate(best)]
        doubted = [best, self.first, *close] if close[1:] or best != self.first else []
        return next((each for each in doubted if len(self.outcomes[each]) < 2), None)

    def _is_new(self, setting: Setting) -> bool:
        limits, seen = self.limits, [each for some in self.outcomes.values() for each in some]
        batches = setting.workers * setting.prefetch * max(each.batch_bytes for each in seen)
        memory = setting.workers * max(each.worker_bytes for each in seen) + batches
        has_failed = any(
            not self.rate(each) and 0 < each.workers <= setting.workers and each[1:] == setting[1:]
            for each in self.outcomes
        )
        return (
            setting not in self.outcomes
            and not has_failed
            and limits.fewest_workers <= setting.workers <= limits.most_workers
            and memory <= limits.memory
            and batches <= limits.shared_memory
        )

    def _ideas(self) -> Iterator[Setting]:
        """For the best so far: first what should be faster, then what would be cheaper."""
        best = self.best()
        found, workers = self.outcomes[best][-1], best.workers
        if not found.rate:
            return
        if (
            workers
            and not best.persistent
            and self.limits.may_persist
            and found.startup > EQUAL - 1
        ):
            yield best._replace(persistent=True)
        if workers and found.has_library_threads and not best.threads:
            yield best._replace(threads=1)
        if found.wait > EQUAL - 1:
            yield from self._faster(best, found)
        # Workers whose start costs more than they gain may pay once they stay.
        for setting, (outcome, *_) in list(self.outcomes.items()):
            if self.limits.may_persist and outcome.rate > self.rate(best) * EQUAL * (
                1 - outcome.startup
            ):
                yield setting._replace(persistent=bool(setting.workers))
        yield from self._cheaper(best, found)

    def _faster(self, best: Setting, found: Outcome) -> Iterator[Setting]:
        workers, cores = best.workers, max(1, round(self.limits.cores))
        tried = {each.workers for each in self.outcomes if each[1:3] == best[1:3]}
        # Not past a number that has been tried and was no better.
        ceiling = min((each for each in tried if each > workers), default=math.inf)
        more = {n: gain for n, gain in found.gains.items() if workers < n < ceiling}
        more = {n: gain for n, gain in more.items() if self._is_new(best.with_workers(n))}
        if more and max(more.values()) > EQUAL:
            yield best.with_workers(min(n for n in more if more[n] * EQUAL >= max(more.values())))
        if found.moves_more_than_it_makes:
            yield Setting(0)
        if workers and found.is_uneven and best.prefetch < 8:
            yield best._replace(prefetch=4 * best.prefetch)
        if ceiling == math.inf:  # the model may be wrong
            yield best.with_workers(
                cores
                if workers < cores
                else next((n for n in SIZES if n >= 1.5 * workers), workers)
            )
        if 0 < 2 * workers <= cores and workers == self.limits.most_workers:
            yield best._replace(threads=cores // workers)

    def _cheaper(self, best: Setting, found: Outcome) -> Iterator[Setting]:
        alike = [each for each in self.outcomes if each[1:] == best[1:] or not each.workers]
        floor = max((each.workers for each in alike if each.workers < best.workers), default=-1)
        fewer = [n for n in SIZES if floor < n < best.workers and found.gains.get(n, 1) > 0.85]
        fewer = [n for n in fewer if self._is_new(best.with_workers(n))]
        if fewer:
            yield best.with_workers(fewer[(len(fewer) - 1) // 2])
        if best.prefetch > 2:
            yield best._replace(prefetch=max(2, best.prefetch // 2))
