"""What a pipe remembers between passes: its seed, and which epoch comes next."""

from __future__ import annotations

import itertools
import sys
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from _native.stages.stage import enclosing
from datapipes.core import arguments
from datapipes.core.pipe import Pipe, stage_of
from datapipes.epoch import jobs
from instrument.stage import digest

next_stamp = itertools.count().__next__
repeatable: ContextVar[Callable[[], int] | None] = ContextVar("repeatable", default=None)


class Seeds:
    """A random pipe keeps one as `_seeds`. Only the opening of a pass reads it and counts on."""

    def __init__(self, seed: int | None = None) -> None:
        self.stamp = next_stamp()  # tells whether the code within a pass has made or set this
        self.restart(seed)

    def restart(self, seed: int | None) -> None:
        self.seed = None if seed is None else arguments.count("seed", seed, least=None)
        self.drawn: int | None = None  # the latest seed from a global generator
        self.tell(0)
        self.keeps_drawn = False
        self.since: int | None = None  # in a worker, the loader's epoch for which `number` stands

    def tell(self, epoch: int) -> None:
        self.number = self.told = epoch
        self.keeps_drawn = True
        self.since = 0 if jobs.turn is None else jobs.turn.number
        if enclosing.get() is not None:
            self.stamp = next_stamp()

    @property
    def is_told(self) -> bool:
        """Has `set_epoch` been called since the last pass began?"""
        return self.since is not None and self.number == self.told

    def to_state(self) -> list[Any]:
        return [self.number, self.told, self.drawn, self.since is not None]

    def load(self, state: list[Any]) -> None:
        self.number, self.told, self.drawn, self.keeps_drawn = state
        self.since = 0 if self.keeps_drawn else None

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"stamp": -1}


def own_seeds(pipe: Pipe) -> Seeds | None:
    seeds = vars(pipe).get("_seeds")
    return seeds if type(seeds) is Seeds else None


def seeds_of(pipe: Pipe) -> Seeds:
    stage = stage_of(pipe)
    if (seeds := own_seeds(pipe) or stage.seeds) is None:
        seeds = stage.seeds = Seeds()
    return seeds


def mix(*words: object) -> int:
    return int(digest(*words, size=8), 16)


def draw() -> int:
    """For a stage with no seed. A loader that resumes by replay must get the same again."""
    return (repeatable.get() or draw_anew)()


def draw_anew() -> int:
    """From the generator that `torch.manual_seed` sets, or without torch from Python's."""
    if (torch := sys.modules.get("torch")) is not None:
        return int(torch.empty((), dtype=torch.int64, device="cpu").random_())
    import random

    return random.getrandbits(63)
