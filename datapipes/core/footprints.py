"""How much memory an item takes."""

from __future__ import annotations

import sys
from typing import Any

_FLAT = frozenset({int, float, str, bytes, bool, type(None)})


def footprint(item: Any, depth: int = 4) -> int:
    """An estimate of the bytes that `item` keeps alive."""
    size = sys.getsizeof(item)
    if type(item) in _FLAT or not depth:
        return size
    if isinstance(item, dict):
        item = item.values()  # keys are shared among items
    elif not isinstance(item, tuple | list | set):
        if isinstance(held := getattr(item, "nbytes", None), int):  # an array or a tensor
            return max(size, held)
        item = getattr(item, "__dict__", {}).values()
    for part in item:
        size += sys.getsizeof(part) if type(part) in _FLAT else footprint(part, depth - 1)
    return size
