"""The one place that asks which rank and worker this process is."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Iterator, Mapping
from contextvars import ContextVar
from typing import Any, NamedTuple

from datapipes.core import arguments
from instrument.base import topology
from instrument.base.topology import Share
from instrument.stage import digest

WHOLE = Share(0, 1)
# Each launcher's variables for a task's number and for their count. A batch script has Slurm's
# SLURM_NTASKS too, but only a step of `srun` has this one.
_LAUNCHERS = (
    ("HOROVOD_RANK", "HOROVOD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    ("MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE"),
    ("PMI_RANK", "PMI_SIZE"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
)
_LOADERS = ("datapipes.", "instrument.", "torch.utils.data._utils", "torchdata.stateful_dataloader")


class Job(NamedTuple):
    """Whose share a pass is."""

    rank: Share = WHOLE  # among the ranks that divide the samples
    worker: Share = WHOLE
    in_worker: bool = False
    in_loader: bool = False
    has_ranks: bool = False  # there are others, whether or not they divide the samples
    unplaced_tasks: int = 0  # a launcher's, of which nobody has said whether they share samples
    is_prepared: bool = False  # by accelerate, which divides the stream among the ranks itself
    all_ranks_read: bool = False  # and does so by having each of them read all of it
    initial_seed: int = 0  # torch's, in the process that has prepared it; or our loader's `seed`
    has_old_state: bool = False  # a loader replays this epoch for a state of version 1

    @property
    def reader(self) -> tuple[Share, Share]:
        return self.rank, self.worker

    @property
    def is_shared(self) -> bool:
        return self.has_ranks or self.worker.total > 1


class Turn:
    """In a DataLoader's worker: what its parent has said of the present epoch."""

    def __init__(self, job: Job, number: int, told: int, board: Any = None) -> None:
        self.job, self.number, self.told, self.board = job, number, told, board
        self.root: Any = None  # the pipe whose items the loader gives, if it is one
        self.seeds: list[int | None] = []  # of the dataset's pipes, as the parent has them
        self.opened: dict[object, int] = {}  # see `datapipes.epoch.opening`


turn: Turn | None = None
was_asked = False  # in a worker: the program has asked how many there are, as if to divide its data
was_consulted = False  # or it has asked anything about this one, or a sharding filter has
_chosen: Share | None = None
_members: list[int] | None = None  # of a chosen group, by their ranks in the whole job
_assumed: ContextVar[Mapping[str, Any] | None] = ContextVar("assumed", default=None)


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
    global _chosen, _members
    if group is not None and (rank, size) != (None, None):
        raise TypeError("give a group, or a rank and a size, but not both")
    members = None
    if isinstance(group, str):
        arguments.choice("group", group, ["launcher"])
        # Under `srun torchrun` a task is a whole host, and torchrun's ranks are the ones that read.
        ranks = topology.rank()
        rank, size = ranks if ranks and ranks.total > 1 else _launched() or WHOLE
        members = list(range(size))
    elif group is not None:
        group = group.get_group() if hasattr(group, "get_group") else group
        if not hasattr(group, "rank") or "torch.distributed" not in sys.modules:
            raise TypeError(f"group must be a process group that has this rank, not {group!r}")
        rank, size = group.rank(), group.size()
        members = sys.modules["torch.distributed"].get_process_group_ranks(group)
    if rank is None and size is None:
        _chosen = _members = topology.data_parallel = None
        return
    found = Share(arguments.count("rank", rank, least=0), arguments.count("size", size))
    if found.number >= found.total:
        raise ValueError(f"rank must be below size, which is {size}, and not {rank}")
    _chosen, _members, topology.data_parallel = found, members, found


def current() -> Job:
    worker = topology.loader_worker()
    if worker is not None and turn is not None and _chosen is None:
        job = turn.job
    else:
        found = topology.rank()
        ranks = found if found is not None and found.total > 1 else None
        rank = _chosen or ranks or WHOLE
        tasks = None if _chosen or found else _launched()
        job = (turn.job if worker and turn else Job())._replace(
            rank=rank,
            has_ranks=ranks is not None or rank.total > 1,
            unplaced_tasks=tasks.total if tasks else 0,
        )
    if worker is not None:
        job = job._replace(worker=worker, in_worker=True, in_loader=True)
    if assumed := _assumed.get():
        job = job._replace(**assumed)
    return job._replace(rank=WHOLE) if job.is_prepared else job


@contextlib.contextmanager
def assuming(**fields: Any) -> Iterator[None]:
    """Passes that begin within this have these fields of `Job`. So one process runs any share."""
    token = _assumed.set({**(_assumed.get() or {}), **fields})
    try:
        yield
    finally:
        _assumed.reset(token)


def begin_turn(new: Turn) -> None:
    global turn
    turn = new
    _assumed.set(None)  # a forked worker has its parent's


def forget_parents_loader() -> None:
    global turn, was_asked, was_consulted
    turn, was_asked, was_consulted = None, False, False
    _assumed.set(None)


def notice_questions(info: Any) -> None:
    """Sets `was_asked` when other code than ours or torch's reads `info.num_workers`."""

    def read(info: Any, name: str) -> Any:
        global was_asked, was_consulted
        if name in ("num_workers", "id", "seed") and not was_asked:
            is_theirs = not str(sys._getframe(1).f_globals.get("__name__")).startswith(_LOADERS)
            was_asked, was_consulted = (
                is_theirs and name == "num_workers",
                was_consulted or is_theirs,
            )
        return object.__getattribute__(info, name)

    kind: Any = type(info)
    kind.__getattribute__ = read  # in this worker only, which has no other


def base_seed() -> int:
    """In a worker: what torch has drawn for all workers of this loader."""
    worker = topology.loader_worker_info()
    return int(worker.seed - worker.id)


def neighbours() -> tuple[Any, int, set[int]] | None:
    """The process group's store, this rank, and up to two others that share its samples."""
    c10d = sys.modules.get("torch.distributed.distributed_c10d")
    if c10d is None or not c10d.is_initialized() or topology.loader_worker() is not None:
        return None
    me = c10d.get_rank()
    ranks = range(c10d.get_world_size()) if _chosen is None else _members or ()
    if me not in ranks or len(ranks) < 2:
        return None
    at = ranks.index(me)
    return c10d._get_default_store(), me, {ranks[at - 1], ranks[(at + 1) % len(ranks)]}


def caller() -> str:
    """A digest of the lines that have led here, by which ranks know the same thing again."""
    frame: Any = sys._getframe(1)
    lines = []
    while frame is not None:
        lines.append((frame.f_code.co_name, frame.f_lineno))
        frame = frame.f_back
    return digest(*lines)


def _launched() -> Share | None:
    for number_name, total_name in _LAUNCHERS:
        if (total := os.environ.get(total_name, "")).isdecimal():
            number = os.environ.get(number_name, "")
            if number.isdecimal() and int(number) < int(total) > 1:
                return Share(int(number), int(total))
    return None
