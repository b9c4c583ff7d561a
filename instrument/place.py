"""Where this process stands in a training job. It looks at torch only if torch is loaded."""

import os
import sys
import threading
from typing import Any, NamedTuple


class Share(NamedTuple):
    """One of `total` equals: a rank among ranks, or a worker among a loader's workers."""

    number: int
    total: int


class _Starting(threading.local):
    launch: Any = None  # whose workers this thread is starting; another may start others


inherited_rank: Share | None = None  # a spawned worker has no process group to ask
pool_worker: int | None = None
launch: Any = None  # in a DataLoader worker, the `loaders.Launch` that started it
starting = _Starting()


def launch_of_child() -> Any:
    return starting.launch or launch


def _after_fork() -> None:
    global launch
    launch, starting.launch = launch_of_child(), None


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
    return getattr(sys.modules.get("torch.utils.data._utils.worker"), "_worker_info", None)


def loader_worker() -> Share | None:
    info = loader_worker_info()
    return None if info is None else Share(info.id, info.num_workers)


def worker() -> int | None:
    """This process's number in a DataLoader or in the pool of a `parallel_map`."""
    share = loader_worker()
    return pool_worker if share is None else share.number


def cores() -> float:
    """The cores that this process may use, within its affinity and its container's quota."""
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    try:
        with open("/sys/fs/cgroup/cpu.max") as file:
            quota, period = file.read().split()
        return min(count or 1, int(quota) / int(period))
    except (OSError, ValueError):
        return count or 1


os.register_at_fork(after_in_child=_after_fork)
