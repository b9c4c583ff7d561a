"""Where an item is saved. A name that came with the data must not lead out of its folder."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

from _native.system.errors import pass_on_interrupt
from datapipes.storage.urls import public


def target_of(name: Any, filepath_fn: Callable[[Any], Any] | None) -> Any:
    """`filepath_fn(name)`, or with no function the name itself."""
    target = name if filepath_fn is None else filepath_fn(name)
    if not isinstance(target, str) and not isinstance(target, os.PathLike):
        rule = "filepath_fn must return" if filepath_fn else "with no filepath_fn, a name must be"
        raise TypeError(f"{rule} one path, not {type(target).__name__}")
    if isinstance(name, str):
        path = os.fspath(target)
        if (".." in name and _climbs(name, path)) or (
            filepath_fn and name.startswith("/") and _overrides_folder(name, path, filepath_fn)
        ):
            raise ValueError(
                f"refusing to write {public(path)!r}: the name {public(name)!r} leads out of "
                "the folder that it is saved in"
            )
    return target


def _climbs(name: str, path: str) -> bool:
    """Has a `..` in the name been put after a folder, or after an archive's path?

    One that stays where it was, as in `scripts/../data/a`, is the caller's own.
    """
    name_start, found, name_rest = f"/{name}".rpartition("/../")
    path_start, kept, path_rest = f"/{path}".rpartition("/../")
    if not (found and kept) or os.path.dirname(name_rest) != os.path.dirname(path_rest):
        return False
    first_start = f"/{path}".partition("/../")[0][1:]
    return name_start != path_start or not os.path.isdir(first_start or ".")


def _overrides_folder(name: str, path: str, filepath_fn: Callable[[Any], Any]) -> bool:
    """Did the function join a folder to this absolute name, which discards the folder?

    It shows in what the function makes of the same name without its leading slash.
    """
    relative = name.lstrip("/")
    if path.lstrip("/") != relative and path != os.path.normpath(name):
        return False
    try:
        joined = os.path.abspath(filepath_fn(relative))
    except Exception as error:  # it wants absolute names, then
        pass_on_interrupt(error)
        return False
    tail = os.path.normpath(relative)
    if joined == os.path.abspath(relative) or not joined.endswith(f"/{tail}"):
        return False
    return not os.path.abspath(path).startswith(joined.removesuffix(tail))
