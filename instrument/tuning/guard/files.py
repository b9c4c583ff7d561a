"""Which files a throwaway run may change: those that it has made itself."""

from __future__ import annotations

import ctypes
import os
import re
import shutil
import stat
import struct
import tempfile
from collections.abc import Iterable
from typing import NamedTuple

# The kernel's own files, and what Python, LMDB and compilers make again by themselves.
_EXPENDABLE = re.compile(
    r"^/(proc|sys)/|/__pycache__/|/lock\.mdb$|/torchinductor_[^/]*/|/\.triton/|/\.nv/"
)
_TEMPORARY = ("tmp", "pymp-", "torchelastic_")  # how the names of temporary folders begin
_NO_FOLLOWING, _BIRTH = 0x100, 0x800


class Change(NamedTuple):
    """What a process is about to do. The paths are absolute."""

    kind: str  # "write", "make", "delete", "rename" or "link"
    path: str
    target: str = ""


def opening(path: str, flags: int) -> Change | None:
    if flags & os.O_CREAT and (flags & os.O_EXCL or not flags & (os.O_ACCMODE | os.O_TRUNC)):
        return Change("make", path)
    return Change("write", path) if flags & (os.O_ACCMODE | os.O_TRUNC) else None


class Files:
    """Where each rank has a guard of its own, what is made after `shared_since` is the run's."""

    def __init__(self, may_change: Iterable[str] = (), shared_since: float | None = None) -> None:
        self.shared_since = shared_since
        self.may_change = tuple(os.path.join(os.path.realpath(each), "") for each in may_change)
        self.made: set[str] = set()

    def objection(self, change: Change) -> str | None:
        """What the change would do to an existing file. If nothing, it is taken to happen."""
        kind = change.kind
        path = os.path.realpath(change.path) if kind == "write" else _entry(change.path)
        if kind == "make":
            self._note(path)
        elif kind == "link":  # another name for an existing file is no new file
            if not self._is_kept(os.path.realpath(path)):
                self._note(_entry(change.target))
        elif kind == "rename":
            return self._rename(path, _entry(change.target))
        elif self._is_kept(path) and (os.path.islink(path) or not os.path.isdir(path)):
            return f"{'write to' if kind == 'write' else 'delete'} {path}"
        elif kind == "write":
            self._note(path)
        return None

    def _rename(self, path: str, target: str) -> str | None:
        if not os.path.lexists(path):
            return None
        if self._is_kept(path):
            return f"move {path}"
        if self._is_kept(target) and (os.path.islink(target) or not _is_an_empty_folder(target)):
            return f"replace {target}"
        if os.path.isdir(path):
            inside = [each for each in self.made if each.startswith(path + "/")]
            self.made.update(target + each.removeprefix(path) for each in inside)
        self.made.add(target)
        return None

    def _note(self, path: str) -> None:
        if not os.path.lexists(path):
            self.made.add(path)

    def _is_kept(self, path: str) -> bool:
        if path in self.made or _EXPENDABLE.search(path) or f"{path}/".startswith(self.may_change):
            return False
        try:
            found = os.lstat(path)
        except OSError:
            return False
        if self.shared_since is not None and _birth(path, found) > self.shared_since:
            return False
        if stat.S_ISREG(found.st_mode):
            return bool(found.st_size) or not path.endswith(".lock")
        return stat.S_ISDIR(found.st_mode) or stat.S_ISLNK(found.st_mode)

    def remove_temporary(self) -> None:
        """A program that is stopped cannot remove its temporary folders itself."""
        temporary = os.path.realpath(tempfile.gettempdir())
        for path in self.made:
            folder, name = os.path.split(path)
            if folder == temporary and name.startswith(_TEMPORARY):
                shutil.rmtree(path, ignore_errors=True)

    def left_behind(self) -> list[str]:
        """A new folder stands for all that is in it."""
        return sorted(
            path
            for path in self.made
            if os.path.dirname(path) not in self.made
            and os.path.lexists(path)
            and not _EXPENDABLE.search(f"{path}/")
            and not _is_an_empty_folder(path)
        )


def _entry(path: str) -> str:
    """With links resolved, except for the last part."""
    folder, name = os.path.split(path.rstrip("/"))
    return os.path.normpath(os.path.join(os.path.realpath(folder), name))


def _birth(path: str, found: os.stat_result) -> float:
    """0 if it is unknown. On Linux, only statx(2) tells."""
    statx, answer = getattr(ctypes.CDLL(None), "statx", None), ctypes.create_string_buffer(256)
    if statx is None or statx(0, os.fsencode(path), _NO_FOLLOWING, _BIRTH, answer):
        return float(getattr(found, "st_birthtime", 0))
    known, seconds, nanoseconds = struct.unpack_from("I76xqI", answer)
    return float(seconds + nanoseconds / 1e9) if known & _BIRTH else 0


def _is_an_empty_folder(path: str) -> bool:
    try:
        return not os.listdir(path)
    except OSError:
        return False
