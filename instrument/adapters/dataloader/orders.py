"""The indices of a loader's epochs: whether their order repeats, and how often each comes."""

from __future__ import annotations

import sys
import weakref
from typing import Any

from _native.adapters.census import Census, Unknown
from _native.stages import tallies
from instrument.adapters.dataloader import intentions
from instrument.adapters.loop.gaps import count_of_gradients
from instrument.adapters.process import shares
from instrument.reading.tallies import INDICES, ORDER, Counted, Repeats
from instrument.stage import Stage

FEWEST_STEPS = 4  # a pass with fewer is a look at some batches, and no epoch
COMPARED_BATCHES = 8
COUNTED_EPOCHS = 2  # ranks that begin with one seed may drift apart during the first


class Epochs:
    """Those of one DataLoader object."""

    def __init__(self, loader: Any, begun: int) -> None:
        self.loader = weakref.ref(loader)
        self.begun = begun  # passes of any length, with those of earlier loaders of its stage
        self.count = 0
        self.unfinished: Order | None = None
        self.repeats, self.have_trained = Repeats(), False

    def add(self, order: int, trains: bool) -> Repeats:
        """Once a pass has trained, others are evaluations, which may have an epoch's order."""
        if trains and not self.have_trained:
            self.repeats, self.have_trained = Repeats(), True
        if trains == self.have_trained:
            self.repeats = self.repeats.after(order)
        return self.repeats


class Order:
    """One pass, as the training process takes it from the sampler."""

    def __init__(self, stage: Stage, loader: Any, epochs: Epochs) -> None:
        self.stage, self.epochs, self.number = weakref.ref(stage), epochs, epochs.count
        self.batches = self.steps = self.gradients = 0
        self.trains = self.is_compared = False
        self.opening: int | None = None  # a digest of the first batches' indices
        self.census = None if stage.definition["iterable"] else Census()
        self.is_counted = False
        if self.number < COUNTED_EPOCHS and shares.has_other_ranks():
            samplers = intentions.samplers_of(loader)
            shares.note(stage, intentions.declared_share(loader))
            self.is_counted = self.census is not None and not intentions.sampler_draws(samplers)
            self.divided = intentions.size_divided(samplers)

    def take(self, indices: Any, is_a_step: bool) -> bool:
        """`indices` is None at the sampler's end. False once it needs no more."""
        if indices is not None:
            self._count(indices)
        if self.opening is None and (indices is None or self.batches == COMPARED_BATCHES):
            self.opening = self.census.order if self.census else 0
        if is_a_step:
            self._step()
        if not self.is_compared and self.steps >= FEWEST_STEPS and self.opening is not None:
            self._compare(self.opening)
        if indices is None:
            self.store()
        return not self.is_compared or (self.is_counted and indices is not None)

    def _count(self, indices: Any) -> None:
        self.batches += 1
        try:
            if self.census is not None:
                self.census.add_indices(_as_list(indices))
        except (Unknown, OverflowError):
            self.census, self.is_counted = None, False

    def _step(self) -> None:
        self.steps += 1
        if self.steps in (1, FEWEST_STEPS) and (count := count_of_gradients()) is not None:
            self.trains, self.gradients = self.steps > 1 and count() != self.gradients, count()
        self.epochs.count += self.steps == FEWEST_STEPS

    def _compare(self, order: int) -> None:
        self.is_compared, epochs = True, self.epochs
        if epochs.add(order, self.trains).alike == 2:
            epochs.repeats = epochs.repeats._replace(is_shuffled=self._is_shuffled())
        if (stage := self.stage()) is not None:
            tallies.put(stage, ORDER, epochs.repeats)

    def _is_shuffled(self) -> bool:
        loader, census = self.epochs.loader(), self.census
        if loader is None or census is None or not census.descents:
            return False
        samplers = intentions.samplers_of(loader)
        # Another batch sampler may shuffle only whole batches, and a few of those agree by chance.
        is_torchs = type(samplers[0]).__name__ == "BatchSampler"
        is_long = (census.count if is_torchs else self.batches) >= COMPARED_BATCHES
        return is_long and intentions.sampler_shuffles(samplers)

    def store(self) -> None:
        stage, found = self.stage(), self.census
        if self.is_counted and stage and found and self.steps >= FEWEST_STEPS:
            counted = Counted(
                found.count,
                self.batches,
                self.opening or 0,
                found.highest,
                self.divided,
                found.kept(),
            )
            tallies.put(stage, f"{INDICES}{self.number}", counted.numbers())


def _as_list(indices: Any) -> list[Any]:
    kind, torch, numpy = type(indices), sys.modules["torch"], sys.modules.get("numpy")
    if kind is list:
        return indices  # type: ignore[no-any-return]
    if kind is torch.Tensor and indices.is_cpu:
        with torch._C.DisableTorchFunction():
            return list(indices.reshape(-1).tolist())
    if numpy is not None and kind is numpy.ndarray:
        return list(indices.reshape(-1).tolist())
    return [indices]
