"""Where an item is saved. A name that came with the data must not lead out of its folder."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

from datapipes.storage.urls import public
from datapipes.streams import StreamWrapper


def target_of(name: Any, filepath_fn: Callable[[Any], Any] | None, data: object = None) -> Any:
    """`filepath_fn(name)`, or with no function the name itself."""
    target = name if filepath_fn is None else filepath_fn(name)
    if not isinstance(target, str | os.PathLike):
        culprit = (
            "with no filepath_fn, a name must be"
            if filepath_fn is None
            else "filepath_fn must return"
        )
        raise TypeError(f"{culprit} one path, not {type(target).__name__}")
    if isinstance(name, str | os.PathLike):
        given, path = str(name), os.fspath(target)
        if (".." in given and _climbs(given, path)) or _leaves_archive(given, path, data):
            raise ValueError(
                f"refusing to write {public(path)!r}: the name {public(given)!r} leads out of "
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


def _leaves_archive(name: str, path: str, data: object) -> bool:
    """Is this an archive's member that goes where its own name says, outside the archive?"""
    if not isinstance(data, StreamWrapper) or data.parent_stream is None or path != name:
        return False
    archive = data.parent_stream.name
    if archive is None or not (os.path.isabs(name) or ".." in name.split("/")):
        return False
    return not os.path.abspath(name).startswith(os.path.abspath(archive) + "/")
