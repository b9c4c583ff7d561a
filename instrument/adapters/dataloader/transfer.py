"""A batch's way from a worker: pickling on the queue's thread there, and unpickling here."""

from __future__ import annotations

import multiprocessing.queues
import queue
import threading
from multiprocessing.reduction import ForkingPickler
from types import ModuleType
from typing import Any

from _native.stages import running
from _native.stages.proxies import call
from instrument.adapters.dataloader import pinning
from instrument.adapters.patches import Method, Patches, require
from instrument.api.context import Handover
from instrument.stage import Stage

_RECEIVER = "_pipespan_receiver"
_sending: tuple[Any, Stage, Handover] | None = None  # in a worker: its queue of batches


def install(data: ModuleType, patches: Patches) -> None:
    require(data.dataloader._MultiProcessingDataLoaderIter, "_worker_result_queue")
    require(multiprocessing.queues.Queue, "_closed", "_poll", "_thread")
    patches.replace_method(multiprocessing.queues.Queue, "get", _timed_get)
    dumps = vars(ForkingPickler)["dumps"].__func__
    patches.put(ForkingPickler, "dumps", classmethod(_timed_dumps(dumps)))


def time_receiving(iterator: Any, loader: Stage) -> None:
    if (batches := getattr(iterator, "_worker_result_queue", None)) is not None:
        vars(batches)[_RECEIVER] = loader


def time_sending(batches: Any, loader: Stage) -> None:
    global _sending
    if _sending is None or _sending[0] is not batches or not _sending[2].is_current():
        _sending = batches, loader.register_part("send", "DataLoader send"), Handover()


def _timed_get(original: Method) -> Method:
    def get(batches: Any, block: bool = True, timeout: float | None = None) -> Any:
        loader = vars(batches).get(_RECEIVER)
        if loader is None or not block or batches._closed:
            return original(batches, block, timeout)
        if running.running_stage() is not loader and not pinning.join_consumer():
            return original(batches, block, timeout)
        if not batches._poll(timeout):  # the wait for a worker is no part of the transfer
            raise queue.Empty
        receive = loader.register_part("receive", "DataLoader receive")
        return call(receive, original, (batches, block, timeout))

    return get


def _timed_dumps(original: Method) -> Method:
    def dumps(cls: type, *args: Any, **kwargs: Any) -> Any:
        sending = _sending
        if sending is None or sending[0]._thread is not threading.current_thread():
            return original(cls, *args, **kwargs)
        sending[2].install()
        return call(sending[1], original, (cls, *args), kwargs)

    return dumps
