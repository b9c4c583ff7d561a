"""Whether workers would give what the loop's own process gives. None of the dataset's code runs."""

from __future__ import annotations

import collections
import ctypes
import io
import itertools
import operator
import sys
from collections.abc import Mapping
from types import CellType, FunctionType, MemberDescriptorType, ModuleType
from typing import Any

from datapipes.core import peers
from datapipes.core.pipe import is_pipe
from datapipes.pools import children
from instrument.adapters.dataloader.bytecode import names_read
from instrument.adapters.dataloader.dataset_state import Container, state_of
from instrument.adapters.dataloader.randomness import digest_of
from instrument.adapters.stages import attributes
from instrument.base import locations

MOST_WATCHED = 1024  # members of containers; beyond that only lengths are looked at after each step
FIRST_BYTES = 256  # of an array
_CONTAINERS = (list, dict, set, collections.deque)
_NEED_THREADS = ("queue", "concurrent", "asyncio")  # which a fork leaves behind


def against_any_workers(context: Any) -> str | None:
    if context is None and sys.platform != "linux":
        return "forking is not safe on this system, and no multiprocessing_context was given"
    return children.against_starting_any()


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
        drawn = [path for path, now in self._draws.items() if earlier._draws.get(path) != now]
        return next(iter(drawn + self.state.changed_since(earlier.state)), None)

    def has_drawn(self) -> bool:
        """One of its generators, since this look."""
        return any(digest_of(e) != self._draws[path] for path, e in self.state.generators.items())

    def counted_since(self, earlier: Look) -> str | None:
        """A number that is new has had a default until now."""
        numbers = (path for path, value in self.state.values.items() if type(value) in (int, float))
        return next((path for path in numbers if path not in earlier.state.values), None)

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
    """Sees within microseconds that something has been set or added, so it can ask each step."""

    def __init__(self, look: Look) -> None:
        self._views: list[tuple[str, Any]] = []  # of values that must stay the same objects
        self._sized: list[tuple[str, Any]] = []
        self._tensors: list[tuple[str, Any]] = []
        self._globals: list[tuple[Mapping[str, Any], str]] = []
        self._arrays: list[tuple[str, Any]] = []
        self._fields: list[tuple[Any, str]] = []  # cells and slots
        self._room = MOST_WATCHED
        for path, value in look.state.objects.items():
            self._add(path, value)
        self._values = [each for _, each in self._views]
        self._before = self._objects(), self._numbers()

    def _add(self, path: str, value: Any) -> None:
        kind = type(value)
        if kind in _CONTAINERS:
            self._sized.append((path, value))
            if len(value) <= self._room and kind is not set:
                self._room -= len(value)
                self._views.append((path, value.values() if kind is dict else value))
        elif peers.is_tensor(value):
            if kind.__name__ in ("Tensor", "Parameter") and not value.is_inference():
                self._tensors.append((path, value))
        elif peers.is_instance(value, "numpy", "ndarray"):
            if kind.__name__ == "ndarray" and value.flags.owndata and not value.dtype.hasobject:
                self._arrays.append((path, value))
        elif kind is FunctionType:
            if locations.is_the_programs(value.__code__.co_filename):
                names = names_read(value.__code__).variables
                self._globals += [(value.__globals__, name) for name in names]
                self._fields += [(cell, "cell_contents") for cell in value.__closure__ or ()]
        elif issubclass(kind, type | ModuleType):
            module = value if kind is ModuleType else sys.modules.get(value.__module__)
            file = getattr(module, "__dict__", {}).get("__file__")
            if module is sys.modules["__main__"] or (file and locations.is_the_programs(file)):
                self._globals += [(vars(value), name) for name in vars(value) if name[:1] != "_"]
        else:
            members = (vars(base).items() for base in kind.__mro__ if "__slots__" in vars(base))
            slots = (n for each in members for n, m in each if type(m) is MemberDescriptorType)
            self._fields += [(value, name) for name in slots]
            self._views += [(path, own.values())] if (own := attributes(value)) else []
            method = locations.python_function(getattr(kind, "__getitem__", None))
            if method is not None and locations.is_the_programs(method.__code__.co_filename):
                self._globals += [(vars(kind), name) for name in vars(kind) if name[:1] != "_"]

    def _objects(self) -> list[Any]:
        found = list(itertools.chain.from_iterable(self._values))
        found += [names.get(name) for names, name in self._globals]
        return found + [_field(*each) for each in self._fields]

    def _numbers(self) -> list[Any]:
        found: list[Any] = [len(each) for _, each in self._sized]
        found += [(each._version, _first_bytes(each)) for _, each in self._tensors]
        return found + [
            e.flat[: FIRST_BYTES // (e.itemsize or 1)].tobytes() for _, e in self._arrays
        ]

    def change(self) -> str | None:
        (objects, numbers), now = self._before, self._objects()
        same_size = len(now) == len(objects) and self._numbers() == numbers
        if same_size and all(map(operator.is_, now, objects)):
            return None
        paths = [path for path, _ in self._sized + self._tensors + self._arrays]
        counted = zip(paths, self._numbers(), numbers, strict=True)
        paths = [p for p, view in self._views for _ in view] + [name for _, name in self._globals]
        paths += ["a variable" if type(of) is CellType else name for of, name in self._fields]
        changed = itertools.chain(
            (path for path, one, other in counted if one != other),
            (path for path, *pair in zip(paths, now, objects, strict=False) if not _is_same(*pair)),
        )
        found = next(changed, None)
        self._before = now, self._numbers()
        return found


def _field(holder: object, name: str) -> Any:
    try:
        return object.__getattribute__(holder, name)
    except (AttributeError, ValueError):  # it is not set
        return None


def _first_bytes(tensor: Any) -> bytes:
    """A write through `.data`, as into a moving average's weights, leaves the version as it is."""
    try:
        if tensor.is_cpu and tensor.is_contiguous() and (start := tensor.data_ptr()):
            return ctypes.string_at(start, min(FIRST_BYTES, tensor.nbytes))
    except RuntimeError:  # it has no plain storage
        pass
    return b""


def _is_same(one: Any, other: Any) -> bool:
    is_plain = type(one) is type(other) and type(one) in (int, float, str)
    return one is other or (is_plain and one == other)
