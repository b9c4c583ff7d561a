"""Seeds the global generators of a worker process for each item."""

from __future__ import annotations

import functools
import hashlib
import random
import struct
from collections.abc import Callable
from types import ModuleType

from instrument.base.import_hooks import when_imported

# Each library has a seed of its own, as all three have the same algorithm.
_SEEDS = struct.Struct("<QQII")
_Seeds = tuple[int, ...]
_seeders: list[Callable[[_Seeds], object]] = [lambda seeds: random.seed(seeds[0])]
_current: _Seeds = ()


def seed_item(seed: int, position: int) -> None:
    """A library that the item's call imports is seeded as it loads, and so draws the same."""
    global _current
    text = b"%d %d" % (seed, position)
    _current = _SEEDS.unpack(hashlib.blake2b(text, digest_size=_SEEDS.size).digest())
    for seeder in _seeders:
        seeder(_current)
    _watch_imports()


@functools.cache
def _watch_imports() -> None:
    when_imported("numpy.random", _add_numpy)
    when_imported("torch", _add_torch)


def _add_numpy(numpy: ModuleType) -> None:
    _add(lambda seeds: numpy.seed(seeds[2:]))


def _add_torch(torch: ModuleType) -> None:
    # `torch.manual_seed` also goes through every kind of device, which takes far longer.
    _add(lambda seeds: torch.default_generator.manual_seed(seeds[1]))


def _add(seeder: Callable[[_Seeds], object]) -> None:
    seeder(_current)
    _seeders.append(seeder)
