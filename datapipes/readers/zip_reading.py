"""The files in a zip archive. Imported on first use, as `zipfile` is slow to load."""

from __future__ import annotations

import contextlib
import errno
import functools
import io
import zipfile
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

from _native.system.errors import pass_on_interrupt
from datapipes.readers import binary, members
from datapipes.readers.errors import FileFormatError

_ENCRYPTED, _UTF8_NAME = 0x1, 0x800


def _raise_explained(name: str, place: str | None, error: Exception) -> NoReturn:
    """Damage shows as a dozen kinds of error. Those of the machine or the source pass unchanged."""
    pass_on_interrupt(error)
    of_source = isinstance(error, OSError) and (
        type(error) is not OSError or error.errno not in (None, errno.EINVAL)
    )
    if of_source or isinstance(error, FileFormatError | MemoryError):
        raise error
    cause = f"the zip archive is damaged, cut off or of an unknown kind ({error})"
    raise FileFormatError.at(name, place, cause) from error


def open_archive(name: str, file: Any) -> zipfile.ZipFile:
    file = binary.made_seekable(file)  # the list of members is at the end
    try:
        return zipfile.ZipFile(file)
    except Exception as error:
        _raise_explained(name, "list of members", error)


def files(
    name: str, archive: zipfile.ZipFile, start: int, note: Callable[[int], None]
) -> Iterator[tuple[str, Any]]:
    """The path and the content of each file from the member `start` on. `note` gets each number."""
    for number, header in enumerate(archive.infolist()[start:], start):
        note(number)
        member = _name_of(header)
        if member.endswith("/"):
            continue
        path = members.path_of(name, member)
        if header.flag_bits & _ENCRYPTED and not archive.pwd:
            raise FileFormatError.at(name, f"member {member!r}", "it is encrypted")
        pieces = functools.partial(_pieces, name, archive, header)
        if header.file_size > members.SMALL:
            yield path, binary.from_pieces(pieces, repeatable=True)
        elif not members.is_macos_metadata(member, content := b"".join(pieces())):
            yield path, io.BytesIO(content)


def _name_of(header: zipfile.ZipInfo) -> str:
    member = header.filename
    if not member.isascii() and not header.flag_bits & _UTF8_NAME:
        with contextlib.suppress(UnicodeError):  # macOS writes UTF-8 without saying so
            member = member.encode("cp437").decode()
    return member.replace("\\", "/")  # as some Windows programs write it


def _pieces(name: str, archive: zipfile.ZipFile, header: zipfile.ZipInfo) -> Iterator[bytes]:
    size = 1 << 17
    try:
        with archive.open(header) as file:
            while len(piece := file.read(size)) == size:
                yield piece
    except Exception as error:
        _raise_explained(name, f"member {header.filename!r}", error)
    yield piece
