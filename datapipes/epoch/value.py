"""The value that says which epoch and share a pass is. Each stage hands it to its inputs."""

from __future__ import annotations

from typing import Any, NamedTuple

from datapipes.epoch.jobs import Job
from datapipes.epoch.seeds import Seeds, mix
from datapipes.epoch.upstream import NOBODY, RANKS, WORKERS, Levels, Upstream
from instrument.base.topology import Share

# One of several passes within an epoch: its number, and their count or one of these.
Lap = tuple[int, int]
ENDLESS, UNKNOWN = 0, -1
FIRST: Lap = (0, UNKNOWN)  # the only pass, as far as anybody can tell


class ShardingError(RuntimeError, ValueError):
    """Samples would be lost or repeated. The message names the cause and the fix."""


class StageEpoch(NamedTuple):
    """What one random stage draws from. Stages count apart, as pipelines may share some."""

    seed: int
    number: int
    is_agreed: bool  # every rank has this number, however many passes each has made
    skipped_laps: int = 0  # those that had begun before the stage was made


class Deal(NamedTuple):
    """One item of every `share.total`, on its way from a sharding filter towards the source."""

    share: Share
    levels: Levels
    salt: int = 0
    offset: int = 0  # the items of other inputs and laps, so that the left-over ones go round
    rotates: bool = False  # a shuffle follows, so the share must not follow the source's order

    def pick(self, block: int, is_full: bool) -> int:
        """Which item of a block. The last is not rotated, so that `len()` holds in every epoch."""
        turn = 0
        if is_full and self.rotates:
            spread = (self.salt + block) * 0x9E3779B97F4A7C15 % (1 << 64)
            turn = (spread ^ spread >> 29) * 0xBF58476D1CE4E5B9 % (1 << 64) >> 32
        return (self.share.number - self.offset - turn) % self.share.total


class Refill(NamedTuple):
    """A resumed cache is filled as in an earlier epoch, apart from the rest of its pipeline."""

    cache: Upstream
    seed: int | None  # of that whole pass
    passes: dict[Any, Any]  # its own, by junction


class Epoch(NamedTuple):
    job: Job
    number: int  # how many passes this rank has made, or counted on from `told`
    told: int  # by the last `set_epoch`, which all ranks have heard
    stages: dict[Seeds, StageEpoch]
    laps: tuple[Lap, ...] = ()
    side: tuple[int, ...] = ()  # which path it is, to a pipe that is read twice
    is_tangled: bool = False  # other paths must find the same pass here, in a cycle or not
    deal: Deal | None = None
    alike: Levels = NOBODY  # whose streams must be the same here, to be divided later
    comparison: object = None  # what those streams are compared under
    is_split: bool = False  # they are readers of one file
    is_cached: bool = False  # a cache follows, which keeps this epoch's share for good
    refill: Refill | None = None
    within: Levels = NOBODY  # divided by the pipeline whose code has built this one
    old: Any = None  # see `datapipes.resuming.migration`

    def lap(self, number: int, count: int = UNKNOWN) -> Epoch:
        return self._replace(laps=(*self.laps, (number, UNKNOWN if self.is_tangled else count)))

    @property
    def real_laps(self) -> tuple[Lap, ...]:
        return tuple(lap for lap in self.laps if lap != FIRST)

    def counted(self, number: int, skipped_laps: int = 0) -> int:
        """`number` with the laps: `cycle(3)` makes its epoch 1 of the passes 3, 4 and 5."""
        for lap, count in self.laps[skipped_laps:]:
            if count != UNKNOWN:
                number = number * (count or 1 << 32) + lap
            elif lap:
                number = mix(number, lap)
        return number

    def seed(self, seeds: Seeds, divided: Levels, is_read_twice: bool) -> int:
        """A random stage's seed. `divided` says among whom its input has been divided."""
        if self.old is not None:
            return int(self.old.seed(seeds, self))
        stage = self.stages[seeds]
        self.require_agreement(stage)
        number = self.counted(stage.number, stage.skipped_laps)
        seed = mix(stage.seed, number, 0) if number else stage.seed
        own = (divided | self.within | (self.deal.levels if self.deal else NOBODY)) - self.alike
        rank = self.job.rank.number if own & RANKS else 0
        worker = self.job.worker.number if own & WORKERS else 0
        side = self.side if is_read_twice and any(self.side) else ()
        return mix(seed, rank, worker, side) if rank or worker or side else seed

    def to_state(self, random: tuple[Seeds, ...]) -> dict[str, Any]:
        """What the opener has decided. The stages work out the rest again."""
        stages = [self.stages.get(seeds) for seeds in random]
        return {"number": self.number, "told": self.told, "laps": self.laps, "stages": stages}

    def as_in(self, state: dict[str, Any], random: tuple[Seeds, ...]) -> Epoch:
        pairs = zip(random, state["stages"], strict=True)
        return self._replace(
            number=state["number"],
            told=state["told"],
            laps=tuple(map(tuple, state["laps"])),
            stages=self.stages | {seeds: StageEpoch(*stage) for seeds, stage in pairs if stage},
        )

    def require_agreement(self, stage: StageEpoch) -> None:
        if self.alike and self.is_cached:
            raise ShardingError(
                "in_memory_cache would keep an order that decides each worker's and rank's share, "
                "and they may fill their caches in different epochs. Shuffle after the cache."
            )
        if self.alike & RANKS and not stage.is_agreed:
            raise ShardingError(
                "ranks divide what a random stage makes here, so they must all be in the same "
                "epoch, and this rank cannot tell whether the others made its last pass too. Call "
                "pipe.set_epoch(epoch) before each pass, or put sharding_filter() right after the "
                "shuffle."
            )
