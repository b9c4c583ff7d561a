"""Where this process stands in a training job. It looks at torch only if torch is loaded."""

import os
import sys
import threading
from typing import Any, NamedTuple

EMPTY_SHARD = "empty shard"  # a tally of a filter whose share was empty: its items, and the shares
MIX = "mix:"  # and a source's number: a tally of its items, their size, and whether that is given
SKIPPED = "skipped"  # a tally of failed samples that were passed over; the note is a key
UNEVEN = "uneven"  # one of batches: dropped, padded, and passes that had more than were counted


class Share(NamedTuple):
    """One of `total` equals: a rank among ranks, or a worker among a loader's workers."""

    number: int
    total: int


class _Starting(threading.local):
    iteration: Any = None  # whose workers this thread is starting; another may start others


inherited_rank: Share | None = None  # a spawned worker has no process group to ask
data_parallel: Share | None = None  # the share that the program has named for this rank
pool_worker: int | None = None
worker_info: Any = None  # in a worker of our own loader, where there is no torch to keep it
loader_iteration: Any = None  # in a DataLoader worker, the `Iteration` that started it
starting = _Starting()


def iteration_of_child() -> Any:
    return starting.iteration or loader_iteration


def after_fork() -> None:
    global loader_iteration
    loader_iteration, starting.iteration = iteration_of_child(), None


def rank() -> Share | None:
    distributed = sys.modules.get("torch.distributed")
    is_initialized = getattr(distributed, "is_initialized", None)
    if distributed is not None and is_initialized is not None and is_initialized():
        return Share(distributed.get_rank(), distributed.get_world_size())
    if inherited_rank is not None:
        return inherited_rank
    try:
        found = Share(int(os.environ["RANK"]), int(os.environ.get("WORLD_SIZE", 0)))
    except (KeyError, ValueError):
        return None
    return found if found.number >= 0 else None


def loader_worker_info() -> Any:
    """torch's `get_worker_info()`: None outside a DataLoader worker."""
    return (
        getattr(sys.modules.get("torch.utils.data._utils.worker"), "_worker_info", None)
        or worker_info
    )


def loader_worker() -> Share | None:
    info = loader_worker_info()
    return None if info is None else Share(info.id, info.num_workers)


def worker() -> int | None:
    """This process's number in a DataLoader or in the pool of a `parallel_map`."""
    share = loader_worker()
    return pool_worker if share is None else share.number
