"""What each batch is made of: a sampler's indices, or the items of a pipe's head."""

from __future__ import annotations

import math
import operator
import sys
from collections.abc import Callable, Iterator
from typing import Any

from datapipes.loading import seeding
from datapipes.loading.recording import Steps
from datapipes.loading.safety import Look

# These draw only for their first index, or from a generator of their own, and change nothing.
_PLAIN = ("SequentialSampler", "RandomSampler", "SubsetRandomSampler", "WeightedRandomSampler")
_MAKERS = ("torch.utils.data.", "datapipes.loading.")


def _is(sampler: Any, *names: str) -> bool:
    return type(sampler).__name__ in names and type(sampler).__module__.startswith(_MAKERS)


class Source:
    """`subject` is what reading ahead may disturb, if there is such a thing."""

    subject: Any = None
    length: float = math.inf

    def take(self, steps: Steps) -> Any:
        raise NotImplementedError

    def take_ahead(self, steps: Steps) -> tuple[Any, str | None]:
        """With the reason why that must not be done again, if there is one."""
        if self.subject is None:
            return self.take(steps), None
        before, saved = Look(self.subject), seeding.Saved()
        indices = self.take(steps)
        if saved.moved():
            return (
                indices,
                "the sampler draws from a global generator as it goes, and no seed is given",
            )
        return indices, Look(self.subject).against_workers(before)

    def number_of(self, indices: Any) -> int:
        """Goes into the batch's seed."""
        return 0

    def mark(self) -> Any:
        return None

    def go_back_to(self, mark: Any) -> None:
        """Undoes what reading ahead has done to later epochs."""


class Indices(Source):
    """With a `seed`, the sampler has random numbers of its own."""

    def __init__(self, sampler: Any, is_batched: bool, seed: int | None) -> None:
        inner = sampler.sampler if _is(sampler, "BatchSampler") else sampler
        is_plain = _is(inner, *_PLAIN, "DistributedSampler") or type(inner) in (list, tuple, range)
        self.subject, self._is_batched = None if is_plain else sampler, is_batched
        self._generator: Any = getattr(inner, "generator", None) if is_plain else None
        self._random = None if seed is None else seeding.Stream(seed)
        self._sampler, self._latest = sampler, None
        self._indices: Iterator[Any] = self._run(iter, sampler)

    @property
    def length(self) -> float:  # type: ignore[override]
        """Another sampler's `__len__` may be slow, or draw."""
        return math.inf if self.subject is not None else len(self._sampler)

    def _run(self, function: Callable[[Any], Any], value: Any) -> Any:
        return function(value) if self._random is None else self._random.run(function, value)

    def take(self, steps: Steps) -> Any:
        try:
            indices = steps.indices(Indices._next, self)
        finally:
            self._latest = self._generator and self._generator.get_state()
        if self.subject is None:
            self._random = None
            return indices
        return indices.copy() if type(indices) is list else indices  # it may fill that again

    def _next(self) -> Any:
        return self._run(next, self._indices)

    def number_of(self, indices: Any) -> int:
        """Ranks with other indices draw other numbers, and those with the same draw the same."""
        try:
            return operator.index(indices[0] if self._is_batched else indices)
        except (TypeError, IndexError):
            return 0

    def mark(self) -> Any:
        return self._latest

    def go_back_to(self, mark: Any) -> None:
        """torch's sampler draws once more at its end."""
        if mark is not None and sys.modules["torch"].equal(
            self._generator.get_state(), self._latest
        ):
            self._generator.set_state(mark)
