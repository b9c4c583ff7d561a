"""Whether plain numbers about workers show a fault. Where a healthy run could look so, no."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Sequence

from instrument.diagnosis import thresholds
from instrument.reading.tallies import Kept, LibraryThreads, Repeats, Room


def leaked(points: Sequence[int]) -> int:
    """The growth after the first quarter, if it is large and goes on to the end; or else 0."""
    last = len(points) - 1
    if len(points) < thresholds.FEWEST_MEMORY_POINTS:
        return 0
    places = thresholds.LEAK_MARKS
    marks = [points[round(last * place / places[-1])] for place in places]
    growth = marks[-1] - marks[0]
    rises = [after - before for before, after in itertools.pairwise(marks)]
    even = [growth * (b - a) / (places[-1] - places[0]) for a, b in itertools.pairwise(places)]
    steady = all(rise > thresholds.STEADY * ns for rise, ns in zip(rises, even, strict=True))
    return growth if steady and growth > thresholds.LEAKED_BYTES else 0


def is_nearly_full(room: Room, in_flight: float) -> bool:
    """`in_flight` is what the workers' batches take when all queues are full."""
    if room.free < thresholds.FULL * room.size:
        return True
    return room.free < min(thresholds.TIGHT * room.size, in_flight)


def is_oversubscribed(workers: Sequence[LibraryThreads], cores: float) -> bool:
    busy, own_ns, their_ns, no_core_ns = map(sum, zip(LibraryThreads(), *workers, strict=True))
    return (
        len(workers) + busy > cores
        and their_ns > thresholds.LIBRARY_AT_WORK * own_ns
        and no_core_ns > thresholds.CROWDED * (own_ns + their_ns)
    )


def in_common(one: Sequence[int], other: Sequence[int]) -> int:
    """How many samples both have; 0 if chance could explain it.

    Repeated labels and draws with replacement recur within each side as often as between them.
    """
    shared = len(set(one) & set(other))
    repeated = sum(count > 1 for each in (one, other) for count in Counter(each).values())
    identical = not repeated and shared == min(len(one), len(other)) >= thresholds.FEWEST_IDENTICAL
    beyond_chance = shared >= thresholds.FEWEST_IN_COMMON + thresholds.BEYOND_CHANCE * repeated
    return shared if identical or beyond_chance else 0


def repeats_itself(order: Repeats) -> bool:
    """The first epoch differs where the seed is set again after each one."""
    enough = max(2, min(order.passes, thresholds.FEWEST_ALIKE_EPOCHS), order.passes - 1)
    return bool(order.is_shuffled) and order.alike >= enough


def keeps_batches(kept: Kept, are_new: bool, trains: bool) -> bool:
    """Unless they `are_new`, as those of workers are, the dataset may have had them before."""
    if kept.watched < thresholds.FEWEST_WATCHED or kept.steps < thresholds.FEWEST_KEPT:
        return False
    if kept.living < thresholds.NEARLY_ALL * kept.watched:
        return False
    if kept.descriptors > thresholds.MANY_DESCRIPTORS * kept.most_descriptors > 0:
        return True
    has_grown = kept.grown > thresholds.MOSTLY * kept.size
    return trains and kept.size > thresholds.KEPT_BYTES and (are_new or has_grown)
