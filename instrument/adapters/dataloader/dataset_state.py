"""What a dataset holds at one moment, by paths such as `Clips.transform.size`.

None of the dataset's code runs. A few members stand for a large container or array.
"""

from __future__ import annotations

import collections
import io
import itertools
import sys
from collections.abc import Iterator
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

from instrument.adapters.dataloader.bytecode import READERS
from instrument.adapters.dataloader.dataset_search import variables_of
from instrument.adapters.dataloader.randomness import is_generator
from instrument.adapters.stages import attributes
from instrument.base import locations
from instrument.stage import Stage

MOST_OBJECTS, MOST_ATTRIBUTES, SHORT, SAMPLED = 200, 64, 16, 8
_PLAIN = (int, float, bool, str, bytes, type(None))
# A forked copy of one of these shares an offset or a connection with its parent.
_CONNECTIONS = {
    "socket": "socket", "sqlite3": "Connection", "h5py": "File", "av": "InputContainer",
    "cv2": "VideoCapture", "decord": "VideoReader", "soundfile": "SoundFile",
    "netCDF4": "Dataset", "rasterio": "DatasetReader", "psycopg2": "connection",
}  # fmt: skip
_FILES = (io.FileIO, io.BufferedReader, io.BufferedRandom, io.TextIOWrapper)
# What these hold is the same for all workers, or is none of the dataset's.
_PASSED_OVER = ("multiprocessing", "logging", "threading", "_thread", "tqdm")


class Container(NamedTuple):
    size: int
    sample: tuple[object, ...]


class State(NamedTuple):
    values: dict[str, object]  # a plain value, a `Container`, or the type of any other object
    objects: dict[str, Any]  # those that were looked into
    generators: dict[str, Any]  # random ones
    classes: set[type]  # of the objects that were looked into
    opened: dict[str, Any]  # files and connections
    handles: list[str]  # the paths of those
    locks: list[str]  # that hold across processes

    def without_objects(self) -> State:
        """To be kept, as the program may want them freed."""
        return self._replace(objects={}, generators={}, opened={})

    def changed_since(self, earlier: State) -> list[str]:
        """What is new, or was None, has only been made on first use."""
        return [
            path
            for path, before in earlier.values.items()
            if before is not None and (now := self.values.get(path, before)) is not before
            if now != before
        ]


def state_of(*datasets: object, summarises: bool = True) -> State:
    """Unless it `summarises`, a container's or an array's value is only its type."""
    found, seen = State({}, {}, {}, set(), {}, [], []), set[int]()
    pending = collections.deque((type(each).__name__, each) for each in datasets)
    while pending and len(seen) < MOST_OBJECTS:
        path, value = pending.popleft()
        if id(value) in seen:
            continue
        seen.add(id(value))
        # Any other object of a class that has been looked into is no connection either.
        if (type(value) in _FILES or type(value) not in found.classes) and _is_a_handle(value):
            found.handles.append(path)
            found.opened[path] = value
        elif _is_a_lock(value):
            found.locks.append(path)
        elif is_generator(value):
            found.generators[path] = value
        elif str(type(value).__module__).partition(".")[0] not in _PASSED_OVER:
            found.values[path] = _summary(value) if summarises else type(value)
            found.objects[path], is_new_class = value, type(value) not in found.classes
            found.classes.add(type(value))
            for inner, member in _members(path, value, is_new_class):
                if type(member) in _PLAIN:
                    found.values[inner] = member
                else:
                    pending.append((inner, member))
    return found


def file_under(value: Any) -> io.FileIO | None:
    """The raw file of a file object. Others wrap an object whose code may be the program's."""
    try:
        value = value.buffer if type(value) is io.TextIOWrapper else value
        value = value.raw if type(value) in (io.BufferedReader, io.BufferedRandom) else value
    except ValueError:  # it was detached
        return None
    return value if type(value) is io.FileIO else None


def _is_a_lock(value: object) -> bool:
    module = str(type(value).__module__)
    is_shared = module.startswith(("multiprocessing", "filelock", "fasteners"))
    return is_shared and type(value).__name__.endswith(("Lock", "Semaphore", "AcquirerProxy"))


def _is_a_handle(value: Any) -> bool:
    kind = type(value)
    if kind in _FILES:
        raw = file_under(value)
        return raw is not None and not raw.closed and raw.readable() and raw.seekable()
    return any(
        _CONNECTIONS.get(str(base.__module__).partition(".")[0]) == base.__name__
        for base in kind.__mro__
    )


def _summary(value: Any) -> object:
    kind, torch, numpy = type(value), sys.modules.get("torch"), sys.modules.get("numpy")
    if kind in (list, tuple):
        return Container(len(value), tuple(map(_brief, value[:: 1 + len(value) // SAMPLED])))
    for base in (dict, set, collections.deque):
        if issubclass(kind, base):
            return Container(base.__len__(value), ())
    if (
        torch is not None
        and kind is torch.Tensor
        and value.is_cpu
        and value.layout is torch.strided
    ):
        if value.is_nested or value.is_quantized or value.is_shared():
            return kind
        with torch._C.DisableTorchFunction():
            cut = (slice(0, SAMPLED if value.dim() == 1 else 2),) * value.dim()
            rows = value.detach()[cut].reshape(-1)
            return Container(value.numel(), (str(rows[:SAMPLED].tolist()),))
    if numpy is not None and kind is numpy.ndarray and not value.dtype.hasobject:
        owner = value
        while type(owner) is numpy.ndarray and owner.base is not None:
            owner = owner.base
        is_in_memory = type(owner) is numpy.ndarray  # and not in a mapping that others share
        return Container(value.size, (value.flat[:SAMPLED].tobytes(),) * is_in_memory)
    return kind


def _brief(value: Any, depth: int = 2) -> object:
    """A list that is built anew with the same members has not changed."""
    kind = type(value)
    if kind in _PLAIN:
        return hash(value) if value == value else None
    if depth and kind in (list, tuple, dict):
        members = itertools.islice(value.values() if kind is dict else value, 4)
        return len(value), *(_brief(each, depth - 1) for each in members)
    return kind


def _members(path: str, value: Any, is_new_class: bool) -> Iterator[tuple[str, object]]:
    kind = type(value)
    if kind in (list, tuple):
        yield from ((f"{path}[{at}]", each) for at, each in enumerate(_if_short(value)))
    elif kind is dict:  # a key may be a secret, or a sample's text
        yield from ((f"{path}[{at}]", each) for at, each in enumerate(_if_short(value.values())))
    elif kind is MethodType:
        yield from ((path, value.__self__), (path, value.__func__))
    elif kind is FunctionType:
        if locations.is_the_programs(value.__code__.co_filename):
            yield f"{path}.__code__", f"{value.__name__}:{value.__code__.co_firstlineno}"
            yield from variables_of(value)
    elif not issubclass(kind, type | ModuleType | BuiltinFunctionType | Stage):
        if is_new_class:  # first, as an instance's attribute may have the same path
            yield from _of_the_class(kind)
        for name, member in itertools.islice(list(attributes(value).items()), MOST_ATTRIBUTES):
            yield f"{path}.{name}", member


def _if_short(members: Any) -> list[object]:
    """Or the first of many open files."""
    if len(members) <= SHORT or _is_a_handle(next(iter(members))):
        return list(itertools.islice(members, MOST_ATTRIBUTES))
    return []


def _of_the_class(kind: type) -> Iterator[tuple[str, object]]:
    """The program's own classes may keep a setting there, or read a global one."""
    for base in kind.__mro__[:-1]:
        methods = [
            locations.python_function(vars(base).get(n)) for n in (*READERS, "__len__", "__call__")
        ]
        own = [each for each in methods if each and locations.is_users(each)]
        yield from ((f"{base.__name__}.{each.__name__}", each) for each in own)
        for name, member in list(vars(base).items()) if own else ():
            if name[:1] != "_" and type(member) in (*_PLAIN, list, dict):
                yield f"{base.__name__}.{name}", member
