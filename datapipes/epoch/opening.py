"""Makes the `Epoch` of a pass, for a loop or for code that runs within another pass."""

from __future__ import annotations

import weakref
from typing import Any

from datapipes.core.graph import registered, sources_first
from datapipes.core.pipe import Pipe
from datapipes.epoch import jobs, shares
from datapipes.epoch.comparing import Board
from datapipes.epoch.jobs import Job
from datapipes.epoch.seeds import Seeds, draw, mix, next_stamp
from datapipes.epoch.upstream import NOBODY, RANKS, Counter, Upstream, upstream_of
from datapipes.epoch.value import Epoch, StageEpoch


class WholePass:
    """What all stages of one pass share. It outlives the pass, and so holds no pipe or data."""

    seed: int | None = None  # for the pipes that are built within it, drawn when one needs it
    board: Any = None  # see `datapipes.epoch.comparing`
    has_ended = is_resumed = False
    is_wrapped = False  # code of the user's stands between it and the loop

    def __init__(self, root: Pipe) -> None:
        self._root, self.upstream = weakref.ref(root), upstream_of(root)
        self.stamp = next_stamp()
        self.plan: dict[int, Any] = {}  # see `datapipes.epoch.shares`
        self.undivided: set[int] = set()  # the ids of pipes that workers may all yield alike
        self._numbers: dict[int, int] = {}
        # What a resumed pass restores as it reaches each pipe. One that it never reaches is left.
        self.to_restore: dict[Counter, Any] = {}

    def root_or(self, pipe: Pipe) -> Pipe:
        """The pipe that the loop reads. A branch's pass may outlive that."""
        return pipe if (root := self._root()) is None else root

    def prepare(self, root: Pipe, epoch: Epoch) -> None:
        job, turn = epoch.job, jobs.turn
        if self.upstream.seeds_users_code and self.given_seed() is None:
            self.base_seed(epoch)  # now, and not on a thread that races with the loop's own draws
        divided = self.upstream.divided_in(job, partly=True)
        self.plan = (
            shares.plan_for_few_files(root, job)
            if job.is_shared and divided and not (epoch.old or self.is_wrapped)
            else {}
        )
        if job.in_worker and turn is not None and turn.board is not None:
            self.board = turn.board
            if turn.root is root and job.worker.total > 1:
                self.undivided = {id(pipe) for pipe, _ in shares.undivided(root)}
        elif job.has_ranks and (divided or job.all_ranks_read) and jobs.neighbours():
            self.board = Board()

    def number_of(self, pipe: Pipe) -> int:
        """Its place in the pipeline, or 255 for a pipe that is built within that."""
        if not self._numbers:
            pipes = sources_first([self.root_or(pipe)])
            self._numbers = {id(each): at for at, (each, _) in enumerate(pipes)}
        return self._numbers.get(id(pipe), 255)

    def read(self, counter: Counter) -> Any:
        return self.to_restore[counter] if counter in self.to_restore else counter.read()

    def given_seed(self) -> int | None:
        """The first that the user has given to a random stage."""
        return next((each.seed for each in self.upstream.random if each.seed is not None), None)

    def base_seed(self, epoch: Epoch) -> int:
        if epoch.refill is not None and epoch.refill.seed is not None:
            return epoch.refill.seed
        if self.seed is None:
            self.seed = _common_seed(epoch.job)
        if self.seed is None:
            self.seed = draw()
        return self.seed


def tell(root: Pipe, epoch: int) -> None:
    """Makes the next pass that of `epoch`, also in the loaders that the pipeline reads."""
    for seeds in upstream_of(root).seeds:
        seeds.tell(epoch)
    for pipe, _ in sources_first([root]):
        for inner in pipe._pipes_within():
            tell(inner, epoch)


def open_epoch(pipe: Pipe) -> Epoch:
    """For a pass that a loop or a loader begins. The next one will be another epoch."""
    job, upstream = jobs.current(), upstream_of(pipe)
    if job.in_worker and jobs.turn is None:  # its parent has not imported datapipes
        jobs.turn = jobs.Turn(Job(job.rank, has_ranks=job.has_ranks), 0, 0)
    counts = [_count(seeds, job) for seeds in upstream.random or upstream.seeds]
    shared = upstream.open_junctions()
    alike = RANKS if job.all_ranks_read and job.has_ranks else NOBODY
    epoch = Epoch(job, *max(counts), {}, is_tangled=bool(shared), alike=alike)
    if job.in_worker and jobs.turn is not None:
        epoch = epoch.lap(_opened_before(upstream, jobs.turn.opened))
    for junction in shared:
        junction.expect(upstream)
    # Whether a junction's source has a new epoch shows only when the branch joins a pass.
    later = {seeds for each in shared for seeds in each.upstream().seeds}
    claim(epoch, pipe, [seeds for seeds in upstream.seeds if seeds not in later])
    return epoch


def claim(epoch: Epoch, root: Pipe, wanted: list[Seeds] | tuple[Seeds, ...]) -> None:
    """Gives each of these stages its next epoch, unless it has one."""
    job, random = epoch.job, upstream_of(root).random
    for seeds in reversed([each for each in wanted if each not in epoch.stages]):
        number, told = _count(seeds, job)
        if seeds.seed is not None or seeds not in random:
            stage = StageEpoch(seeds.seed or 0, number, number == told)
        else:
            place = random.index(seeds), number, _built_before(root, seeds, job)
            stage = StageEpoch(_unseeded(seeds, job, place), 0, number == told)
        epoch.stages[seeds] = stage
        if not job.in_worker:  # there the parent counts
            seeds.number += 1


def open_within(outer: Epoch, whole: WholePass, pipe: Pipe, opened: dict[object, int]) -> Epoch:
    """For a pass that code within `outer` begins. `opened` counts those of that code."""
    upstream, job, laps = upstream_of(pipe), outer.job, len(outer.laps)
    stages = dict(outer.stages)
    for index, seeds in enumerate(upstream.random):
        is_new = seeds.stamp > whole.stamp
        if seeds in whole.upstream.random and not is_new:
            claim(outer, whole.root_or(pipe), [seeds])
            stages[seeds] = outer.stages[seeds]
            continue
        # A pipe that was built or set for this pass is as its code says. Others follow the epoch.
        number, told = _count(seeds, job) if is_new else (outer.number, outer.told)
        if seeds.seed is not None:
            stages[seeds] = StageEpoch(seeds.seed, number, number == told, laps * is_new)
        else:
            count = opened[None] = opened.get(None, 0) + 1
            seed = mix(whole.base_seed(outer), outer.number, outer.real_laps, number, index, count)
            stages[seeds] = StageEpoch(seed, 0, outer.number == outer.told, laps)
    if outer.old is not None:
        outer.old.meet(pipe)
    return outer._replace(stages=stages, deal=None).lap(_opened_before(upstream, opened))


def note_opened(upstream: Upstream, opened: dict[object, int] | None, lap: int) -> None:
    """In `opened`, or with None among the passes that this worker has opened."""
    if opened is None:
        opened = {} if jobs.turn is None else jobs.turn.opened
    opened.update(dict.fromkeys(_identities(upstream), lap + 1))


def _opened_before(upstream: Upstream, opened: dict[object, int]) -> int:
    lap = max(opened.get(each, 0) for each in _identities(upstream))
    note_opened(upstream, opened, lap)
    return lap


def _identities(upstream: Upstream) -> list[object]:
    return [(x, getattr(x, "stamp", 0)) for x in upstream.direct or upstream.seeds]


def _count(seeds: Seeds, job: Job) -> tuple[int, int]:
    """The stage's next epoch, and the last that it was told."""
    if (turn := jobs.turn) is None or not job.in_worker:
        return seeds.number, seeds.told
    if seeds.since is None:  # the parent does not know of it
        return seeds.number + turn.number, turn.told
    return seeds.number + turn.number - seeds.since, seeds.told


def _common_seed(job: Job) -> int | None:
    if job.has_ranks:  # they share no random state, and asking would hang if one did not iterate
        return 0 if job.is_prepared else job.initial_seed
    if job.is_prepared:  # the Trainer resumes by running an epoch again
        return job.initial_seed
    return jobs.base_seed() if job.in_worker else None


def _unseeded(seeds: Seeds, job: Job, place: tuple[int, int, object]) -> int:
    if (common := _common_seed(job)) is not None:
        return mix(common, *place)
    if seeds.drawn is None or not seeds.keeps_drawn:
        seeds.drawn = draw()
    seeds.keeps_drawn = was_told = seeds.since is not None
    return mix(seeds.drawn, place[1]) if was_told else seeds.drawn


def _built_before(root: Pipe, seeds: Seeds, job: Job) -> object:
    """Tells apart pipelines that a worker builds, by a count that all workers have alike."""
    if jobs.turn is None or not job.in_worker or seeds.since is not None:
        return None
    opened, shape = jobs.turn.opened, registered(root).shape
    opened[shape] = opened.get(shape, 0) + 1
    return opened[shape], None if job.has_ranks or job.is_prepared else shape
