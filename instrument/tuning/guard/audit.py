"""Where the kernel cannot be asked, hears of changes to files from within each Python process.

Python's audit events miss what compiled code does, so the usual writers of checkpoints are wrapped.
"""

from __future__ import annotations

import fcntl
import functools
import os
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from instrument.base.import_hooks import when_imported
from instrument.tuning.guard.files import Change, opening

# For each module, its writer, and the position and the name of the path among its arguments.
_WRITERS = {
    "torch.serialization": ("_open_zipfile_writer", 0, "name_or_buffer"),
    "safetensors": ("serialize_file", 1, "filename"),
}


def watch_this_process(announce: Callable[[Change], None]) -> None:
    """`announce` returns only if the change may happen."""

    def hear(event: str, args: tuple[Any, ...]) -> None:
        if (event == "open" or event.startswith("os.")) and (change := _change(event, args)):
            announce(change)

    sys.addaudithook(hear)
    for module, writer in _WRITERS.items():
        when_imported(module, functools.partial(_wrap, announce, *writer))


def _change(event: str, args: tuple[Any, ...]) -> Change | None:
    match event, args:
        case "open" | "os.truncate", (int(), *_):
            return None
        case "open", (path, _, flags):
            change = opening("", flags)
            return change and change._replace(path=_absolute(path))
        case "os.truncate", (path, _):
            return Change("write", _absolute(path))
        case "os.remove", (path, folder):
            return Change("delete", _absolute(path, folder))
        case ("os.mkdir", (path, _, folder)) | ("os.symlink", (_, path, folder)):
            return Change("make", _absolute(path, folder))
        case "os.rename" | "os.link", (path, target, folder, target_folder):
            kind = event.removeprefix("os.")
            return Change(kind, _absolute(path, folder), _absolute(target, target_folder))
    return None


def _absolute(path: Any, folder: int | None = None) -> str:
    if folder is None or folder < 0:
        start = os.getcwd()
    elif hasattr(fcntl, "F_GETPATH"):
        start = os.fsdecode(fcntl.fcntl(folder, fcntl.F_GETPATH, bytes(1024)).rstrip(b"\0"))
    else:
        start = os.readlink(f"/proc/self/fd/{folder}")
    return os.path.join(start, os.fsdecode(path))


def _wrap(
    announce: Callable[[Change], None], name: str, position: int, keyword: str, module: ModuleType
) -> None:
    original = getattr(module, name)

    def write(*args: Any, **kwargs: Any) -> Any:
        path = args[position] if len(args) > position else kwargs.get(keyword)
        if isinstance(path, str | os.PathLike):
            announce(Change("write", _absolute(path)))
        return original(*args, **kwargs)

    setattr(module, name, write)
