"""Digests of the first samples that a worker or a rank yields. None of the samples' code runs."""

from __future__ import annotations

import itertools
import math
import sys
import time
from collections.abc import Iterable
from typing import Any

from _native.stages import running, tallies
from _native.system.errors import pass_on_interrupt
from instrument.adapters.stages import attributes
from instrument.reading.tallies import MOST_SAMPLES, SAMPLES, Samples
from instrument.stage import Stage, digest

MOST_VALUES = 256  # of one array, text or container
MOST_MEMBERS = 16  # of a container of anything but numbers
DEEPEST = 4
ENOUGH_NS = 10_000_000  # of CPU time
_NUMBERS = (int, float, bool, type(None))


class Unknown(Exception):
    """Two such values may differ in a way that cannot be seen."""


class Digests:
    """Of the first pass that is recorded: another one may be divided differently."""

    def __init__(self, stage: Stage, pass_id: int = 0) -> None:
        self.found, self.spent_ns = Samples(pass_id, []), 0
        self.wants_more = not tallies.get(stage, SAMPLES)

    def add(self, stage: Stage, samples: Iterable[object]) -> None:
        began, digests = time.thread_time_ns(), self.found.digests
        try:
            for sample in itertools.islice(samples, MOST_SAMPLES - len(digests)):
                digests.append(int(digest(ascii(_outline(sample, DEEPEST)), size=5), 16))
        except (Unknown, RuntimeError, ValueError) as error:
            pass_on_interrupt(error)
            self.wants_more = False
        tallies.put(stage, SAMPLES, self.found.numbers())
        self.spent_ns += (ns := time.thread_time_ns() - began)
        running.add(stage, overhead_ns=ns)
        self.wants_more &= len(digests) < MOST_SAMPLES and self.spent_ns < ENOUGH_NS


def _outline(value: Any, depth: int) -> object:
    """Plain values that are equal for equal samples, and seldom for others."""
    kind = type(value)
    if kind in _NUMBERS:
        return value
    if kind in (str, bytes):
        return len(value), value[-64:], value[:: 1 + len(value) // (4 * MOST_VALUES)]
    if kind is getattr(sys.modules.get("torch"), "Tensor", None) and value.is_cpu:
        with sys.modules["torch"]._C.DisableTorchFunction():
            return _thinned(value.detach()).tolist()
    if kind.__module__ == "numpy" and hasattr(kind, "dtype") and not value.dtype.hasobject:
        return _thinned(value).tolist()
    if depth and issubclass(kind, list | tuple):
        base: Any = list if issubclass(kind, list) else tuple
        members = list(itertools.islice(base.__iter__(value), MOST_VALUES))
        if all(type(each) in _NUMBERS for each in members):
            return members
        return [_outline(each, depth - 1) for each in members[:MOST_MEMBERS]]
    if depth and issubclass(kind, dict):
        return _outline(list(itertools.islice(dict.values(value), MOST_MEMBERS)), depth)
    if depth and hasattr(kind, "__dataclass_fields__") and attributes(value):
        return _outline(attributes(value), depth)
    raise Unknown


def _thinned(array: Any) -> Any:
    """A view, with the longest axes thinned most."""
    shape, steps = array.shape, [1] * array.ndim
    while (
        math.prod(sizes := [-(-n // step) for n, step in zip(shape, steps, strict=True)])
        > MOST_VALUES
    ):
        steps[sizes.index(max(sizes))] *= 2
    return (
        array[tuple(slice(None, None, step) for step in steps)]
        if max(steps, default=1) > 1
        else array
    )
