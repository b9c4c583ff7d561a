"""A DataLoader's `pin_memory=True`: a stage, on the loop's thread or on one of torch's."""

from __future__ import annotations

import functools
import threading
from types import ModuleType
from typing import Any

from _native.stages import running
from _native.stages.proxies import call
from instrument.adapters.dataloader import iterations
from instrument.adapters.patches import Method, Patches
from instrument.api.context import Handover
from instrument.base import topology
from instrument.stage import Stage

_ATTRIBUTE = "_pipespan_pinning"


def install(data: ModuleType, patches: Patches) -> None:
    # The thread pins what workers say of an epoch's start and end, too.
    no_batches = (type(None), data._utils.worker._IterableDatasetStopIteration)
    patches.wrap(data._utils.pin_memory, "pin_memory", functools.partial(_pin, no_batches))
    follow_epochs(data.dataloader._MultiProcessingDataLoaderIter, patches)


def follow_epochs(parallel: type, patches: Patches) -> None:
    patches.wrap(parallel, "_reset", _begin_epoch)


def follow_consumer(iterator: Any, loader: Stage, batch: int) -> None:
    """Have the iterator's pinning thread, if any, record as its consumer does, from `batch` on."""
    thread = getattr(iterator, "_pin_memory_thread", None)
    if thread is not None and (stage := _stage_of(loader)) is not None:
        stage.calls = batch
        setattr(thread, _ATTRIBUTE, (stage, Handover()))


def join_consumer() -> bool:
    """On a pinning thread, take on its consumer's profiles and tags. False on any other."""
    orders = getattr(threading.current_thread(), _ATTRIBUTE, None)
    if orders is not None:
        orders[1].install()
    return orders is not None


def _stage_of(loader: object) -> Stage | None:
    if isinstance(loader, Stage) and loader.definition.get("queue") == "loader":
        return next(iter(loader.inputs), None)
    return None


def _begin_epoch(original: Method, iterator: Any, *args: Any, **kwargs: Any) -> Any:
    """No batch has been ordered yet, so the thread misses none."""
    iteration = iterations.iteration_of(iterator) or topology.starting.iteration
    if iteration is not None:
        follow_consumer(iterator, iteration.stage, 0)
    return original(iterator, *args, **kwargs)


def _pin(no_batches: tuple[type, ...], original: Method, *args: Any, **kwargs: Any) -> Any:
    """torch calls it for the batch, and from there for each thing inside."""
    caller = running.running_stage()
    if caller is not None and (stage := _stage_of(caller)) is not None:
        return call(stage, original, args, kwargs, None, caller.calls)
    orders = getattr(threading.current_thread(), _ATTRIBUTE, None) if caller is None else None
    if orders is None or not args or type(args[0]) in no_batches:
        return original(*args, **kwargs)
    stage, handover = orders
    handover.install()
    return call(stage, original, args, kwargs)
