"""Ending an epoch on every rank at the same step."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

from _native.stages import tallies
from datapipes.bases.classes import Resumable, functional_datapipe
from datapipes.core import arguments
from datapipes.core.graph import registered
from datapipes.core.pipe import is_pipe
from datapipes.loaders.ballots import Ballot
from datapipes.resuming.place import Place
from instrument.base import topology

T = TypeVar("T")


@functional_datapipe("fullsync")
class FullSync(Resumable[T]):
    """Ends on all ranks when one runs out, so that none hangs in a collective call.

    >>> from datapipes import IterableWrapper
    >>> list(IterableWrapper(range(3)).fullsync())  # one process has nobody to wait for
    [0, 1, 2]

    Put it last, outside the DataLoader: `IterableWrapper(loader, deepcopy=False).fullsync()`. The
    ranks agree before each item, over a gloo group of this pipe's own, and wait `timeout` seconds
    for one another. If one rank's source raises, the others raise RuntimeError.
    """

    _holds_items = True
    _keeps_keys = True
    _free_settings = ("timeout",)

    def __init__(self, datapipe: Iterable[T], timeout: float = 1800) -> None:
        self.datapipe = arguments.iterable("datapipe", datapipe)
        self.timeout = arguments.amount("timeout", timeout)
        if timeout == 0:
            raise ValueError("timeout must be above 0")
        self._ballot = Ballot("fullsync", self.timeout)

    def _open_pass(self, at: Place) -> Iterator[T]:
        return self._in_step(at.input(self.datapipe))

    def _in_step(self, items: Iterable[T]) -> Iterator[T]:
        rank = topology.rank()
        if rank is None or rank.total < 2:
            yield from items
            return
        if topology.loader_worker() is not None:
            raise RuntimeError(
                "fullsync cannot run in a DataLoader's worker. Put it after the loader: "
                "IterableWrapper(loader, deepcopy=False).fullsync()"
            )
        take = functools.partial(next, iter(items))
        while (taken := self._ballot.take(take))[1] == rank.total:
            yield taken[0].pop()
        if taken[0]:
            tallies.add(registered(self), topology.UNEVEN, [1, 0, 1])

    def _stage_traits(self) -> dict[str, Any]:
        return {"collective": is_pipe(self.datapipe)}  # any other source's time is this stage's
