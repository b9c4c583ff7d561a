"""A random generator whose position is one number."""

from __future__ import annotations

from random import Random

from _native.pipes.restart_points import CountedBits

_AT_ONCE = 1 << 14


def skip(random: Random, words: int) -> Random:
    """`random`, after it has drawn that many 32-bit words. Each takes a few nanoseconds."""
    for done in range(0, words, _AT_ONCE):
        random.getrandbits(32 * min(_AT_ONCE, words - done))
    return random


def counting(random: Random, words: int) -> tuple[Random, CountedBits]:
    """A generator for `sample` and `randrange` that goes on after `words`, and its count."""
    front, bits = Random(0), CountedBits(skip(random, words).getrandbits, words)
    front.getrandbits = bits  # type: ignore[method-assign]
    return front, bits
