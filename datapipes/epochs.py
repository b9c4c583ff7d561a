"""Which epoch a DataLoader's worker is in, which decides its shuffles.

torch gives a worker no way to know: a persistent worker's seed never changes, and a new worker
knows nothing of those before it.
"""

from __future__ import annotations

import weakref
from typing import Any

from instrument.base import topology

in_this_worker = -1  # within its own life

_begun: dict[int, int] = {}  # by the id of the dataset
_resumed: dict[str, int] = {}  # what a loaded state says of this worker


def before_this_worker() -> int:
    """The epochs that earlier workers have run on this worker's dataset."""
    iteration = topology.loader_iteration
    told = 0 if iteration is None else int(iteration.for_workers.get("earlier_epochs", 0))
    return _resumed.get("earlier_epochs", told)


def base_seed() -> int:
    """What torch has drawn for all workers of this loader."""
    worker = topology.loader_worker_info()
    return _resumed.get("base_seed", worker.seed - worker.id)


def of_this_worker() -> dict[str, int]:
    return {"epoch": before_this_worker() + in_this_worker, "base_seed": base_seed()}


def resume_this_worker(state: dict[str, int]) -> None:
    _resumed.update(earlier_epochs=state["epoch"] - in_this_worker, base_seed=state["base_seed"])


def begun(loader: Any) -> int:
    return _begun.get(id(_owner(loader)), 0)


def tell_workers(loader: Any, for_workers: dict[str, Any]) -> None:
    for_workers["earlier_epochs"] = begun(loader)


def count_in_parent(loader: Any) -> None:
    set_begun(loader, begun(loader) + 1)


def set_begun(loader: Any, epochs: int) -> None:
    owner = _owner(loader)
    if id(owner) not in _begun:
        weakref.finalize(owner, _begun.pop, id(owner), None)
    _begun[id(owner)] = epochs


def count_in_worker() -> None:
    global in_this_worker
    in_this_worker += 1


def _owner(loader: Any) -> object:
    return loader.dataset if type(loader.dataset).__weakrefoffset__ else loader
