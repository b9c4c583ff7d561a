"""Opens a DataLoader worker's journal before `worker_init_fn`, so that a hang there is seen."""

from __future__ import annotations

from types import ModuleType
from typing import Any

from instrument.adapters.patches import Method, Patches
from instrument.base import topology
from instrument.base.warning import left_out
from instrument.writing import registry


def install(data: ModuleType, patches: Patches) -> None:
    patches.wrap(data._utils.worker.WorkerInfo, "__init__", _opening_the_journal)


def _opening_the_journal(original: Method, info: Any, *args: Any, **kwargs: Any) -> None:
    if topology.loader_iteration is not None and topology.worker() is None and "id" in kwargs:
        topology.pool_worker = kwargs["id"]  # torch tells it only once `info` is made
        try:
            registry.resolve(None)
        except Exception as error:
            left_out("a hang before a worker's first batch", error)
        finally:
            topology.pool_worker = None
    original(info, *args, **kwargs)
