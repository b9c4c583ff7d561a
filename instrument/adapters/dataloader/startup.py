"""What a DataLoader's workers do before their first batch, and their end."""

from __future__ import annotations

from types import ModuleType
from typing import Any

from _native.stages import running
from _native.stages.proxies import call
from _native.system.clock import now_ns
from instrument.adapters.dataloader import iterations
from instrument.adapters.patches import Method, Patches, require
from instrument.base import topology

_ready_at: list[int] = []  # in a worker: when torch had only `worker_init_fn` left to call


def install(data: ModuleType, patches: Patches) -> None:
    require(data.dataloader._MultiProcessingDataLoaderIter, "_shutdown_workers", "_shutdown")
    time_shutdown(data.dataloader._MultiProcessingDataLoaderIter, patches)
    patches.replace_method(data._utils.worker.WorkerInfo, "__init__", _noting_the_time)


def time_shutdown(parallel: type, patches: Patches) -> None:
    patches.replace_method(parallel, "_shutdown_workers", _timed_shutdown)


def _noting_the_time(original: Method) -> Method:
    def __init__(*args: Any, **kwargs: Any) -> None:
        original(*args, **kwargs)
        _ready_at[:] = [now_ns()]

    return __init__


def dataset_opened(began: int) -> None:
    """In a worker: torch has spent the time since `began` in the dataset's `__iter__`."""
    if (iteration := topology.loader_iteration) is not None:
        init_ns = began - _ready_at.pop() if _ready_at else 0
        running.add(iteration.start, init_ns=init_ns, open_ns=now_ns() - began)


def _timed_shutdown(original: Method) -> Method:
    def _shutdown_workers(iterator: Any) -> Any:
        iteration = iterations.iteration_of(iterator)
        if iteration is None or getattr(iterator, "_shutdown", True):
            return original(iterator)
        stop = iteration.stage.register_part("stop", "DataLoader stop")
        return call(stop, original, (iterator,), None, None, 0)

    return _shutdown_workers
