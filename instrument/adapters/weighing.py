"""What a batch is made of, which decides what it costs to send. None of the batch's code runs."""

from __future__ import annotations

import io
import itertools
import math
import sys
import weakref
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from types import FunctionType, GeneratorType
from typing import Any

from instrument.adapters.stages import attributes

MOST_LOOKED_AT = 500
DEEPEST = 8
MOST_CHANNELS, SMALLEST_SIDE = 4, 8
_PLAIN = (int, float, bool, type(None))


@dataclass
class Block:
    """The memory of which tensors or arrays are views."""

    size: float
    is_freed: Callable[[], bool]
    is_a_storage: bool
    views: set[int] = field(default_factory=set)  # their addresses


@dataclass
class Contents:
    tensors: float = 0.0
    tensor_bytes: float = 0.0
    pickled_bytes: float = 0.0
    objects: float = 0.0
    numbers: float = 0.0  # among the objects
    pixels: float = 0.0
    blocks: dict[int, Block] = field(default_factory=dict)  # by address
    unsendable: str | None = None  # something that cannot come from a worker

    def counters(self) -> dict[str, int]:
        """Those of layout.pxd."""
        names = "tensors", "tensor_bytes", "pickled_bytes", "objects"
        return {"weighed": 1, **{name: round(getattr(self, name)) for name in names}}

    @property
    def storage_bytes(self) -> int:
        return round(sum(each.size for each in self.blocks.values() if each.is_a_storage))


def weigh(batch: object) -> Contents:
    """In a large container, the first members stand for all."""
    _add(batch, 1, MOST_LOOKED_AT, DEEPEST, found := Contents())
    return found


def _add(value: Any, copies: float, budget: int, depth: int, found: Contents) -> None:
    kind, torch, numpy = type(value), sys.modules.get("torch"), sys.modules.get("numpy")
    if torch is not None and issubclass(kind, torch.Tensor):
        with torch._C.DisableTorchFunction():
            _add_tensor(torch, value, copies, found)
        if depth and (own := attributes(value)):  # they are sent with it, and may be many tensors
            _add(own, copies, budget, depth - 1, found)
        return
    found.objects += copies
    found.numbers += copies * (kind in (int, float))
    if kind in (str, bytes, bytearray):
        found.pickled_bytes += copies * len(value)
    elif numpy is not None and issubclass(kind, numpy.ndarray):
        _add_array(numpy, numpy.asarray(value), copies, found)
    elif kind is GeneratorType or kind is io.BufferedReader or _is_local(value):
        found.unsendable = f"a {kind.__name__} that cannot be pickled"
    elif depth and kind not in _PLAIN:
        if str(kind.__module__).startswith("PIL."):
            found.pixels += copies * math.prod(attributes(value).get("_size", [0]))
        members, count = _members(value)
        chosen = list(itertools.islice(members, max(1, min(budget, 16))))
        for member in chosen:
            _add(member, copies * count / len(chosen), budget // len(chosen), depth - 1, found)


def _is_local(value: Any) -> bool:
    return "<" in (value if type(value) is FunctionType else type(value)).__qualname__


def _add_tensor(torch: Any, tensor: Any, copies: float, found: Contents) -> None:
    found.tensors += copies
    found.tensor_bytes += copies * torch.numel(tensor) * torch.Tensor.element_size(tensor)
    if not tensor.is_cpu:
        found.unsendable = f"a tensor on {tensor.device.type}"
    elif tensor.grad_fn is not None:
        found.unsendable = "a tensor that autograd has recorded"
    # A subclass with its own dispatch may have no storage.
    is_plain = type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
    is_plain &= tensor.layout is torch.strided and not tensor.is_nested
    if is_plain and (tensor.is_cpu or tensor.is_cuda):
        found.pixels += copies * _pixels(tensor.shape)
        storage = torch.Tensor.untyped_storage(tensor)
        reference = torch.multiprocessing.reductions.StorageWeakRef(storage)
        block = Block(storage.nbytes(), reference.expired, True)
        _add_view(found, storage.data_ptr(), torch.Tensor.data_ptr(tensor), block, copies)


def _add_array(numpy: Any, array: Any, copies: float, found: Contents) -> None:
    found.pickled_bytes += copies * array.nbytes
    found.pixels += copies * _pixels(array.shape)
    base = array.base if type(array.base) is numpy.ndarray else array
    reference = weakref.ref(base)
    block = Block(base.nbytes, lambda: reference() is None, False)
    _add_view(found, base.ctypes.data, array.ctypes.data, block, copies)


def _add_view(found: Contents, address: int, view: int, block: Block, copies: float) -> None:
    """A block that is met twice is taken to be shared by the members that were not looked at."""
    known = found.blocks.setdefault(address, block)
    known.size = block.size * (copies if known is block else 1)
    known.views.add(view)


def _pixels(shape: tuple[int, ...]) -> int:
    if sum(size >= SMALLEST_SIDE for size in shape) < 2:
        return 0
    sides = [size for size in shape[-3:] if size > MOST_CHANNELS]
    return math.prod([*shape[:-3], *sides])


def _members(value: Any) -> tuple[Iterable[object], int]:
    for base in (list, tuple):
        if issubclass(type(value), base):
            return base.__iter__(value), base.__len__(value)
    named = value if issubclass(type(value), dict) else attributes(value)
    return dict.values(named), dict.__len__(named)
