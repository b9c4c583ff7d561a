"""Sees quickly whether anything in a dataset has changed, so that it can be asked at each step."""

from __future__ import annotations

import collections
import itertools
import operator
import sys
from collections.abc import Iterable, Mapping
from types import CellType, FunctionType, MemberDescriptorType, ModuleType
from typing import Any

from datapipes.core import peers
from datapipes.loading.writes import Writes
from instrument.adapters.dataloader.bytecode import names_read
from instrument.adapters.dataloader.dataset_state import SAMPLED, SHORT, state_of
from instrument.adapters.stages import attributes
from instrument.base import locations

MOST_COMPARED = 1024  # members of a deque, or of a container that is searched for some to watch
_UNCHANGING = (tuple, str, bytes, int, float, bool, type(None))


class Watch:
    def __init__(self, objects: Mapping[str, Any]) -> None:
        self.writes = Writes()
        self._views: list[tuple[str, Any]] = []  # of values that must stay the same objects
        self._sized: list[tuple[str, Any]] = []
        self._queues: list[tuple[str, Any]] = []
        self._tensors: list[tuple[str, Any]] = []
        self._globals: list[tuple[Mapping[str, Any], str]] = []
        self._fields: list[tuple[Any, str, str]] = []  # cells and slots, with their paths
        for path, value in objects.items():
            self._add(path, value)
            for member in _some_members(value):
                for inner in itertools.islice(_objects_in(member), SAMPLED // 2):
                    self._add(path, inner)
        self._values = [each for _, each in self._views]
        self._before = self._objects(), self._numbers()

    def _add(self, path: str, value: Any) -> None:
        kind = type(value)
        if issubclass(kind, list | dict | set):
            self._add_container(path, value)
        elif kind is collections.deque:
            self._sized.append((path, value))
            (self._views if len(value) <= MOST_COMPARED else self._queues).append((path, value))
        elif peers.is_tensor(value):
            if kind.__name__ in ("Tensor", "Parameter"):
                self._tensors += [(path, value)] * (not value.is_inference())
                self.writes.add_array(path, value)
        elif peers.is_instance(value, "numpy", "ndarray"):
            if kind.__name__ == "ndarray":
                self.writes.add_array(path, value)
        elif kind is FunctionType:
            if locations.is_the_programs(value.__code__.co_filename):
                names = names_read(value.__code__).variables
                self._globals += [(value.__globals__, name) for name in names]
                self._fields += [(cell, "cell_contents", path) for cell in value.__closure__ or ()]
        elif issubclass(kind, type | ModuleType):
            module = value if kind is ModuleType else sys.modules.get(value.__module__)
            file = getattr(module, "__dict__", {}).get("__file__")
            if module is sys.modules["__main__"] or (file and locations.is_the_programs(file)):
                self._globals += [(vars(value), name) for name in vars(value) if name[:1] != "_"]
        elif peers.is_instance(value, "pandas.core.generic", "NDFrame"):
            self._add_table(path, value)
        elif kind not in _UNCHANGING:
            self._add_object(path, value)

    def _add_container(self, path: str, value: Any) -> None:
        base = next(each for each in (list, dict, set) if isinstance(value, each))
        if type(value) is base and base is not set and len(value) <= SHORT:
            self._sized.append((path, value))
            self._views.append((path, dict.values(value) if isinstance(value, dict) else value))
        else:
            self.writes.add_container(path, value, _members(value))

    def _add_table(self, path: str, table: Any) -> None:
        """pandas keeps its columns in blocks, which are not among its attributes."""
        self._fields += [(table, "_mgr", path), (table._mgr, "blocks", path)]
        for block in table._mgr.blocks:
            self._fields.append((block, "values", path))
            for each in _objects_in(block.values):
                self._add(path, each)
            self._add(path, getattr(block.values, "_ndarray", ()))

    def _add_object(self, path: str, value: Any) -> None:
        kind = type(value)
        members = (vars(base).items() for base in kind.__mro__ if "__slots__" in vars(base))
        slots = (n for each in members for n, m in each if type(m) is MemberDescriptorType)
        self._fields += [(value, name, f"{path}.{name}") for name in slots]
        self._views += [(path, own.values())] if (own := attributes(value)) else []
        method = locations.python_function(getattr(kind, "__getitem__", None))
        if method is not None and locations.is_the_programs(method.__code__.co_filename):
            self._globals += [(vars(kind), name) for name in vars(kind) if name[:1] != "_"]

    def _objects(self) -> list[Any]:
        found = list(itertools.chain.from_iterable(self._values))
        found += [names.get(name) for names, name in self._globals]
        found += [each[-1] if each else None for _, each in self._queues]
        return found + [_field(holder, name) for holder, name, _ in self._fields]

    def _numbers(self) -> list[int]:
        return [len(each) for _, each in self._sized] + [e._version for _, e in self._tensors]

    def change(self, everywhere: bool = False) -> str | None:
        return self.replaced() or self.writes.written(everywhere)

    def replaced(self) -> str | None:
        """What has been set or added since the last call."""
        (objects, numbers), now = self._before, self._objects()
        same_size = len(now) == len(objects) and self._numbers() == numbers
        if same_size and all(map(operator.is_, now, objects)):
            return None
        paths = [path for path, _ in self._sized + self._tensors]
        counted = zip(paths, self._numbers(), numbers, strict=True)
        paths = [p for p, view in self._views for _ in view] + [name for _, name in self._globals]
        paths += [path for path, _ in self._queues]
        paths += ["a variable" if type(of) is CellType else path for of, _, path in self._fields]
        changed = itertools.chain(
            (path for path, one, other in counted if one != other),
            (path for path, *pair in zip(paths, now, objects, strict=False) if not _is_same(*pair)),
        )
        found = next(changed, None)
        self._before = now, self._numbers()
        return found


def _objects_in(value: object) -> Iterable[Any]:
    return state_of(value, summarises=False).objects.values()


def _members(container: Any) -> Any:
    """A subclass's own methods are not run."""
    if isinstance(container, dict):
        return dict.values(container)
    return (list if isinstance(container, list) else set).__iter__(container)


def _some_members(value: Any) -> list[Any]:
    """Of a long container. They show a change that is made to every sample's record."""
    if type(value) is dict:
        value = list(itertools.islice(value.values(), MOST_COMPARED))
    if type(value) not in (list, tuple) or len(value) <= SHORT:
        return []
    return list(value[:: -(1 + len(value) // SAMPLED)])


def _field(holder: object, name: str) -> Any:
    try:
        return object.__getattribute__(holder, name)
    except (AttributeError, ValueError):  # it is not set
        return None


def _is_same(one: Any, other: Any) -> bool:
    is_plain = type(one) is type(other) and type(one) in (int, float, str)
    return one is other or (is_plain and one == other)
