"""Tunes one loader from within its loop, which asks it for each batch."""

from __future__ import annotations

import collections
import statistics
from collections.abc import Callable
from time import monotonic
from typing import Any, NamedTuple

from instrument.tuning import results, stretches
from instrument.tuning.inspection import Inspection
from instrument.tuning.ranks import Ranks
from instrument.tuning.results import Tuning
from instrument.tuning.search import Order, Search
from instrument.tuning.settings import Limits
from instrument.tuning.sources import Source, is_iterable, length_of
from instrument.tuning.stand_in import keeps_its_iterator
from instrument.tuning.stretches import Epoch, Rhythm, Stretch
from instrument.tuning.timing import Timing

WARM_STEPS, MOST_WARM_BATCHES = 3, 200
ENDLESS = 100_000  # batches in an epoch whose length is unknown


class _View(NamedTuple):
    """What one rank knows."""

    limits: Limits
    epoch: Epoch
    burst: int
    spent: float
    period: float
    is_warm: bool
    stretch: Stretch | None


class Session:
    """`hear` is called after each stretch, and for the last time with `is_over` set.

    With a `deadline`, the warm-up counts towards the time. With a `burst`, it is not looked for.
    """

    def __init__(
        self,
        inspection: Inspection,
        seconds: float,
        ranks: Ranks,
        hear: Callable[[Session], None],
        deadline: float | None = None,
        burst: int | None = None,
    ) -> None:
        self.inspection, self.ranks, self._hear = inspection, ranks, hear
        self.search = Search(inspection.own, inspection.limits, Epoch(ENDLESS), seconds)
        self.is_over = False
        self.source: Source | None = None
        self.is_interrupted = False  # another loader has been read since the last batch
        self._deadline, self._burst, self._began = deadline, burst, monotonic()
        self._is_warm = self._is_kept = self._has_ended = False
        self._timing: Timing | None = None
        self._epochs = self._position = self._taken = self._warm_batches = self._cut_at = 0
        self._length = length_of(inspection.loader)
        self._returned: float | None = None
        self._gaps = collections.deque[float](maxlen=MOST_WARM_BATCHES)
        self._signs = self._gaps.copy()  # of a step in each gap: a backward pass, or its length
        self._waits = collections.deque[float](maxlen=MOST_WARM_BATCHES)
        self._aside, self._aside_for_each = 0.0, 0.0
        self._period, self._longest_burst = 0.0, 1
        self._seen: set[str] = set()  # the first batches of a stream

    def result(self) -> Tuning:
        return results.summarise(self.search, self.inspection.loader.worker_init_fn)

    def abandon(self) -> None:
        """The loop goes on with its loader as it is."""
        if self._timing is not None:
            self._timing.source.close()

    def take(self, source: Source, has_trained: bool | None = None) -> Any:
        """`has_trained`: whether a backward pass has followed the last batch, if that is known."""
        now = monotonic()
        is_new_epoch = source is not self.source or source.epochs != self._epochs
        is_new_lap = bool(self._is_kept and self._length and not self._position % self._length)
        self._note_gap(now, is_new_epoch or is_new_lap, has_trained)
        if self._timing and (is_new_epoch or self._timing.taken >= self._timing.count):
            self._finish()
        if is_new_epoch:
            self._begin_epoch(source)
        elif is_new_lap:  # of a loader that keeps its iterator
            self.inspection.begin_epoch(source.loader)
        if self._length and source.position > self._length + 1 and not self._is_kept:
            stated = length_of(source.loader) or 0
            self._length = stated if stated > source.position else None
        if self._is_out_of_time():
            self._end()
        if self._is_warm and not self._timing and not self.is_over:
            self._begin(source)
        self._has_ended = False
        try:
            if self._timing:
                batch = self._timing.take()
            else:
                batch = source.take() if self._is_warm else self._warm_up(source, is_new_epoch)
        except StopIteration:
            self._has_ended, self._length = True, source.length or self._length
            if self._timing:
                self._finish()
            raise
        else:
            self._taken, self._position = self._taken + 1, source.position
            return batch
        finally:
            self._returned = monotonic()

    def _step(self) -> float:
        """The loop's usual time after a burst."""
        gaps = list(self._gaps)
        if self.search.burst > 1:
            gaps = [gaps[at] for at in stretches.steps_among(self._signs)]
        return statistics.median_low(gaps) if gaps else 0.0

    def _note_gap(self, now: float, is_new_epoch: bool, has_trained: bool | None) -> None:
        """Validation and whatever else comes between epochs is no part of a step."""
        was_interrupted, self.is_interrupted = self.is_interrupted, False
        if self._returned is None:
            return
        gap = now - self._returned
        if not (is_new_epoch or (was_interrupted and gap > 3 * self._step() > 0)):
            self._gaps.append(gap)
            self._signs.append(gap if has_trained is None else float(has_trained))
            return
        aside = gap if self._has_ended else max(0.0, gap - self._step())
        self._aside += aside
        self._aside_for_each = self._aside / max(1, self._taken)
        if self._timing:
            self._timing.leave_out(aside)

    def _begin_epoch(self, source: Source) -> None:
        if self.source is None:
            self._taken = source.position
        elif not source.position:
            if self.search.limits.must_persist and not self.search.has_seen_an_epoch_end:
                self.search.stretches.clear()  # the first epoch may have filled a cache
            self.search.has_seen_an_epoch_end = True
            self.inspection.begin_epoch(source.loader)
            if self._has_ended:
                source.earlier_length = self._length
            elif self._position > 1 or self._position == self._cut_at:  # the loop takes only a part
                self._length = self._position
            self._cut_at = self._position
        if self.source is not None and self.source is not source:
            self.source.end()
        self.source, self._epochs = source, source.epochs

    def _warm_up(self, source: Source, is_new_epoch: bool) -> Any:
        """The first steps are slow, and show how the loop and the dataset behave."""
        with self.inspection.watching_a_batch(follows_a_step=not is_new_epoch):
            began = monotonic()
            batch = source.take()
            self._waits.append(monotonic() - began)
        self.inspection.weigh(batch)
        if is_iterable(source.loader) and len(self._seen) < 2:
            self._seen.add(repr(batch))
        self._is_kept = keeps_its_iterator(source.loader)
        self._warm_batches += 1
        self._meet(None)
        if self._is_warm and self._deadline is None:
            self._began = monotonic()
            self._deadline = self._began + self.search.seconds
            self.search.spent = 0.0
        return batch

    def _has_warmed_up(self) -> bool:
        if self._burst is not None:
            return self._warm_batches >= WARM_STEPS
        is_long = self._warm_batches > WARM_STEPS and sum(self._waits) > self.search.seconds / 4
        is_enough = len(stretches.steps_among(self._signs)) >= WARM_STEPS
        return is_enough or is_long or self._warm_batches >= MOST_WARM_BATCHES

    def _meet(self, stretch: Stretch | None) -> None:
        """All that a decision rests on comes from here, so every rank makes the same."""
        search = self.search
        burst = self._burst or stretches.burst_of(self._signs)
        mine = _View(
            self.inspection.limits,
            Epoch(self._length or ENDLESS, self._aside_for_each),
            burst,
            monotonic() - self._began,
            statistics.median_low(self._waits) + self._step() / burst,
            self._is_warm or self._has_warmed_up(),
            stretch,
        )
        try:
            views = self.ranks.exchange(mine)
        except TimeoutError as error:
            reasons = (*search.limits.reasons, f"Tuning has stopped early, as {error}.")
            search.limits = search.limits._replace(reasons=reasons)
            self._end()
            return
        for view in views:
            search.limits = search.limits.and_also(view.limits)
        search.epoch = min(view.epoch for view in views)
        search.burst, search.spent = views[0].burst, max(view.spent for view in views)
        self._period = max(1e-6, *(view.period for view in views))
        self._is_warm = all(view.is_warm for view in views)
        if search.burst > self._longest_burst:  # earlier stretches have cut through bursts
            self._longest_burst = search.burst
            search.stretches.clear()
        elif stretch is not None:
            found = stretches.of_all_ranks(
                [view.stretch or stretch for view in views], search.epoch
            )
            if found.batches or found.error:
                search.stretches.append(found)
                self._hear(self)

    def _is_out_of_time(self) -> bool:
        """Ranks can stop only where they meet."""
        if self.is_over or self._deadline is None or not self.ranks.is_alone:
            return False
        return monotonic() + self._period > self._deadline

    def _begin(self, source: Source) -> None:
        search, batches = self.search, self.search.epoch.batches
        is_endless = self._is_kept or batches == ENDLESS
        left = ENDLESS if is_endless else batches - source.position
        if source.position > 1.5 * batches + 1:  # an earlier epoch was only a look
            left = ENDLESS
        if left <= 0 or source.is_at_end():
            return
        order = search.order(self._period)
        is_late = order is not None and search.spent + order.seconds > search.seconds
        if order is None or (is_late and search.stretches):
            self._end()
            return
        fewest = Rhythm(order.setting.workers if order.setting else 0, search.burst).batches_for(0)
        if left < fewest and source.position:
            return
        # A shorter rest of the epoch could not be timed.
        count = left if left < order.batches + min(order.batches, 8) else order.batches
        self._start(source, order._replace(batches=count), count == left and not source.position)

    def _start(self, source: Source, order: Order, is_whole: bool) -> None:
        search = self.search
        if source.position:
            self.inspection.look_again()
        # A worker that is spawned imports the program again, which may take long.
        patience = min(max(1.0, search.seconds - search.spent), 30 + 20 * max(self._waits))
        self._timing = timing = Timing(source, order, search.burst, is_whole)
        if order.setting is None:
            timing.hold(search.room_for_held_batches(), search.filler(order.batches), patience)
        else:
            timing.open(patience, self._is_kept, len(self._seen) > 1)

    def _finish(self) -> None:
        timing, self._timing = self._timing, None
        assert timing is not None
        found = timing.finish(self._step(), self._is_kept)
        if found.error and self._is_out_of_time() and self.search.of(found.setting):
            found = Stretch(found.setting)  # only the time for all has run out
        is_in_process = found.setting is not None and not found.setting.workers
        if is_in_process and self.search.own.workers and self.inspection.has_opened_files():
            self._end()
            return
        self._meet(found)

    def _end(self) -> None:
        if self._timing is not None and self._timing.error:
            self._finish()
        self.is_over, self._is_warm, self._timing = True, True, None
        self._hear(self)
