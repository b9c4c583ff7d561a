"""What a DataLoader does for a user's pipe with `apply_sharding`, `set_seed` or `set_shuffle`."""

from __future__ import annotations

import os
import warnings
from typing import Any

from datapipes.core.graph import own_methods, sources_first
from datapipes.core.pipe import Pipe
from datapipes.epoch import ranks
from datapipes.resuming.upstream import has_own
from instrument.base import topology
from instrument.base.topology import Share

_WHOLE = Share(0, 1)


def shards_by_itself(pipe: Pipe) -> bool:
    return has_own(pipe, "apply_sharding") and bool(own_methods(pipe))


def begin_epoch(root: Pipe) -> None:
    """As a loader begins an epoch in this process. What was set here by hand stays."""
    for pipe, _ in sources_first([root]):
        if has_own(pipe, "set_seed"):
            vars(pipe)["_read_by_loader"] = True
        if shards_by_itself(pipe) and vars(pipe).get("_sharded_by_hand") != os.getpid():
            rank, worker = ranks.share() or _WHOLE, topology.loader_worker() or _WHOLE
            rank = rank if rank.total > 1 else _WHOLE
            _warn_if_twice(pipe)
            apply(pipe, worker.total * rank.total, worker.number * rank.total + rank.number)
            vars(pipe).update(_sharded_by_hand=None, _sharded_by_loader=True)


def _warn_if_twice(pipe: Pipe) -> None:
    for before, _ in sources_first(pipe._stage_inputs()):
        if hasattr(type(before), "apply_sharding"):
            warnings.warn(
                f"{type(pipe).__name__} shards again what {type(before).__name__} has sharded, "
                "which loses samples. Keep one of them.",
                stacklevel=2,
            )


def apply(pipe: Any, total: int, number: int, group: Any = None) -> None:
    import inspect

    from datapipes.iter.sharding import DEFAULT

    if len(inspect.signature(pipe.apply_sharding).parameters) < 3:
        pipe.apply_sharding(total, number)
    else:
        pipe.apply_sharding(total, number, sharding_group=group or DEFAULT)


def give_seed(pipe: Any) -> None:
    """Under a loader, each pass gets a new seed, which is the same in all workers and ranks."""
    attributes = vars(pipe)
    by_hand = attributes.get("_seeded_by_hand") == os.getpid()
    if not by_hand and (attributes.get("_read_by_loader") or topology.loader_worker()):
        pipe.set_seed(attributes["_loader_seeds"].next_seed(pipe) % (1 << 32))
        attributes["_seeded_by_hand"] = None


def set_shuffle(root: Pipe, shuffle: bool) -> bool:
    """For `DataLoader(shuffle=...)`. Returns whether the pipeline has a random stage."""
    found = False
    for pipe, _ in sources_first([root]):
        found |= "_seeds" in vars(pipe)
        if hasattr(type(pipe), "set_shuffle") and hasattr(type(pipe), "set_seed"):
            found = True
            if shuffle or "_seeds" not in vars(pipe):  # ours shuffle until they are told not to
                pipe.set_shuffle(shuffle)  # type: ignore[attr-defined]
    return found
