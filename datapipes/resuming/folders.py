"""Knows a list of files again in another folder."""

from __future__ import annotations

import os
import stat
from collections.abc import Sequence
from typing import Any

from instrument.base.urls import without_secrets
from instrument.stage import digest

NAMES, FILES = "names within their folder", "sizes and first bytes"
_MOST_SIZED, _MOST_READ, _BYTES = 256, 8, 4096


def described(listed: Any) -> dict[str, str]:
    """Another split may have the same names, so only local files are known for sure."""
    if not (isinstance(listed, list | tuple) and listed and _is_a_path(listed[0])):
        return {}
    if not all(map(_is_a_path, listed)):
        return {}
    paths = [os.fspath(each) for each in listed]
    names = [without_secrets(each) for each in paths] if ":" in paths[0] else paths
    start = os.path.commonprefix(names).rfind("/") + 1  # noqa: RUF071 (URLs are no paths)
    found = {NAMES: digest("\n".join(each[start:] for each in names))}
    try:
        stats = [os.stat(each) for each in _some(paths, _MOST_SIZED)]
        if all(stat.S_ISREG(each.st_mode) for each in stats):
            heads = map(_head, filter(os.path.isfile, _some(paths, _MOST_READ)))
            found[FILES] = digest(*(each.st_size for each in stats), *heads)
    except (OSError, ValueError):
        pass
    return found if start or FILES in found else {}


def _is_a_path(item: Any) -> bool:
    return isinstance(item, str | os.PathLike) and type(os.fspath(item)) is str


def _some(paths: Sequence[str], most: int) -> Sequence[str]:
    return paths[:: 1 + (len(paths) - 1) // most]


def _head(path: str) -> bytes:
    with open(path, "rb") as file:
        return file.read(_BYTES)
