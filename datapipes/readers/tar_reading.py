"""The files in a tar archive. Imported on first use, as `tarfile` is slow to load."""

from __future__ import annotations

import copy
import io
import re
import shutil
import tarfile
import tempfile
import threading
import zlib
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

from datapipes.core import streams
from datapipes.readers import binary, compression, limits, members
from datapipes.readers.errors import FileFormatError

# Going back in a compressed archive means starting again, so more is worth keeping in memory.
_SMALL_IF_COMPRESSED = 16 * members.SMALL
# A file or a pax header, with an octal size, and with no prefix to its name.
_USUAL_HEADER = re.compile(rb"(?s)(.{100}).{24}([0-7]{11})\0.{12}([0-7]{6})\0 ([0x]).{188}\0.{166}")
_DESCRIBING = (b"x", b"g", b"X", b"L", b"K")  # pax headers, and GNU's long names
_OUT_OF_REACH = (
    "out of reach in a stream that cannot seek. Save the archive first, as with on_disk_cache, "
    "pack it with tar --dereference --hard-dereference"
)
_tarfile: Any = tarfile  # its header errors have no type stubs


class _StrictHeader(tarfile.TarInfo):
    """`tarfile` takes a cut-off or damaged header for the archive's end."""

    @classmethod
    def fromtarfile(cls, tarfile: Any) -> Any:
        try:
            header = super().fromtarfile(tarfile)
        except _tarfile.EOFHeaderError:
            tarfile.ended = True
            raise
        except (_tarfile.EmptyHeaderError, _tarfile.TruncatedHeaderError):
            if tarfile.ended:
                raise _tarfile.EmptyHeaderError from None
            cause = "the archive is cut off"
        except (_tarfile.HeaderError, _tarfile.ReadError, RecursionError) as error:
            cause = f"not a valid tar header ({error})"
        else:
            tarfile.ended = False
            if header.size >= 0:
                return header
            cause = "not a valid tar header (negative size)"
        raise FileFormatError.at(tarfile.label, f"byte {tarfile.offset}", cause)

    def _proc_member(self, archive: Any) -> Any:
        """`tarfile` reads into memory whatever a header says of itself."""
        if self.type not in _DESCRIBING and self.type != tarfile.GNUTYPE_SPARSE:
            return super()._proc_member(archive)  # type: ignore[misc]
        file = archive.fileobj
        if type(file) is not _Rationed:  # one header may lead to the next
            archive.fileobj = _Rationed(file, archive.label, archive.offset)
        try:
            return super()._proc_member(archive)  # type: ignore[misc]
        finally:
            archive.fileobj = file


class _Rationed:
    def __init__(self, file: Any, name: str, offset: int) -> None:
        self.file, self.name, self.offset, self.left = file, name, offset, limits.HEADER_BYTES
        self.tell, self.seek = file.tell, file.seek

    def read(self, size: int) -> bytes:
        self.left -= size
        if self.left < 0 or size < 0:
            cause = f"a member's header is longer than {limits.HEADER_BYTES >> 20} MiB, or damaged"
            raise FileFormatError.at(self.name, f"byte {self.offset}", cause)
        return self.file.read(size)  # type: ignore[no-any-return]


class _BriefHeader(_StrictHeader):
    """Has only a name, a type and a size: `tarfile` spends most of its time on the other fields."""

    @classmethod
    def frombuf(cls, buf: Any, encoding: str | None, errors: str) -> Any:
        usual = _USUAL_HEADER.fullmatch(buf)
        if usual is not None:
            name, size, checksum, kind = usual.groups()
            # The checksum adds up the bytes, with spaces for itself. So does half of Adler-32.
            total = (zlib.adler32(buf, 0) & 0xFFFF) - sum(buf[148:156]) + 8 * ord(" ")
            if total == int(checksum, 8):
                header = cls(name.partition(b"\0")[0].decode(encoding or "utf-8", errors))
                header.type, header.size = kind, int(size, 8)
                return header
        return super().frombuf(buf, encoding, errors)  # type: ignore[arg-type]


class Archive(tarfile.TarFile):
    """Reads on past an end marker, which finds joined archives and checks gzip's checksum."""

    ended = False

    def __init__(self, name: str, file: Any, kind: str | None) -> None:
        """`kind` is a compression, None for none, or `"*"` to find out."""
        if kind == "*":
            head, file = binary.peek(file, tarfile.BLOCKSIZE)
            kind = compression.detect(head)
        if kind in ("gzip", "bz2", "lzma", "zstd"):
            file = compression.decompressed(name, file, kind)
        self.label = name
        self.sequential = binary.is_computed(file) or not binary.is_seekable(file)
        if not binary.is_seekable(file):
            file = _Forward(file)
        self.begin = file.tell()
        super().__init__(name, fileobj=file, tarinfo=_StrictHeader, ignore_zeros=True)


class _Forward:
    """Gives a stream the `tell` and the forward `seek` that `tarfile` needs."""

    def __init__(self, file: Any) -> None:
        self.file, self.position = file, 0

    def read(self, size: int) -> bytes:
        data = binary.read_up_to(self.file, size)
        self.position += len(data)
        return data

    def tell(self) -> int:
        return self.position

    def seek(self, position: int) -> None:
        if position < self.position:
            raise io.UnsupportedOperation("the archive's stream cannot go back")
        while self.position < position:
            if not self.read(min(position - self.position, streams.BLOCK_SIZE)):
                break


class _LargeMember(binary.Positioned):
    """A window on the archive, read on demand."""

    def __init__(self, name: str, file: Any, header: tarfile.TarInfo, lock: Any) -> None:
        self.name, self.file, self.header, self.lock = name, file, header, lock
        self.spilled: Any = None
        self.spilled_from = header.size

    def seekable(self) -> bool:
        return binary.is_seekable(self.file)

    def size(self) -> int:
        return self.header.size

    def readinto(self, buffer: Any, /) -> int:
        with self.lock:
            data = self._read(self.position, min(len(buffer), self.size() - self.position))
        buffer[: len(data)] = data
        self.position += len(data)
        return len(data)

    def readall(self) -> bytes:
        with self.lock:
            data = self._read(self.position, self.size() - self.position)
        self.position += len(data)
        return data

    def spill(self) -> None:
        """Keep the unread part in a temporary file, as the archive is about to move past it."""
        with self.lock:
            start, kept = self.position, streams.StreamWrapper(tempfile.TemporaryFile())  # noqa: SIM115
            for at in range(start, self.size(), members.SMALL):
                kept.write(self._read(at, min(members.SMALL, self.size() - at)))
            self.spilled, self.spilled_from = kept, start

    def close(self) -> None:
        self.spilled = None
        super().close()

    def _read(self, at: int, size: int) -> bytes:
        if size <= 0:
            return b""
        if at < self.spilled_from:
            return _content(self.name, self.file, self.header, at, size)
        self.spilled.seek(at - self.spilled_from)
        return self.spilled.read(size)  # type: ignore[no-any-return]


def _as_stored(header: Any) -> Any:
    """The archive has a sparse file without its holes."""
    if header.sparse is not None:
        header = copy.copy(header)
        header.size = sum(size for _, size in header.sparse)
    return header


def _reader(stored: _LargeMember, header: Any) -> io.BufferedReader:
    if header.sparse is None:
        return io.BufferedReader(stored, streams.BLOCK_SIZE)
    header = copy.copy(header)
    header.offset_data = 0
    return _tarfile.ExFileObject(SimpleNamespace(fileobj=stored), header)  # type: ignore[no-any-return]


def _content(name: str, file: Any, header: tarfile.TarInfo, at: int, size: int) -> bytes:
    file.seek(header.offset_data + at)
    data = binary.read_up_to(file, size)
    if len(data) < size:
        cause = f"the archive is cut off within the member's {header.size} bytes"
        raise FileFormatError.at(name, f"member {header.name!r}", cause)
    return data


def _headers(
    name: str, archive: Any, lock: Any, start: int | None, note: Callable[[int], None]
) -> Iterator[tarfile.TarInfo]:
    if archive.firstmember is None:  # somebody has read from it already, or it is empty
        yield from archive
        return
    if isinstance(archive, Archive):
        archive.tarinfo = _BriefHeader
    if start is not None:
        archive.firstmember, archive.offset = None, start
    place = None
    while True:
        if archive.firstmember is None and not archive.pax_headers:
            note(archive.offset)
        try:
            with lock:
                header = archive.next()
        except tarfile.TarError as error:
            raise FileFormatError.at(name, place, "the archive is cut off") from error
        if header is None:
            return
        archive.members.clear()  # or memory would grow with the archive
        place = f"member {header.name!r}"
        yield header


class _Links:
    """Where the content of each link is. It takes a pass over the archive, at the first link."""

    def __init__(self, name: str, archive: Any, sequential: bool) -> None:
        self.file = archive.fileobj
        self.file.seek(getattr(archive, "begin", 0))
        again = Archive(name, self.file, None)
        self.targets: dict[int, tarfile.TarInfo | None] = {}  # by offset; None for a folder
        self._find(_headers(name, again, threading.Lock(), None, lambda offset: None))
        if sequential:
            self._set_aside(again)

    def _find(self, headers: Iterator[tarfile.TarInfo]) -> None:
        files: dict[str | None, tarfile.TarInfo] = {}
        names, symlinks, unresolved = [], {}, {}
        for header in headers:
            member = members.plain(header.name)
            names.append(f"{member}/" if header.isdir() else member)
            if header.isfile():
                files[member] = header
            elif header.issym():
                symlinks[member], unresolved[header.offset_data] = header.linkname, member
            elif header.islnk() and (target := members.plain(header.linkname)) in files:
                files[member] = self.targets[header.offset_data] = files[target]
            elif header.islnk():
                unresolved[header.offset_data] = target
        folders = members.folders_of(names)
        for offset, member in unresolved.items():
            if (end := members.followed(member, symlinks)) in files or end in folders:
                self.targets[offset] = files.get(end)

    def _set_aside(self, archive: Any) -> None:
        """Copy the targets to a temporary file, or each link would mean starting again."""
        self.file = streams.StreamWrapper(tempfile.TemporaryFile())  # noqa: SIM115
        for header in sorted(filter(None, {*self.targets.values()}), key=lambda h: h.offset_data):
            start = self.file.tell()
            shutil.copyfileobj(archive.extractfile(header), self.file)
            header.offset_data, header.sparse = start, None


def files(
    name: str, archive: Any, start: int | None, note: Callable[[int], None]
) -> Iterator[tuple[str, Any]]:
    """The path and content of each file or link to one. `note` gets offsets that do for `start`."""
    lock, links = threading.Lock(), None
    sequential = getattr(archive, "sequential", True)
    small = _SMALL_IF_COMPRESSED if sequential else members.SMALL
    for header in _headers(name, archive, lock, start, note):
        file, member = archive.fileobj, header.name
        if not (header.isfile() or header.islnk() or header.issym()):
            continue
        path = members.path_of(name, member)
        if not header.isfile():
            if links is None and binary.is_seekable(file):
                with lock:
                    links = _Links(name, archive, sequential)
            if links is None or header.offset_data not in links.targets:
                why = _OUT_OF_REACH if links is None else members.NOT_INSIDE
                yield path, members.broken_link(name, member, header.linkname, why)
                continue
            if (target := links.targets[header.offset_data]) is None:
                continue  # a folder's files come under their own names
            file, header = links.file, target
        if header.sparse is None and header.size <= small:
            with lock:
                content = _content(name, file, header, 0, header.size)
            if not members.is_macos_metadata(member, content):
                yield path, io.BytesIO(content)
        else:
            large = _LargeMember(name, file, _as_stored(header), lock)
            yield path, _reader(large, header)
            if sequential and file is archive.fileobj and not large.closed:
                large.spill()
