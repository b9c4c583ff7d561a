"""The files in a zip archive. Imported on first use, as `zipfile` is slow to load."""

from __future__ import annotations

import contextlib
import errno
import functools
import io
import stat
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
    links = None
    for number, header in enumerate(archive.infolist()[start:], start):
        note(number)
        member = _name_of(header)
        if member.endswith("/"):
            continue
        path = members.path_of(name, member)
        if _is_link(header):
            links = links or _Links(name, archive)
            target = members.followed(members.plain(member), links.symlinks)
            if target in links.folders:  # whose files come under their own names
                continue
            if target not in links.files:
                shown = links.symlinks[members.plain(member)]
                yield path, members.broken_link(name, member, shown, members.NOT_INSIDE)
                continue
            header = links.files[target]
        if header.flag_bits & _ENCRYPTED and not archive.pwd:
            raise FileFormatError.at(name, f"member {member!r}", "it is encrypted")
        pieces = functools.partial(_pieces, name, archive, header)
        if header.file_size > members.SMALL:
            yield path, binary.from_pieces(pieces, repeatable=True)
        elif not members.is_macos_metadata(member, content := b"".join(pieces())):
            yield path, io.BytesIO(content)


def _is_link(header: zipfile.ZipInfo) -> bool:
    return stat.S_ISLNK(header.external_attr >> 16 & 0xFFFF)


class _Links:
    """What it takes to follow an archive's links. The content of each is its target's name."""

    def __init__(self, name: str, archive: zipfile.ZipFile) -> None:
        self.files: dict[str | None, zipfile.ZipInfo] = {}
        self.symlinks: dict[str, str] = {}
        self.folders = members.folders_of(map(_name_of, archive.infolist()))
        for header in archive.infolist():
            member = members.plain(_name_of(header))
            if _is_link(header):
                self.symlinks[member] = next(_pieces(name, archive, header)).decode(
                    errors="replace"
                )
            else:
                self.files[member] = header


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
