"""What each batch is made of: a sampler's indices, or the items of a pipe's head."""

from __future__ import annotations

import contextlib
import copy
import math
import operator
import sys
import zlib
from array import array
from collections.abc import Callable, Iterator
from itertools import islice
from typing import Any, NamedTuple

from datapipes.loading import orders, seeding
from datapipes.loading.recording import Steps
from datapipes.loading.safety import Look
from datapipes.resuming.accepting import how_to_accept
from datapipes.resuming.demand import ResumeError

# These draw only for their first index, or from a generator of their own, and change nothing.
_PLAIN = ("SequentialSampler", "RandomSampler", "SubsetRandomSampler", "WeightedRandomSampler")


class Source:
    """`subject` is what reading ahead may disturb, if there is such a thing."""

    subject: Any = None
    length: float = math.inf
    obstacle: str | None = None  # to reading it ahead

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

    def seed_of(self, seed: int, indices: Any) -> int:
        """For the batch that has just been taken."""
        return seed

    def mark(self) -> Any:
        """Where it stands."""

    def note_given(self, mark: Any) -> None:
        """The loop has come as far as that."""


class Taken(NamedTuple):
    """How far an epoch's indices have been taken."""

    calls: tuple[Any, ...] = ()  # what the sampler found at `iter()` and at its first index
    lead: int | None = None  # the indices that went before the batch size or the ranks changed
    batches: int = 0  # since then
    indices: int = 0  # with the lead
    digest: int = 0
    is_dealt: bool = False  # `lead` counts for all ranks, who have divided the rest anew
    is_checked: bool = True


class Indices(Source):
    """With a `seed`, the sampler has random numbers of its own."""

    def __init__(
        self, sampler: Any, is_batched: bool, seed: int | None, then: Taken | None, pads: bool
    ) -> None:
        inner = orders.inner_of(sampler)
        is_plain = orders.is_a(inner, *_PLAIN, "DistributedSampler")
        is_plain = is_plain or type(inner) in (list, tuple, range)
        self.subject, self._is_batched = None if is_plain else sampler, is_batched
        self._generator: Any = (
            vars(inner).get("generator") if orders.is_a(inner, "RandomSampler") else None
        )
        if self._generator is not None and (
            inner.replacement or len(inner) > len(inner.data_source)
        ):
            self._generator, self.obstacle = (
                None,
                "the sampler draws from your generator as it goes",
            )
        self._owed: tuple[Taken, Any, Any] | None = None
        self._random = None if seed is None else seeding.Stream(seed)
        self._sampler, self._inner, self._taken = sampler, inner, Taken()
        self._batches_before = 0
        self._length: float | None = None
        if then is None:
            self._indices: Iterator[Any] = self._run(iter, sampler)
        else:
            self._go_on(then, pads)

    @property
    def length(self) -> float:  # type: ignore[override]
        """Of what is left at the start. Another sampler's `__len__` may be slow, or draw."""
        if self._length is None:
            self._length = math.inf if self.subject is not None else len(self._sampler)
        return self._length - self._batches_before

    def _go_on(self, then: Taken, pads: bool) -> None:
        """Takes the same indices again, and drops them."""
        outer, order = seeding.Saved(), self._sampler
        calls = [*then.calls, None, None]
        if then.is_dealt:
            orders.restore(self._inner, then.calls[-1])
            order = orders.dealt_anew(order, then.lead or 0, pads)
            self._length = len(order)
        elif then.lead is not None:
            order = self._after(then.lead)
            if self.subject is None:
                self._length = orders.batches_of(self._sampler, len(self._inner) - then.lead)
        try:
            orders.restore(self._inner, calls[0])
            self._indices = self._run(iter, order)
            orders.restore(self._inner, calls[1])
            for _ in range(then.batches + (then.lead is not None and not then.is_dealt)):
                self._note(self._next())
        except StopIteration:
            pass
        finally:
            outer.restore()
        now = self._taken
        if then.is_checked and (now.indices, now.digest) != (then.indices, then.digest):
            raise ResumeError(
                "the sampler gives other indices than before the state was taken, so the rest of "
                "this epoch would lose some samples and repeat others. If it draws as it goes, "
                f"give the loader a seed. {how_to_accept('order')}"
            )
        self._batches_before = then.batches
        self._taken = now._replace(lead=then.lead, batches=then.batches, is_dealt=then.is_dealt)

    def _after(self, lead: int) -> Iterator[Any]:
        indices, batcher = iter(self._inner), copy.copy(self._sampler)
        yield list(islice(indices, lead))
        batcher.sampler = indices
        yield from batcher

    def _run(self, function: Callable[[Any], Any], value: Any) -> Any:
        if len(self._taken.calls) > 1:
            return function(value) if self._random is None else self._random.run(function, value)
        found, saved = orders.found_by(self._inner), seeding.Saved()
        try:
            return function(value) if self._random is None else self._random.run(function, value)
        finally:
            found["global"] = saved.before_moving()
            self._taken = self._taken._replace(calls=(*self._taken.calls, found))

    def take(self, steps: Steps) -> Any:
        generator, done = self._generator, self._taken.batches
        may_end = generator is not None and done and done - self._batches_before + 1 >= self.length
        before = generator.get_state() if may_end and self._owed is None else None
        try:
            indices = steps.indices(Indices._next, self)
            self._note(indices)
        except StopIteration:
            self._taken = self._taken._replace()  # a mark of its own
            raise
        finally:
            if before is not None and not before.equal(after := generator.get_state()):
                self._owed = self._taken, before, after
                generator.set_state(before)
        if self.subject is None:
            return indices
        return indices.copy() if type(indices) is list else indices  # it may fill that again

    def _next(self) -> Any:
        return self._run(next, self._indices)

    def _note(self, indices: Any) -> None:
        taken, count = self._taken, 1
        digest = taken.digest
        with contextlib.suppress(TypeError, OverflowError):  # other keys are only counted
            count = len(indices) if self._is_batched else 1
            digest = zlib.crc32(array("q", indices if self._is_batched else (indices,)), digest)
        self._taken = Taken(
            taken.calls,
            taken.lead,
            taken.batches + 1,
            taken.indices + count,
            digest,
            taken.is_dealt,
        )
        if self.subject is None:
            self._random = None

    def seed_of(self, seed: int, indices: Any) -> int:
        """Ranks with other indices draw other numbers, and those with the same draw the same."""
        try:
            first = operator.index(indices[0] if self._is_batched else indices)
        except (TypeError, IndexError):
            first = 0
        return hash((seed, self._taken.batches, first))

    def mark(self) -> Taken:
        return self._taken

    def note_given(self, mark: Any) -> None:
        """torch's sampler draws once more at its end, which waits until the loop is there."""
        if self._owed is not None and self._owed[0] is mark:
            (_, before, after), self._owed = self._owed, None
            if before.equal(self._generator.get_state()):
                self._generator.set_state(after)
            else:
                sys.modules["torch"].randperm(
                    len(self._inner.data_source), generator=self._generator
                )
