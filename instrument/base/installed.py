"""Which files on `sys.path` belong to installed packages, wherever those were put."""

from __future__ import annotations

import functools
import os

_ALL_INSTALLED = ("site-packages", "dist-packages", ".egg", ".whl")


@functools.cache
def beginnings_in(entry: str) -> tuple[str, ...]:
    """How their names begin. A folder from `pip install --target` may hold the program too.

    An editable install leaves no record beside its source, and so stays the program's.
    """
    try:
        folder = os.path.abspath(entry)
        if folder.endswith(_ALL_INSTALLED):
            return (os.path.join(folder, ""),)
        records = [name for name in os.listdir(folder) if name.endswith(".dist-info")]
    except (OSError, ValueError):
        return ()
    tops = {top for name in records for top in _tops(os.path.join(folder, name, "RECORD"))}
    return tuple(os.path.join(folder, top) for top in sorted(tops))


def _tops(record: str) -> set[str]:
    """The packages, each with a slash, and the lone modules that a distribution installed."""
    try:
        with open(record, encoding="utf-8", errors="replace") as lines:
            paths = [line.partition(",")[0] for line in lines if ".py," in line]
    except OSError:
        return set()
    return {"".join(path.partition("/")[:2]) for path in paths if not path.startswith((".", "/"))}
