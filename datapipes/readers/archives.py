"""Pipes that open archives and compressed files."""

from __future__ import annotations

import enum
import io
from collections.abc import Iterable, Iterator
from functools import partial
from typing import Any, ClassVar

from datapipes.bases.classes import IterDataPipe, Resumable, functional_datapipe
from datapipes.core import arguments
from datapipes.core.streams import StreamWrapper
from datapipes.readers import binary, compression
from datapipes.readers.errors import FileFormatError
from datapipes.readers.files import NominalLength
from datapipes.resuming.expanding import Spot, reading
from datapipes.resuming.place import Place
from instrument import set_key
from instrument.base.urls import expect_members

Named = tuple[str, StreamWrapper]

_TAR_MODES = {"r": "*"} | {
    f"r{separator}{ending}": kind
    for separator in ":|"
    for ending, kind in {
        "*": "*",
        "": None,
        "gz": "gzip",
        "bz2": "bz2",
        "xz": "lzma",
        "zst": "zstd",
    }.items()
}


class _Unpacker(NominalLength[Named]):
    def _open_pass(self, at: Place) -> Iterator[Named]:
        return reading(at, self.datapipe, self._read)

    def _read(self, item: object, spot: Spot) -> Iterator[Named]:
        for name, parent, file in binary.sources([item]):
            expect_members(name)
            start = None if self._one_for_one else spot.open(name, parent)
            # Through map, so that no variable here keeps a dropped member open.
            yield from map(partial(_member, parent), self._files(name, file, spot, start))

    def _files(self, name: str, file: Any, spot: Spot, start: Any) -> Iterable[tuple[str, Any]]:
        raise NotImplementedError


def _member(parent: StreamWrapper, found: tuple[str, Any]) -> Named:
    path, file = found
    set_key(path)
    # What is in memory needs the archive no more, and can be pickled without it.
    return path, StreamWrapper(file, None if type(file) is io.BytesIO else parent, path)


@functional_datapipe("load_from_tar")
class TarArchiveLoader(_Unpacker):
    """Yields `(archive/member, stream)` for each file in each tar archive, compressed or not.

    >>> import io, tarfile
    >>> with tarfile.open(fileobj=(file := io.BytesIO()), mode="w:gz") as tar:
    ...     tar.addfile(tarfile.TarInfo("empty.txt"))
    >>> [path for path, stream in TarArchiveLoader([("a.tgz", io.BytesIO(file.getvalue()))])]
    ['a.tgz/empty.txt']

    Members may be read in any order, even from a source that cannot seek. A cut-off archive is an
    error, as is a member whose name leads out of it. A link has its target's content; if that
    cannot be had, reading the link is an error.

    A member of up to 1 MiB, or 16 MiB if the tar is compressed or cannot seek, is read at once and
    can be pickled. A larger one is read on demand. If such a tar moves on while a large member is
    still open, the rest of that member goes to a temporary file.

    The first link costs one more pass over the headers. A link cannot be read if its target is not
    in the archive or the tar cannot seek; `tar --dereference --hard-dereference` makes an archive
    without links. Links to folders and macOS's `._name` metadata files are skipped.

    A member called `/x` comes as `archive/x`. Archives that were joined end to end are all read.
    """

    _takes_any_items = _holds_items = True

    def __init__(
        self, datapipe: Iterable[tuple[str, Any]], mode: str = "r:*", length: int = -1
    ) -> None:
        super().__init__(datapipe, length)
        self.mode = arguments.choice("mode", mode, _TAR_MODES)

    def _files(self, name: str, file: Any, spot: Spot, start: Any) -> Iterable[tuple[str, Any]]:
        from tarfile import TarFile

        from datapipes.readers import tar_reading

        if not isinstance(file, TarFile):  # which `decompress` gives
            file = tar_reading.Archive(name, file, _TAR_MODES[self.mode])
        return tar_reading.files(name, file, start, spot.note)


@functional_datapipe("load_from_zip")
class ZipArchiveLoader(_Unpacker):
    """Yields `(archive/member, stream)` for each file in each zip archive.

    >>> import io, zipfile
    >>> with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
    ...     archive.writestr("b.txt", "text")
    >>> list(ZipArchiveLoader([("a.zip", file)]).read_from_stream())
    [('a.zip/b.txt', b'text')]

    A source that cannot seek is first copied to a temporary file. Links are as in a tar.

    Backslashes in members' names become slashes. An encrypted archive is an error.
    """

    _takes_any_items = _holds_items = True

    def _files(self, name: str, file: Any, spot: Spot, start: Any) -> Iterable[tuple[str, Any]]:
        from zipfile import ZipFile

        from datapipes.readers import zip_reading

        if not isinstance(file, ZipFile):
            file = zip_reading.open_archive(name, file)
        return zip_reading.files(name, file, start or 0, spot.note)


class _SingleFileLoader(_Unpacker):
    _kind: ClassVar[str]
    _extension: ClassVar[str]
    _one_for_one = True

    def _files(self, name: str, file: Any, spot: Spot, start: Any) -> Iterable[tuple[str, Any]]:
        path = name[: -len(self._extension)] if name.lower().endswith(self._extension) else name
        spot.note_end()
        yield path, compression.decompressed(name, file, self._kind)


@functional_datapipe("load_from_bz2")
class Bz2FileLoader(_SingleFileLoader):
    """Yields each name without its `.bz2`, and a stream that decompresses as it is read.

    >>> import bz2, io
    >>> list(Bz2FileLoader([("a.txt.bz2", io.BytesIO(bz2.compress(b"text")))]).readlines())
    [('a.txt', b'text')]
    """

    _kind, _extension = "bz2", ".bz2"


@functional_datapipe("load_from_xz")
class XzFileLoader(_SingleFileLoader):
    """Yields each name without its `.xz`, and a stream that decompresses as it is read.

    >>> import io, lzma
    >>> list(XzFileLoader([("a.txt.xz", io.BytesIO(lzma.compress(b"text")))]).readlines())
    [('a.txt', b'text')]
    """

    _kind, _extension = "lzma", ".xz"


class CompressionType(enum.Enum):
    GZIP = "gzip"
    LZMA = "lzma"
    TAR = "tar"
    ZIP = "zip"
    BZIP2 = "bz2"
    ZSTD = "zstd"
    ZLIB = "zlib"


_EXTENSIONS = {
    "tar": (".tar", ".tar.gz", ".tar.xz", ".tar.zst", ".tgz", ".txz", ".tzst"),
    "gzip": (".gz",),
    "lzma": (".xz", ".lzma"),
    "bz2": (".bz2",),
    "zip": (".zip",),
    "zstd": (".zst", ".zstd"),
    "zlib": (".zlib", ".zz"),
}


@functional_datapipe("decompress")
class Decompressor(Resumable[Named]):
    """Yields each name as it is, and a stream that decompresses as it is read.

    >>> import gzip, io
    >>> list(Decompressor([("a.GZ", io.BytesIO(gzip.compress(b"text")))]).readlines())
    [('a.GZ', b'text')]

    `file_type` is `"gzip"`, `"bz2"`, `"lzma"`, `"zstd"`, `"zlib"`, `"tar"` or `"zip"`. By default
    the extension decides, or else the first bytes. For an archive the stream wraps a `TarFile` or
    a `ZipFile`, which `load_from_tar` and `load_from_zip` accept.

    Names such as `a.b.tar.gz`, `a.tgz` and `a.txz` count as tar archives. Compressed files that
    were joined end to end are all read. Unlike in torchdata, an empty gzip file is an error, and so
    are stray bytes after the last part of a bz2 or xz file.
    """

    _one_for_one = True

    types = CompressionType

    def __init__(
        self,
        source_datapipe: Iterable[tuple[str, Any]],
        file_type: str | CompressionType | None = None,
    ) -> None:
        self.source_datapipe = arguments.iterable("source_datapipe", source_datapipe)
        if file_type is not None and not isinstance(file_type, CompressionType):
            kind = arguments.choice("file_type", str(file_type).lower(), _EXTENSIONS)
            file_type = CompressionType(kind)
        self.file_type = file_type

    def _open_pass(self, at: Place) -> Iterator[Named]:
        return self._each(at.input(self.source_datapipe))

    def _each(self, items: Iterable[Any]) -> Iterator[Named]:
        for name, parent, file in binary.sources(items):
            set_key(name)
            yield name, StreamWrapper(self._open(name, file), parent, name)

    def _open(self, name: str, file: Any) -> Any:
        by_name = (kind for kind, ends in _EXTENSIONS.items() if name.lower().endswith(ends))
        kind = self.file_type.value if self.file_type else next(by_name, None)
        was_decoded = getattr(file, "is_decoded", False)  # as it came over HTTP
        if kind is None or was_decoded:
            head, file = binary.peek(file, 512)
            kind = compression.detect(head) or ("zlib" if compression.is_zlib(head) else None)
            if kind is None and was_decoded:
                return file
            if kind is None:
                cause = "neither its extension nor its first bytes are of a known compression"
                raise FileFormatError.at(name, None, cause)
        if kind == "tar":
            from datapipes.readers import tar_reading

            return tar_reading.Archive(name, file, "*")
        if kind == "zip":
            from datapipes.readers import zip_reading

            return zip_reading.open_archive(name, file)
        return compression.decompressed(name, file, kind)


Extractor = Decompressor  # its older name
IterDataPipe.register_datapipe_as_function("extract", Decompressor)
