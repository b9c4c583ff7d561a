"""Ranks whose passes have different numbers of batches."""

from __future__ import annotations

import contextlib
import copy
import sys
import threading
import time
import warnings
import weakref
from typing import Any

from _native.stages import tallies
from datapipes.loaders.ballots import Ballot
from datapipes.loading.passes import Pass
from instrument.base.topology import UNEVEN

COUNTING_S = 1.0  # for which a stream's dropped batches are loaded, only to count them
ASK_EVERY_S = 0.005  # for each rank of the job, as all of them ask one store


class StopTogether:
    def __init__(self, batches: Pass, ballot: Ballot, ranks: int) -> None:
        self._batches, self._ballot, self._ranks = batches, ballot, ranks

    def take(self) -> Any:
        batch, ready = self._ballot.take(self._batches.take, self._batches.steps.meeting)
        if ready == self._ranks:
            return batch[0]
        if batch:
            rest, is_all = self._rest()
            tallies.add(self._batches.steps.stage, UNEVEN, [1 + rest, 0, not is_all])
        raise StopIteration

    def _rest(self) -> tuple[int, bool]:
        if (known := self._batches.rest()) is not None:
            return known, True
        count, deadline = 0, time.monotonic() + COUNTING_S
        try:
            while time.monotonic() < deadline:
                self._batches.take()
                count += 1
        except Exception as error:  # the loop would never have met another error
            return count, isinstance(error, StopIteration)
        return count, False


class Pad:
    """Gives `(batch, weight)`. A rank that has run out repeats its first batch, with weight 0."""

    def __init__(self, batches: Pass, ballot: Ballot, ranks: int) -> None:
        self._batches, self._ballot, self._ranks = batches, ballot, ranks
        self._spare: list[Any] = []

    def take(self) -> tuple[Any, float]:
        if self._ranks == 1:
            return self._batches.take(), 1.0
        batch, ready = self._ballot.take(self._batches.take, self._batches.steps.meeting)
        if not ready:
            raise StopIteration
        if not self._spare:
            self._spare = copy.deepcopy(batch)  # the loop may change it in place
            if ready < self._ranks:
                self._borrow()
        if batch:
            return batch[0], 1.0
        tallies.add(self._batches.steps.stage, UNEVEN, [0, 1, 0])
        return copy.deepcopy(self._spare[0]), 0.0

    def _borrow(self) -> None:
        """For a rank that has no batch at all."""
        dist, group = sys.modules["torch.distributed"], self._ballot.group()
        have: list[Any] = [None] * self._ranks
        dist.all_gather_object(have, bool(self._spare), group)
        lent = self._spare[:] or [None]
        dist.broadcast_object_list(lent, have.index(True), group)
        if not self._spare:
            mover = self._batches.settings.mover
            self._spare = [mover.finish(lent[0], is_begun=False) if mover else lent[0]]


class Notice:
    """Warns once this rank has taken more batches than another has. It never waits for a rank.

    The lowest count that is known stands in the store. A thread looks too, as the loop may already
    be stuck in a collective by the time that the other rank has found its end.
    """

    def __init__(self, batches: Pass, store: Any, key: str, rank: int, ranks: int) -> None:
        self._batches, self._store, self._key, self._rank = batches, store, key, rank
        self._steps, self._due, self._every = 0, 0.0, ASK_EVERY_S * ranks
        self._lowest: tuple[int, int] | None = None
        self._over = threading.Event()
        weakref.finalize(self, self._over.set)
        if (length := batches.rest()) is not None:
            self._post(length)
        watching = weakref.ref(self), self._over, max(1.0, self._every)
        threading.Thread(target=_watch, args=watching, name="DataLoader ranks", daemon=True).start()

    def take(self) -> Any:
        try:
            batch = self._batches.take()
        except StopIteration:
            self._post(self._steps)
            self.look()
            self._over.set()
            raise
        self._steps += 1
        if self._steps == 2 or time.monotonic() > self._due:
            self.look()
        else:
            self._compare()
        return batch

    def _post(self, steps: int) -> None:
        mine, known = f"{steps} {self._rank}", ""
        with contextlib.suppress(RuntimeError):  # the job's own collectives say what became of it
            while not known or int(known.split()[0]) > steps:
                known = self._store.compare_set(self._key, known, mine).decode()

    def look(self) -> None:
        self._due = time.monotonic() + self._every
        with contextlib.suppress(RuntimeError):
            if not self._over.is_set() and self._store.check([self._key]):
                steps, rank = map(int, self._store.get(self._key).split())
                self._lowest = steps, rank
        self._compare()

    def _compare(self) -> None:
        if self._lowest and self._steps > self._lowest[0] and not self._over.is_set():
            self._over.set()
            steps, rank = self._lowest
            warnings.warn(
                f"ranks take uneven numbers of steps: rank {rank}'s DataLoader ends after {steps} "
                f"batches, and rank {self._rank}'s goes on. If each step has a collective, as in "
                'DDP, the job will hang. Pass uneven="stop" or uneven="pad".',
                RuntimeWarning,
                stacklevel=2,
            )


def _watch(notice: weakref.ref[Notice], over: threading.Event, seconds: float) -> None:
    while not over.wait(seconds) and (found := notice()) is not None:
        found.look()
        del found
