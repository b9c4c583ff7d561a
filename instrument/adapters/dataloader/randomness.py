"""Digests of the states in which a loader's random generators begin an epoch."""

from __future__ import annotations

import pickle
import random
import sys
import zlib
from typing import Any

from _native.stages import tallies
from instrument.reading.tallies import DRAWS, RANDOM, RANDOM_EPOCHS
from instrument.stage import Stage


def is_generator(value: object) -> bool:
    kind = type(value)
    return kind is random.Random or (kind.__module__, kind.__name__) in (
        ("numpy.random._generator", "Generator"),
        ("numpy.random.mtrand", "RandomState"),
        ("numpy.random", "Generator"),
        ("numpy.random", "RandomState"),
        ("torch._C", "Generator"),
    )


def digest_of(generator: Any) -> int:
    state: object
    if type(generator) is random.Random:
        state = generator.getstate()
    elif hasattr(generator, "manual_seed"):
        with sys.modules["torch"]._C.DisableTorchFunction():
            is_cpu = generator.device.type == "cpu"
            state = bytes(generator.get_state().tolist()) if is_cpu else None
    elif hasattr(generator, "bit_generator"):
        state = generator.bit_generator.state
    else:
        state = generator.get_state(legacy=False)
    data = pickle.dumps(state)
    return 1 + (zlib.crc32(data) << 16 ^ zlib.adler32(data))


def _shared_by_all_code() -> dict[str, Any]:
    found = {
        "random": vars(random).get("_inst"),
        "numpy.random": getattr(sys.modules.get("numpy.random.mtrand"), "_rand", None),
        "torch": getattr(sys.modules.get("torch"), "default_generator", None),
    }
    return {name: each for name, each in found.items() if is_generator(each)}


class RandomStates:
    """Over a pass's first two batches. `held` are the dataset's own generators.

    Only a generator that the second batch draws from counts: workers rightly share one that
    shuffles the shards before they are divided.
    """

    def __init__(
        self, stage: Stage, held: dict[str, Any], reseeds: bool, in_a_worker: bool
    ) -> None:
        self.stage, self.reseeds, self.in_a_worker = stage, reseeds, in_a_worker
        self.generators = _shared_by_all_code() | held
        self.states: list[dict[str, int]] = []

    def _now(self) -> dict[str, int]:
        return {name: digest_of(each) for name, each in self.generators.items()}

    def before_batch(self) -> None:
        """Only in the training process does other code draw between two batches."""
        self.states.append(self.states[-1] if self.states and self.in_a_worker else self._now())

    def after_batch(self) -> bool:
        """False once it needs no more."""
        self.states.append(self._now())
        if len(self.states) < 4:
            return True
        before, first, between, second = self.states
        for name in (name for name in self.generators if second[name] != between[name]):
            tally = (RANDOM if self.in_a_worker else DRAWS) + name
            epochs = [each for each in tallies.get(self.stage, tally) if each]
            # Code that sets seeds itself makes the first state moot, and may mean to repeat epochs.
            epochs = [first[name]] if self.reseeds else [*epochs, before[name]]
            tallies.put(self.stage, tally, (epochs + [0] * RANDOM_EPOCHS)[:RANDOM_EPOCHS])
        return False
