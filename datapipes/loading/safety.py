"""Whether workers would give what the loop's own process gives. None of the dataset's code runs."""

from __future__ import annotations

import collections
import contextlib
import io
import itertools
import operator
import os
import stat
import sys
from collections.abc import Mapping
from types import FunctionType
from typing import Any

from datapipes.core import peers
from datapipes.core.pipe import is_pipe
from datapipes.pools import children
from instrument.adapters.dataloader.bytecode import names_read
from instrument.adapters.dataloader.dataset_state import Container, state_of
from instrument.adapters.dataloader.randomness import digest_of
from instrument.adapters.stages import attributes
from instrument.base import locations

SHORT = 64  # of a longer container, only the length is looked at after each step
_CONTAINERS = (list, dict, set, collections.deque)
_NEED_THREADS = ("queue", "concurrent", "asyncio")  # which a fork leaves behind


def against_any_workers(context: Any) -> str | None:
    if context is None and sys.platform != "linux":
        return "forking is not safe on this system, and no multiprocessing_context was given"
    return children.against_starting_any()


def sockets() -> int:
    count = 0
    for name in os.listdir("/dev/fd") if os.path.isdir("/dev/fd") else ():
        with contextlib.suppress(OSError):  # the listing's own is closed by now
            count += stat.S_ISSOCK(os.fstat(int(name)).st_mode)
    return count


class Look:
    """A dataset at one moment."""

    def __init__(self, *subjects: object) -> None:
        self.state = state_of(*subjects)
        self._draws = {path: digest_of(each) for path, each in self.state.generators.items()}

    def held(self) -> str | None:
        """Something that two processes cannot share."""
        others = (path for path, value in self.state.objects.items() if _is_bound_here(value))
        path = next(itertools.chain(self.state.opened, others), None)
        return path and f"{path} is an open file, connection or iterator"

    def has_iterators(self) -> bool:
        return any(hasattr(type(each), "__next__") for each in self.state.objects.values())

    def against_a_fork(self) -> str | None:
        """Where nothing can be tried first, what might change as it is used counts too."""
        values = self.state.values.items()
        empty = (path for path, value in values if type(value) is Container and not value.size)
        path = next(itertools.chain(self.state.generators, empty), None)
        return self.held() or (path and f"{path} may change as the dataset is read")

    def changed_since(self, earlier: Look) -> str | None:
        drawn = [path for path, was in earlier._draws.items() if self._draws.get(path, was) != was]
        return next(iter(drawn + self.state.changed_since(earlier.state)), None)

    def against_workers(self, earlier: Look) -> str | None:
        path = self.changed_since(earlier)
        return self.held() or (path and f"{path} changes as the dataset is read")


def _is_bound_here(value: Any) -> bool:
    kind = type(value)
    if issubclass(kind, io.IOBase):
        is_standard = any(value is each for each in (sys.stdout, sys.stderr, sys.stdin))
        return kind.__module__ == "_io" and not (is_standard or value.closed or kind is io.BytesIO)
    is_an_iterator = hasattr(kind, "__next__") and not is_pipe(value)
    return is_an_iterator or str(kind.__module__).partition(".")[0] in _NEED_THREADS


class Watch:
    """Sees within microseconds that the loop has set or added something, so it can ask each step.

    It misses a write into a numpy array.
    """

    def __init__(self, look: Look) -> None:
        self._views: list[tuple[str, Any]] = []  # of values that must stay the same objects
        self._sized: list[tuple[str, Any]] = []
        self._tensors: list[tuple[str, Any]] = []
        self._globals: list[tuple[Mapping[str, Any], str]] = []
        for path, value in look.state.objects.items():
            self._add(path, value)
        self._values = [each for _, each in self._views]
        self._before = self._objects(), self._numbers()

    def _add(self, path: str, value: Any) -> None:
        kind = type(value)
        if kind in _CONTAINERS:
            self._sized.append((path, value))
            if len(value) <= SHORT and kind is not set:
                self._views.append((path, value.values() if kind is dict else value))
        elif peers.is_tensor(value):
            if kind.__name__ in ("Tensor", "Parameter") and not value.is_inference():
                self._tensors.append((path, value))
        elif kind is FunctionType:
            if locations.is_the_programs(value.__code__.co_filename):
                names = names_read(value.__code__).variables
                self._globals += [(value.__globals__, name) for name in names]
        elif not issubclass(kind, type | type(sys)) and (own := attributes(value)):
            self._views.append((path, own.values()))
            method = locations.python_function(getattr(kind, "__getitem__", None))
            if method is not None and locations.is_the_programs(method.__code__.co_filename):
                self._globals += [(vars(kind), name) for name in vars(kind) if name[:1] != "_"]

    def _objects(self) -> list[Any]:
        found = list(itertools.chain.from_iterable(self._values))
        return found + [names.get(name) for names, name in self._globals]

    def _numbers(self) -> list[int]:
        return [len(each) for _, each in self._sized] + [each._version for _, each in self._tensors]

    def change(self) -> str | None:
        (objects, numbers), now = self._before, self._objects()
        same_size = len(now) == len(objects) and self._numbers() == numbers
        if same_size and all(map(operator.is_, now, objects)):
            return None
        paths = [path for path, _ in self._sized + self._tensors]
        counted = zip(paths, self._numbers(), numbers, strict=True)
        paths = [p for p, view in self._views for _ in view] + [name for _, name in self._globals]
        changed = itertools.chain(
            (path for path, one, other in counted if one != other),
            (path for path, *pair in zip(paths, now, objects, strict=False) if not _is_same(*pair)),
        )
        found = next(changed, None)
        self._before = now, self._numbers()
        return found


def _is_same(one: Any, other: Any) -> bool:
    is_plain = type(one) is type(other) and type(one) in (int, float, str)
    return one is other or (is_plain and one == other)
