"""A loader's iterator, and what the loader keeps from one to the next."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

from datapipes.epoch import jobs
from datapipes.loaders.ballots import Ballot
from datapipes.loading import beginning, ranks
from datapipes.loading.passes import Lasting, Pass
from datapipes.loading.recording import Steps
from instrument.adapters.dataloader import iterations
from instrument.adapters.dataloader.description import index_sampler
from instrument.adapters.dataloader.first_batches import FirstBatches
from instrument.base import topology

RANKS_WAIT_S = 1800
# A trainer that stopped at this rank's length would leave the others waiting.
NO_LENGTH = "with `uneven`, the number of steps depends on the other ranks, so there is no len()"


class _Counts:
    def __init__(self) -> None:
        self.lasting, self.firsts = Lasting(), FirstBatches()
        self.epochs = 0  # without looks at one batch, which only some ranks may take
        self.ballot = Ballot("DataLoader(uneven=...)", RANKS_WAIT_S)


class Run:
    """What a loader keeps while the program runs. A copy of the loader starts afresh."""

    def __init__(self) -> None:
        self.counts, self.told, self.description = _Counts(), 0, ""
        self.epochs_behind = 0  # by how many the program's count is behind a loaded state's
        self.latest: Callable[[], object] = lambda: None  # iterator
        self.iterator: LoaderIterator | None = None  # with persistent workers, as in torch


class LoaderIterator:
    _pass: Pass | None = None

    def __init__(self, iteration: iterations.Iteration, counts: _Counts) -> None:
        self.iteration, self._counts = iteration, counts

    def begin(self, loader: Any) -> None:
        counts = self._counts
        self._steps = Steps(self.iteration, counts.firsts)
        self._sized = loader.dataset if loader._is_iterable else index_sampler(loader)
        self._evens_ranks = loader._evens_ranks
        batches = self._pass = beginning.begin(loader, counts.lasting, self._steps, self)
        self._ledger = batches.ledger
        self._ledger.passes = counts.epochs
        self._ledger.left = batches.rest() if self._ledger.is_resized else None
        size = (topology.rank() or jobs.WHOLE).total
        self._take: Callable[[], Any] = batches.take
        if loader._own.uneven == "pad":
            self._take = ranks.Pad(batches, counts.ballot, max(1, size)).take
        elif loader._own.uneven == "stop" and size > 1:
            self._take = ranks.StopTogether(batches, counts.ballot, size).take
        elif (found := jobs.neighbours()) is not None:
            key = f"pipespan/steps/{loader._identity}/{counts.epochs}"
            self._take = ranks.Notice(batches, found[0], key, found[1], size).take

    def __iter__(self) -> LoaderIterator:
        return self

    def __next__(self) -> Any:
        if self._pass is None:
            raise StopIteration
        try:
            batch = self._steps.step(LoaderIterator._next, self)
        except StopIteration:
            self._counts.epochs += self._steps.taken < 2
            self._ledger.is_under_way = False
            self.iteration.end()
            raise
        self._counts.epochs += self._steps.taken == 2
        self._ledger.steps += 1
        return batch

    def _next(self) -> Any:
        try:
            return self._take()
        except StopIteration:
            self.close()
            raise

    def __len__(self) -> int:
        if self._evens_ranks:
            raise TypeError(NO_LENGTH)
        return len(self._sized)

    def close(self) -> None:
        """Ends the pass, and any workers that are not persistent."""
        batches, self._pass = self._pass, None
        if batches is not None:
            del self._take
            batches.close()

    def __del__(self) -> None:
        with contextlib.suppress(Exception):  # at exit, modules may be gone
            self.close()
