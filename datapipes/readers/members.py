"""The rules that the members of tar and zip archives share."""

from __future__ import annotations

import os
import posixpath
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from datapipes.readers import binary
from datapipes.readers.errors import FileFormatError

# A member up to this size is read at once. It can then be shuffled, pickled or read by any thread.
SMALL = 1 << 20
NOT_INSIDE = "no file in the archive. Pack that file too"
_MOST_HOPS = 40  # as in Linux


def path_of(archive: str, member: str) -> str:
    """A path under `archive`, whatever the member calls itself."""
    inner = member.lstrip("/")
    if ".." in inner or inner[:1] in ".\\":
        # Backslashes count, as `webdataset` and Windows take them for slashes.
        for spelling in (inner, inner.replace("\\", "/").lstrip("/")):
            if posixpath.normpath(spelling).partition("/")[0] in (".", ".."):
                cause = "its name does not lie inside the archive"
                raise FileFormatError.at(archive, f"member {member!r}", cause)
    return os.path.normpath(f"{archive}/{inner}" if archive else inner)


def is_macos_metadata(member: str, content: bytes) -> bool:
    """macOS puts a `._name` with its extended attributes beside each file that it archives."""
    return content.startswith(b"\0\5\26\7") and posixpath.basename(member).startswith("._")


def plain(member: str) -> str:
    """One spelling for `a/b`, `./a/b` and `/a//b/`."""
    return posixpath.normpath(member.lstrip("/"))


def folders_of(names: Iterable[str]) -> set[str]:
    """The plain names of the members' folders, which an archive need not list."""
    folders = {"."}
    for name in names:
        while (folder := plain(name := posixpath.dirname(name))) not in folders:
            folders.add(folder)
    return folders


def followed(member: str, symlinks: Mapping[str, str]) -> str | None:
    """The plain name that `member` leads to; None if it leaves the archive or goes in a circle."""
    done: list[str] = []
    left, hops = member.split("/")[::-1], 0
    while left:
        part = left.pop()
        if part == "..":
            if not done:
                return None
            done.pop()
        elif (target := symlinks.get("/".join([*done, part]))) is not None:
            if (hops := hops + 1) > _MOST_HOPS or target.startswith("/"):
                return None
            left += target.split("/")[::-1]
        elif part not in ("", "."):
            done.append(part)
    return "/".join(done) or "."


def broken_link(archive: str, member: str, target: str, why: str) -> Any:
    """A stream that fails when it is read, so that a filter can still drop it by its name."""

    def fail() -> Iterator[bytes]:
        cause = f"it is a link to {target!r}, which is {why}, or leave the link out with .filter()"
        raise FileFormatError.at(archive, f"member {member!r}", cause)

    return binary.from_pieces(fail, repeatable=False)
