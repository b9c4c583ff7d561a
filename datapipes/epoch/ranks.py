"""Among which ranks the samples are divided."""

from __future__ import annotations

import os
import sys
import warnings
from contextvars import ContextVar
from typing import Any

from datapipes.core import arguments
from instrument.base import topology
from instrument.base.topology import Share

# Each launcher's variables for a task's number and for their count. A batch script has Slurm's
# SLURM_NTASKS too, but only a step of `srun` has this one.
_LAUNCHERS = (
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
)

_chosen: Share | None = None
_warned = False
# True where another library divides the stream among the ranks, and so needs all of it.
divided_elsewhere: ContextVar[bool] = ContextVar("divided_elsewhere", default=False)


def set_data_parallel(
    group: Any = None, *, rank: int | None = None, size: int | None = None
) -> None:
    """Say among which ranks `sharding_filter` divides the samples. By default it is all of them.

    >>> from datapipes import IterableWrapper
    >>> set_data_parallel(rank=1, size=2)
    >>> list(IterableWrapper(range(4)).sharding_filter())
    [1, 3]
    >>> set_data_parallel()

    `group` is a process group, one dimension of a device mesh, or `"launcher"` for the tasks that
    `srun` or `mpirun` has started. Call it before a DataLoader starts its workers.
    """
    global _chosen
    if group is not None and (rank, size) != (None, None):
        raise TypeError("give a group, or a rank and a size, but not both")
    if isinstance(group, str):
        arguments.choice("group", group, ["launcher"])
        rank, size = _launched() or (0, 1)
    elif group is not None:
        group = group.get_group() if hasattr(group, "get_group") else group
        if not hasattr(group, "rank") or "torch.distributed" not in sys.modules:
            raise TypeError(f"group must be a process group that has this rank, not {group!r}")
        rank, size = group.rank(), group.size()
    if rank is None and size is None:
        _chosen = None
        return
    found = Share(arguments.count("rank", rank, least=0), arguments.count("size", size))
    if found.number >= found.total:
        raise ValueError(f"rank must be below size, which is {size}, and not {rank}")
    _chosen = found


def share(quiet: bool = False) -> Share | None:
    """This process's part of the samples, before its workers divide that."""
    global _warned
    if divided_elsewhere.get() or _from_parent().get("divided_elsewhere"):
        return None
    found = _given() or topology.rank()
    if found is None and not quiet and not _warned and (tasks := _launched()):
        _warned = True
        warnings.warn(
            f"this is one of {tasks.total} tasks of srun or mpirun, with no process group, so each "
            'of them reads every sample. Call datapipes.set_data_parallel("launcher") to divide '
            "the samples, or set_data_parallel(rank=0, size=1) if the tasks are separate jobs.",
            stacklevel=4,
        )
    return found


def are_several() -> bool:
    given, rank = _given(), topology.rank()
    return (given is not None and given.total > 1) or (rank is not None and rank.total > 1)


def is_chosen() -> bool:
    return _given() is not None


def tell_workers(loader: Any, for_workers: dict[str, Any]) -> None:
    for_workers["data_parallel"] = _given()
    for_workers["divided_elsewhere"] = divided_elsewhere.get()


def _from_parent() -> dict[str, Any]:
    return getattr(topology.loader_iteration, "for_workers", {})


def _given() -> Share | None:
    return _chosen or _from_parent().get("data_parallel")


def _launched() -> Share | None:
    for names in _LAUNCHERS:
        number, total = (os.environ.get(name, "") for name in names)
        if number.isdecimal() and total.isdecimal() and int(number) < int(total) > 1:
            return Share(int(number), int(total))
    return None
