"""Short digests of data, which are the same in every process and give none of it away."""

from __future__ import annotations

import json
import os
import re
import zlib
from collections.abc import Callable
from typing import Any, NamedTuple

from _native.system.errors import pass_on_interrupt
from datapipes.core import peers, sets
from datapipes.core.streams import StreamWrapper
from instrument.base.urls import without_secrets
from instrument.stage import digest

_MOST_NUMBERS, _MOST_CHARACTERS = 1024, 1 << 16  # of one item
_FOLDER, _FLOAT = r'"[^"]*/', r"(?<=[\[ ])-?\d+[.e][\de+-]*"
_UNKNOWN = "<unknown>"
_STRING = r'"((?:[^"\\]|\\.)*)"'


class Fingerprint(NamedTuple):
    value: int
    is_whole: bool  # nothing in the item was left out
    size: int  # the characters that it took
    has_unknown: bool = False  # a part of which nothing was seen


def of_values(item: Any) -> Fingerprint:
    """Of all that is in an item."""
    text, is_whole = _as_text(item, _MOST_NUMBERS, lambda array: True)
    return Fingerprint(zlib.crc32(text.encode()), is_whole, len(text), _UNKNOWN in text)


def of_identity(item: Any) -> Fingerprint:
    """Of what says which sample an item is: its names, texts and integers.

    Floats and images are left out, as augmenting changes them, and so are folders, which may differ
    between hosts.
    """
    text, _ = _as_text(item, _MOST_NUMBERS, _holds_labels)
    kept = re.sub(f"{_FOLDER}|{_FLOAT}", "", text[:_MOST_CHARACTERS])
    return Fingerprint(zlib.crc32(kept.encode()), False, len(text))


def of_data(data: Any, most: int, other: Callable[[Any], Any] | None = None) -> str:
    """Of a source's items or an argument, with at most `most` numbers of each array.

    The credentials and queries of URLs are left out. `other` describes what is no plain data.
    """
    text, _ = _as_text(data, most, lambda array: True, other)
    if ":/" in text or "pipe:" in text:
        text = re.sub(_STRING, lambda found: without_secrets(found[1]), text)
    return digest(text)


def _as_text(
    item: Any, most: int, counts: Callable[[Any], bool], other: Callable[[Any], Any] | None = None
) -> tuple[str, bool]:
    is_whole = True

    def plain(value: Any) -> Any:
        nonlocal is_whole
        if isinstance(value, bytes | bytearray):
            return zlib.crc32(value)
        if isinstance(value, os.PathLike | range):
            return str(value)
        if type(value) is StreamWrapper:
            return None
        if sets.is_set(value) and sets.has_one_order(value):
            return sorted(value, key=repr)
        if hasattr(type(value), "__dataclass_fields__"):
            return [getattr(value, name) for name in value.__dataclass_fields__]
        if peers.is_instance(value, "numpy", "generic"):
            return value.item()
        if peers.is_array(value) and getattr(value, "is_cpu", True) and counts(value):
            numbers, step = _spread(value, most)
            is_whole &= step == 1
            return [list(value.shape), numbers]
        is_whole = False
        return other(value) if other else _UNKNOWN

    try:
        return json.dumps([item], default=plain, skipkeys=True), is_whole
    except Exception as error:  # it holds itself, or a library's type cannot be read this way
        pass_on_interrupt(error)
        return "", False


def _spread(array: Any, most: int) -> tuple[list[Any], int]:
    """Evenly spaced numbers, with no copy of an array that may be mapped from a huge file."""
    size = array.numel() if peers.is_tensor(array) else array.size
    step = (size // most) | 1
    if not peers.is_tensor(array):
        return array.flat[::step].tolist(), step
    if step == 1:
        return array.tolist(), step
    import torch

    return array.take(torch.arange(0, size, step, device="cpu")).tolist(), step


def _holds_labels(array: Any) -> bool:
    return "int" in str(array.dtype) and array.ndim < 2
