"""What the readers of one epoch repeated and missed together, from each one's census."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from _native.adapters.census import MOST_KEPT
from instrument.diagnosis import thresholds
from instrument.reading.tallies import Counted


class Pooled(NamedTuple):
    """Of the digests that every reader would have kept."""

    items: int  # of the whole pass
    padding: float  # how many of them a sampler may add, to make ranks and batches even
    times: Counter[int]
    repeated_within: int  # by a reader itself

    @classmethod
    def of(cls, readers: Sequence[Counted]) -> Pooled:
        all_times = [each.times for each in readers]
        limit = min((max(each) for each in all_times if len(each) >= MOST_KEPT), default=1 << 63)
        times, within = Counter[int](), 0
        for each in all_times:
            own = {digest: count for digest, count in each.items() if digest <= limit}
            times.update(own)
            within += sum(own.values()) - len(own)
        items = sum(each.items for each in readers)
        batches = sum(each.items / max(1, each.batches) for each in readers)
        return cls(items, batches + thresholds.PADDING * items, times, within)

    @property
    def distinct(self) -> float:
        return self.items * len(self.times) / max(1, self.times.total())

    @property
    def overlaps(self) -> bool:
        """Readers repeat each other, and none repeats itself, as it would with replacement."""
        repeated = self.times.total() - len(self.times)
        return (
            not self.repeated_within
            and repeated >= thresholds.FEWEST_REPEATED
            and self.items - self.distinct > self.padding
        )

    @property
    def is_even(self) -> bool:
        """Nearly all came equally often. That is a design, such as repeated augmentation."""
        usual, count = next(iter(Counter(self.times.values()).most_common()), (0, 0))
        return usual > 1 and count >= thresholds.NEARLY_ALL * len(self.times)


def missed_indices(ranks: Sequence[Counted]) -> float | None:
    """The share of a dataset that ranks which divide it have missed, if that is a fault."""
    pooled = Pooled.of(ranks)
    declared = max(each.divided for each in ranks)
    size = declared or 1 + max(each.highest for each in ranks)
    divide_it = abs(pooled.items - size) <= pooled.padding
    if not divide_it or not pooled.overlaps or (pooled.is_even and not declared):
        return None
    return max(0.0, 1 - pooled.distinct / size)


def repeated_samples(readers: Sequence[Counted]) -> float | None:
    """The share of repeats among the samples, unless the data's own duplicates could explain it."""
    pooled = Pooled.of(readers)
    share = 1 - pooled.distinct / max(1, pooled.items)
    return share if pooled.overlaps and share > thresholds.MOST_DUPLICATES else None


def are_twins(readers: Sequence[Counted]) -> bool:
    """Groups of ranks read the same, and the groups divide the samples: a model is divided too."""
    groups = {each.opening: each for each in readers}
    return 1 < len(groups) < len(readers) and not Pooled.of(list(groups.values())).overlaps
