"""Ending an epoch on every rank at the same step."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

from datapipes.bases.classes import Resumable, functional_datapipe
from datapipes.core import arguments
from datapipes.core.pipe import is_pipe
from datapipes.resuming.place import Place
from instrument.base import topology

T = TypeVar("T")

# What a rank says before each item. The lowest of all ranks decides.
FAILED, ENDED, READY = range(3)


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
        self._group: tuple[Any, Any] | None = None  # the job's group, and ours within it

    def _open_pass(self, at: Place) -> Iterator[T]:
        return self._in_step(at.input(self.datapipe))

    def _in_step(self, items: Iterable[T]) -> Iterator[T]:
        rank = topology.rank()
        if rank is None or rank.total < 2:
            yield from items
            return
        agree = self._ballot()
        for item in _owning_up(items, agree):
            if not agree(READY):
                return
            yield item
        agree(ENDED)

    def _stage_traits(self) -> dict[str, Any]:
        return {"collective": is_pipe(self.datapipe)}  # any other source's time is this stage's

    def __getstate__(self) -> Any:
        return super().__getstate__() | {"_group": None}

    def _ballot(self) -> Callable[[int], bool]:
        """A function that tells the other ranks this one's state, and says if all are ready."""
        from datetime import timedelta

        if topology.loader_worker() is not None:
            raise RuntimeError(
                "fullsync cannot run in a DataLoader's worker. Put it after the loader: "
                "IterableWrapper(loader, deepcopy=False).fullsync()"
            )
        dist = sys.modules.get("torch.distributed")
        if dist is None or not dist.is_initialized():
            raise RuntimeError("fullsync needs torch.distributed.init_process_group() to have run")
        if self._group is None or self._group[0] is not dist.group.WORLD:
            timeout = timedelta(seconds=self.timeout)
            self._group = dist.group.WORLD, dist.new_group(backend="gloo", timeout=timeout)
        group, torch = self._group[1], sys.modules["torch"]
        lowest = torch.zeros(1, dtype=torch.int32, device="cpu")

        def agree(state: int) -> bool:
            dist.all_reduce(lowest.fill_(state), dist.ReduceOp.MIN, group)
            if (verdict := lowest.item()) == FAILED:
                raise RuntimeError("fullsync: the source of another rank raised an error")
            return bool(verdict == READY)

        return agree


def _owning_up(source: Iterable[T], agree: Callable[[int], bool]) -> Iterator[T]:
    try:
        yield from source
    except Exception:
        with contextlib.suppress(RuntimeError):  # the source's own error says more
            agree(FAILED)
        raise
