"""What a batch is made of, which decides what it costs to send. None of the batch's code runs."""

from __future__ import annotations

import itertools
import sys
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

from instrument.adapters.stages import attributes

MOST_LOOKED_AT = 500
DEEPEST = 8
_PLAIN = (int, float, bool, type(None))


def weigh(batch: object) -> dict[str, int]:
    """Counters of layout.pxd. In a large container, the first members stand for all."""
    found: dict[str, float] = defaultdict(float, weighed=1)
    _add(batch, 1, MOST_LOOKED_AT, DEEPEST, found)
    return {name: round(amount) for name, amount in found.items()}


def _add(value: Any, copies: float, budget: int, depth: int, found: dict[str, float]) -> None:
    kind, torch, numpy = type(value), sys.modules["torch"], sys.modules.get("numpy")
    if issubclass(kind, torch.Tensor):
        with torch._C.DisableTorchFunction():
            found["tensor_bytes"] += copies * torch.numel(value) * torch.Tensor.element_size(value)
        found["tensors"] += copies
        return
    found["objects"] += copies
    if kind in (str, bytes, bytearray):
        found["pickled_bytes"] += copies * len(value)
    elif numpy is not None and issubclass(kind, numpy.ndarray):
        found["pickled_bytes"] += copies * numpy.ndarray.nbytes.__get__(value)
    elif depth and kind not in _PLAIN:
        members, count = _members(value)
        chosen = list(itertools.islice(members, max(1, min(budget, 16))))
        for member in chosen:
            _add(member, copies * count / len(chosen), budget // len(chosen), depth - 1, found)


def _members(value: Any) -> tuple[Iterable[object], int]:
    for base in (list, tuple):
        if issubclass(type(value), base):
            return base.__iter__(value), base.__len__(value)
    named = value if issubclass(type(value), dict) else attributes(value)
    return dict.values(named), dict.__len__(named)
