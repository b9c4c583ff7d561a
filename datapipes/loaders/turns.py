"""A loader's epochs. Its own process counts them, and tells its workers of each.

torch gives a worker no way to know: a persistent worker's seed never changes, and a new worker
knows nothing of those before it.
"""

from __future__ import annotations

import copy
import functools
import weakref
from collections.abc import Callable
from typing import Any

from _native.stages import running
from datapipes.core import peers
from datapipes.core.graph import registered, sources_first
from datapipes.core.pipe import is_pipe, pipes_of
from datapipes.epoch import jobs
from datapipes.epoch.comparing import Board
from datapipes.epoch.jobs import Job
from datapipes.epoch.seeds import Seeds, draw_anew, mix
from datapipes.epoch.upstream import upstream_of
from instrument.base import topology

_of_other_datasets: dict[int, Seeds] = {}  # by id


class Pass:
    """What we know of the epoch that a loader's iterator is in."""

    is_loaded = False  # from a state
    board: Board | None = None
    serial = 1  # of this epoch, among those of the same workers

    def __init__(self, loader: Any, job: Job) -> None:
        self.job, self.seeds = job, seeds_in(loader)
        self.began = [each.to_state() for each in self.seeds]
        self.number, self.told = max((each.number, each.told) for each in _leading(loader))
        self.draws, self.builds_pipes = 0, not pipes_of(loader.dataset)
        if self.builds_pipes and not self.seeds[0].keeps_drawn:
            self.seeds[0].drawn = None

    def draw(self) -> int:
        """For the pipes that a dataset builds. The first seed is a part of the loader's state."""
        [seeds], self.draws = self.seeds, self.draws + 1
        if seeds.drawn is None:
            seeds.drawn = draw_anew()
        return mix(seeds.drawn, self.number, self.draws)


passes: weakref.WeakKeyDictionary[Any, Pass] = weakref.WeakKeyDictionary()  # by iterator


def concerns_us(loader: Any) -> bool:
    """Any iterable dataset may build pipes as it runs."""
    is_iterable = peers.is_instance(loader.dataset, "torch.utils.data", "IterableDataset")
    return is_iterable or bool(pipes_of(loader.dataset))


def seeds_in(loader: Any) -> list[Seeds]:
    """Those of its pipes, or else one that counts its epochs."""
    if found := _seeds_of_pipes(loader.dataset):
        return found
    owner = loader.dataset if type(loader.dataset).__weakrefoffset__ else loader
    if id(owner) not in _of_other_datasets:
        weakref.finalize(owner, _of_other_datasets.pop, id(owner), None)
    return [_of_other_datasets.setdefault(id(owner), Seeds())]


def random_in(loader: Any) -> list[Seeds]:
    random = (seeds for root in pipes_of(loader.dataset) for seeds in upstream_of(root).random)
    return list(dict.fromkeys(random))


def _leading(loader: Any) -> list[Seeds]:
    return random_in(loader) or seeds_in(loader)


def _seeds_of_pipes(dataset: Any) -> list[Seeds]:
    roots = pipes_of(dataset)
    for root in roots:
        registered(root)  # here, so that every worker has the same stages
    return list(dict.fromkeys(seeds for root in roots for seeds in upstream_of(root).seeds))


def tell(loader: Any, epoch: int) -> None:
    for seeds in seeds_in(loader):
        seeds.tell(epoch)


def count_on(this: Pass) -> None:
    for seeds in this.seeds:
        seeds.number += 1


def message_for(this: Pass) -> functools.partial[None]:
    """What a worker calls before it begins that epoch."""
    seeds = [copy.copy(each) for each in this.seeds]
    return functools.partial(_begin, this.job, this.number, this.told, this.serial, seeds)


def _begin(
    job: Job, number: int, told: int, serial: int, parents: list[Seeds], board: Board | None = None
) -> None:
    info, last = topology.loader_worker_info(), jobs.turn if board is None else None
    turn = jobs.Turn(job, number, told, last.board if last else board)
    jobs.begin_turn(turn)
    turn.board.begin(info.id, serial)
    turn.root = root_of(info.dataset)
    if turn.root is not None:
        jobs.notice_questions(info)
    turn.seeds = [each.seed for each in parents]
    for at, (mine, parent) in enumerate(zip(_seeds_of_pipes(info.dataset), parents, strict=False)):
        if last is None or last.seeds[at] != parent.seed:  # or else a seed that was set here stays
            mine.seed = parent.seed
        mine.number, mine.told, mine.since = parent.number, parent.told, number


def root_of(dataset: Any) -> Any:
    """The pipe whose items the loader's workers give, if nothing of the user's stands between."""
    if peers.is_instance(dataset, "accelerate.data_loader", "IterableDatasetShard"):
        dataset = dataset.dataset
    return dataset if is_pipe(dataset) and not dataset._is_indexed else None


class WorkerStart:
    """Stands in for a loader's `worker_init_fn` while its workers start."""

    def __init__(self, this: Pass, users: Callable[[int], object] | None, dataset: Any) -> None:
        self.message, self.board, self.users = message_for(this), this.board, users
        if running.is_recording():  # once, and not in each worker of each epoch
            for pipe, _ in sources_first(pipes_of(dataset)):
                registered(pipe).get_site()

    def __call__(self, worker: int) -> None:
        self.message(self.board)
        if self.users is not None:
            self.users(worker)
