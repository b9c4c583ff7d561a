"""The rules that the members of tar and zip archives share."""

from __future__ import annotations

import os
import posixpath

from datapipes.readers.errors import FileFormatError

# A member up to this size is read at once. It can then be shuffled, pickled or read by any thread.
SMALL = 1 << 20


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
