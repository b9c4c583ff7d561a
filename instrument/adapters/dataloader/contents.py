"""The samples that one worker, or a loader without workers, gives in a pass."""

from __future__ import annotations

import sys
import time
from typing import Any

from _native.adapters.census import Census, Unknown
from _native.stages import tallies
from _native.system.clock import now_ns
from _native.system.errors import pass_on_interrupt
from instrument.adapters.dataloader import intentions
from instrument.reading.tallies import CONTENTS, ORDER, Counted, Repeats
from instrument.stage import Stage

COMPARED_BATCHES, FEWEST_SAMPLES = 8, 8
# Counting ends once its CPU time is this share of the pass's time, after a first allowance.
SHARE, FIRST_NS = 0.001, 10_000_000


class Contents:
    """It `counts` the samples, and compares the order of a `stream` with the last pass's."""

    def __init__(self, stage: Stage, counts: bool, stream: object | None) -> None:
        self.stage, self.counts, self.stream = stage, counts, stream
        self.census = Census(sys.modules["torch"].Tensor)
        self.opening = 0
        self.batches, self.due, self.spent_ns, self.began = 0, 1, 0, now_ns()

    def add(self, samples: list[Any]) -> bool:
        """False once it needs no more."""
        began = time.thread_time_ns()
        try:
            with sys.modules["torch"]._C.DisableTorchFunction():
                self.census.add_samples(samples)
        except (Unknown, RuntimeError, ValueError, BufferError) as error:
            pass_on_interrupt(error)
            return False
        self.batches, self.opening = self.batches + 1, self.opening or self.census.order
        self.spent_ns += time.thread_time_ns() - began
        if self.batches == COMPARED_BATCHES:
            self._compare()
        if self.batches >= self.due:  # a worker is not told which batch is its last
            self.due += 1 + self.batches // 4
            self._store()
            self.counts &= self.spent_ns < FIRST_NS + SHARE * (now_ns() - self.began)
        return self.counts or self.stream is not None

    def end(self) -> None:
        self._compare()
        self._store()

    def _store(self) -> None:
        if self.counts:
            counted = Counted(
                self.census.count, self.batches, self.opening, 0, 0, self.census.kept()
            )
            tallies.put(self.stage, CONTENTS, counted.numbers())

    def _compare(self) -> None:
        stream, self.stream = self.stream, None
        if stream is None or len(self.census.kept()) < FEWEST_SAMPLES:
            return
        repeats = Repeats(*tallies.get(self.stage, ORDER)[:4]).after(self.census.order)
        if repeats.alike == 2:
            repeats = repeats._replace(is_shuffled=intentions.stream_shuffles(stream))
        tallies.put(self.stage, ORDER, repeats)
