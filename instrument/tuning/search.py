"""Which setting the next stretch has, and which is best. Plain numbers, with no clock."""

from __future__ import annotations

import math
import statistics
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from instrument.tuning import gains
from instrument.tuning.gains import EQUAL, Gain
from instrument.tuning.settings import Limits, Setting
from instrument.tuning.stretches import Epoch, Rhythm, Stretch

SIZES = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64)
NOTABLE = 0.04  # of the time: a smaller wait or start-up is worth no trial
PRECISE = 0.03  # a gain with less relative noise needs no more stretches
FEWEST_STRETCHES, MOST_STRETCHES = 4, 24
EXPLORING = 0.7  # of the time: a setting that is first tried later could not be confirmed
MOST_HELD_BYTES = 1 << 30


class Order(NamedTuple):
    setting: Setting | None  # None: serve batches from memory
    batches: int
    seconds: float  # that it should take


@dataclass
class Search:
    own: Setting
    limits: Limits
    epoch: Epoch
    seconds: float  # for all stretches
    spent: float = 0.0
    burst: int = 1
    has_seen_an_epoch_end: bool = False
    stretches: list[Stretch] = field(default_factory=list)

    def of(self, setting: Setting | None) -> list[Stretch]:
        return [each for each in self.stretches if each.setting == setting and not each.error]

    def error(self, setting: Setting | None) -> str | None:
        return next((s.error for s in self.stretches if s.setting == setting and s.error), None)

    def tried(self) -> list[Setting]:
        return list(dict.fromkeys([self.own, *(s.setting for s in self.stretches if s.setting)]))

    def gain(self, setting: Setting | None) -> Gain | None:
        if setting == self.own:
            return Gain(1.0, 0.0)
        if self.error(setting) or not self.of(setting) or not self.of(self.own):
            return None
        return gains.gain(self.of(self.own), self.of(setting), self.epoch)

    def ceiling(self) -> Gain | None:
        return self.gain(None) if self.limits.may_load_ahead else None

    def best(self) -> Setting:
        """The loader as it is, unless another setting gains more than the noise."""
        return self._cheapest({s: gain for s, gain in self._candidates().items() if gain.is_real})

    def leader(self) -> Setting:
        """The best if there were no noise."""
        return self._cheapest({s: g for s, g in self._candidates().items() if g.speedup >= EQUAL})

    def ours(self) -> Setting | None:
        """The trial of our own loader. It is no candidate, as it takes more than keywords."""
        return next((each for each in self.tried() if each.is_ours), None)

    def _with_our_loader(self, leader: Setting) -> Setting | None:
        if (ours := self.ours()) is not None:
            return None if self.error(ours) or len(self.of(ours)) >= FEWEST_STRETCHES else ours
        found = self._typical(leader)
        if not self.limits.may_be_replaced or found.wait < NOTABLE * found.period:
            return None
        workers = leader.workers or max(1, round(self.limits.cores))
        setting = self._completed(leader.with_workers(workers))._replace(is_ours=True)
        return setting if self.allows(setting) else None

    def _cheapest(self, found: dict[Setting, Gain]) -> Setting:
        enough = max((gain.speedup for gain in found.values()), default=0) / EQUAL
        return min((each for each in found if found[each].speedup >= enough), default=self.own)

    def _candidates(self) -> dict[Setting, Gain]:
        """The limits may have narrowed since a setting was tried."""
        allowed = (each for each in self.tried()[1:] if self.allows(each) and not each.is_ours)
        return {each: gain for each in allowed if (gain := self.gain(each))}

    def allows(self, setting: Setting) -> bool:
        limits = self.limits
        if not limits.fewest_workers <= setting.workers <= limits.most_workers:
            return False
        if not setting.workers:
            return True
        if setting.persistent != self.own.persistent and not limits.may_persist:
            return False
        return (setting.persistent or not limits.must_persist) and self.has_room_for(setting)

    def has_room_for(self, setting: Setting) -> bool:
        batches = (setting.workers * setting.prefetch + self.burst) * self.limits.batch_bytes
        fits = setting.is_ours or batches <= self.limits.shared_memory
        workers = setting.workers * max((each.worker_bytes for each in self.stretches), default=0)
        return fits and batches + workers <= self.limits.memory

    def order(self, period: float) -> Order | None:
        """None once all is known. `period` is a guess for the first stretch."""
        if not self.of(self.own):
            return self._sized(self.own, period)
        candidate, last = self._next_candidate(), self.stretches[-1].setting
        wants_ceiling = self._wants_ceiling()
        if candidate is None and not wants_ceiling:
            return None
        is_behind = 2 * len(self.of(None)) < len(self.of(self.own)) + 1
        is_behind = is_behind and not self._needs_confirming()
        if last == self.own:
            return self._sized(candidate, self._period(candidate))
        if last is not None and wants_ceiling and is_behind:
            return self._sized(None, self._period(None))
        return self._sized(self.own, self._period(self.own))

    def _sized(self, setting: Setting | None, period: float) -> Order:
        """Early stretches are short, so that a short program has a result when it ends."""
        seconds = min(self.seconds / 30, 0.15 + self.spent / 6)
        rhythm = Rhythm(setting.workers if setting else 0, self.burst)
        wanted = min(seconds / period, self._most_held() if setting is None else math.inf)
        batches = rhythm.batches_for(wanted)
        earlier = self.of(setting or self.filler(batches))
        return Order(setting, batches, batches * period + (earlier[-1].startup if earlier else 0))

    def filler(self, batches: int) -> Setting:
        """The setting that loads so many batches soonest."""

        def seconds(setting: Setting) -> float:
            latest = self.of(setting)[-1]
            starts = latest.seconds - latest.batches * latest.period if setting.workers else 0
            return starts + batches * latest.period

        return min(self.own, self.leader(), key=seconds)

    def _needs_confirming(self) -> bool:
        """The first gain is timed again at once, in case the program ends."""
        leader = self.leader()
        return leader != self.own == self.best() and len(self.of(leader)) < 2

    def _period(self, setting: Setting | None) -> float:
        """What a batch should cost the stretch. One from memory has to be loaded first."""
        latest = (self.of(setting) if setting else []) or self.of(self.leader())
        period, workers = latest[-1].period, self.leader().workers
        if setting is None:
            return 2 * period - latest[-1].wait
        return period if self.of(setting) else period * max(1, workers / max(1, setting.workers))

    def _most_held(self) -> float:
        """How many batches may be timed from memory, besides those that come before."""
        room = self.room_for_held_batches() / max(1, self.limits.batch_bytes)
        return room - 1.5 * self.burst - 1

    def room_for_held_batches(self) -> int:
        return min(MOST_HELD_BYTES, self.limits.memory // 2)

    def _wants_ceiling(self) -> bool:
        return self.limits.may_load_ahead and not self.error(None) and not self._is_known(None)

    def _is_known(self, setting: Setting | None) -> bool:
        count, gain = len(self.of(setting)), self.gain(setting)
        is_precise = gain is not None and gain.noise <= PRECISE * gain.speedup
        return count >= (FEWEST_STRETCHES if is_precise else MOST_STRETCHES)

    def untried(self) -> Setting | None:
        """The next setting that is worth a trial."""
        ideas = self._ideas(self.leader()) if self.of(self.own) else ()
        return next(filter(self._is_new, map(self._completed, ideas)), None)

    def _next_candidate(self) -> Setting | None:
        leader, found = self.leader(), self._candidates()
        if self._needs_confirming():
            return leader
        if self.spent < EXPLORING * self.seconds and (idea := self.untried()):
            return idea
        if self.spent < EXPLORING * self.seconds and (ours := self._with_our_loader(leader)):
            return ours
        top = found[leader].speedup if leader in found else EQUAL
        rivals = [
            each
            for each, gain in found.items()
            if gain.speedup + min(gain.noise, gain.speedup / 4) >= top and not self._is_known(each)
        ]
        if not rivals and self.spent < EXPLORING * self.seconds:  # a stretch may have met a stall
            rivals = [s for s, g in found.items() if len(self.of(s)) == 1 and 2 * g.speedup > top]
        return min(rivals, key=lambda s: len(self.of(s)) / (1 + (s == leader)), default=None)

    def _completed(self, setting: Setting) -> Setting:
        """With what the dataset needs, and with room for a whole burst where that fits."""
        if not setting.workers:
            return setting
        setting = setting._replace(persistent=setting.persistent or self.limits.must_persist)
        deep = setting._replace(prefetch=max(setting.prefetch, -(-self.burst // setting.workers)))
        return deep if self.has_room_for(deep) else setting

    def _is_new(self, setting: Setting) -> bool:
        tried = self.tried()
        has_failed = any(
            self.error(each) and 0 < each.workers <= setting.workers and each[1:] == setting[1:]
            for each in tried
        )
        return setting not in tried and not has_failed and self.allows(setting)

    def _typical(self, setting: Setting) -> Stretch:
        stretches = self.of(setting)
        middle = statistics.median_low(map(self.epoch.seconds, stretches))
        return next(each for each in stretches if self.epoch.seconds(each) == middle)

    def _ideas(self, leader: Setting) -> Iterator[Setting]:
        """First what should be faster than the leader, then what would be cheaper."""
        found, workers = self._typical(leader), leader.workers
        seconds = self.epoch.seconds(found)
        # Workers whose start costs more than they gain may pay once they stay.
        for setting in [leader, *self._candidates()] if self.has_seen_an_epoch_end else ():
            stretch = self._typical(setting)
            running = self.epoch.seconds(stretch) - stretch.startup
            if (
                setting.workers
                and stretch.startup > NOTABLE * running
                and running < seconds / EQUAL
            ):
                yield setting._replace(persistent=True)
        if workers and found.has_library_threads and not leader.threads:
            yield leader._replace(threads=1)
        if found.wait > NOTABLE * found.period:
            yield from self._faster(leader, found)
        ceiling, speedup = self.ceiling(), self.gain(leader)
        if not workers or speedup is None:
            return
        has_more = ceiling is not None and ceiling.speedup > EQUAL * speedup.speedup
        # Sending and starting may cost more than loading does, or workers take the step's cores.
        costs = found.own_cpu + found.startup / self.epoch.batches
        if costs > max(NOTABLE * found.period, found.workers_cpu / 3):
            yield Setting(0)
        if leader != self.own or has_more:
            floor = max((s.workers for s in self.tried() if s.workers < workers), default=0)
            if fewer := [n for n in SIZES if floor < n < workers]:
                yield leader.with_workers(fewer[len(fewer) // 2])

    def _is_hopeless(self, setting: Setting, leaders: Stretch) -> bool:
        """If so many workers were far slower even once they ran, fewer will not gain."""
        return any(each.period > 2 * leaders.period for each in self.of(setting)[-1:])

    def _faster(self, leader: Setting, found: Stretch) -> Iterator[Setting]:
        workers, cores = leader.workers, max(1, round(self.limits.cores))
        yield leader  # with room for a burst
        load = workers * found.period if workers else found.wait  # seconds that a batch takes
        cpu, step = found.workers_cpu if workers else found.own_cpu, found.period - found.wait
        pace = max(step, cpu / self.limits.cores, load / max(16, 4 * workers))
        # Not past a number that has been tried and was no better.
        alike = [s.workers for s in self.tried() if s.persistent == leader.persistent]
        limit = min((n for n in alike if n > workers), default=math.inf)
        more = [n for n in SIZES if workers < n < limit]
        more = [n for n in more if self._is_new(self._completed(leader.with_workers(n)))]
        enough = next((n for n in more if n * EQUAL >= load / pace), more[-1] if more else 0)
        if enough and limit == math.inf:
            yield leader.with_workers(enough)
        elif more and not self._is_hopeless(leader.with_workers(int(limit)), found):
            yield leader.with_workers(min(enough, more[len(more) // 2]))
        if workers and found.is_uneven and leader.prefetch < 8:
            yield leader._replace(prefetch=4 * leader.prefetch)
        if 0 < 2 * workers <= cores and workers == self.limits.most_workers:
            yield leader._replace(threads=cores // workers)
