"""In place of `flock` on a file system without it: a file that names the process with the lock."""

from __future__ import annotations

import contextlib
import errno
import os

NO_FLOCK = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP, errno.ENOTSUP, errno.EINVAL)


def take(path: str, from_this_process: bool = False) -> bool:
    """Become the owner, unless there is one that is not known to be dead."""
    owner = _read(path)
    if owner == _this_process():
        return from_this_process
    if owner is not None:
        if _may_live(owner):
            return False
        aside = f"{path}.{os.getpid()}.new"
        with contextlib.suppress(FileNotFoundError):
            os.rename(path, aside)
            if _read(aside) != owner:  # another process has only just taken it
                os.rename(aside, path)
                return False
            os.unlink(aside)
    try:
        with open(path, "x", encoding="utf-8") as file:
            file.write(_this_process())
    except FileExistsError:
        return False
    return True


def give_up(path: str) -> None:
    if _read(path) == _this_process():
        os.unlink(path)


def is_held(path: str) -> bool:
    owner = _read(path)
    return owner is not None and _may_live(owner)


def _this_process() -> str:
    return f"{os.getpid()} {os.uname().nodename}"


def _read(path: str) -> str | None:
    try:
        with open(path, encoding="utf-8", errors="replace") as file:
            return file.read()
    except FileNotFoundError:
        return None


def _may_live(owner: str) -> bool:
    pid, _, host = owner.partition(" ")
    try:
        if host == os.uname().nodename:
            os.kill(int(pid), 0)
    except ProcessLookupError:
        return False
    except (PermissionError, ValueError, OverflowError):
        pass
    return True
