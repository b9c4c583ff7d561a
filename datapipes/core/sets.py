"""A set of strings has another order in every process, which sharding and resuming cannot use."""

from __future__ import annotations

import os
from typing import Any

_SAME_HASH = (int, float, bool)


def is_set(value: object) -> bool:
    return type(value) is set or type(value) is frozenset


def in_one_order(items: Any) -> Any:
    """`items`, or a sorted list where they are a set that needs it and allows it."""
    if not is_set(items) or _has_one_order_as_it_is(items) or not all(map(is_plain, items)):
        return items
    return sorted(items, key=repr)


def has_one_order(items: Any) -> bool:
    return not is_set(items) or all(map(is_plain, items))


def _has_one_order_as_it_is(items: Any) -> bool:
    return os.environ.get("PYTHONHASHSEED", "").isdecimal() or all(map(_is_numbers, items))


def _is_numbers(item: object) -> bool:
    return type(item) in _SAME_HASH or (type(item) is tuple and all(map(_is_numbers, item)))


def is_plain(item: object) -> bool:
    if isinstance(item, tuple):
        return all(map(is_plain, item))
    return item is None or isinstance(item, str | bytes | int | float | os.PathLike)
