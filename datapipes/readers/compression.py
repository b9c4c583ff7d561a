"""Streaming decompression of gzip, zlib, bzip2, xz and zstd.

The standard library's file classes read an empty file as empty data, and bzip2's and xz's take a
damaged later part for the end. So the loop around its decompressors is ours.
"""

from __future__ import annotations

import io
import sys
from collections.abc import Iterator
from importlib import import_module
from typing import Any

from datapipes.core import streams
from datapipes.readers import binary
from datapipes.readers.errors import FileFormatError

_SIGNATURES = {b"\x1f\x8b": "gzip", b"BZh": "bz2", b"\xfd7zXZ\0": "lzma", b"\x5d\0\0": "lzma"}
_SIGNATURES |= {
    b"\x28\xb5\x2f\xfd": "zstd",
    b"\x50\x2a\x4d\x18": "zstd",
}  # pzstd begins with a note
_PIECE_SIZE = 1 << 17


def detect(head: bytes) -> str | None:
    """`"gzip"`, `"bz2"`, `"lzma"`, `"zstd"`, `"tar"` or `"zip"`, by a file's first 512 bytes."""
    if head[257:262] == b"ustar":
        return "tar"
    if head.startswith((b"PK\x03\x04", b"PK\x05\x06")):
        return "zip"
    return next((kind for start, kind in _SIGNATURES.items() if head.startswith(start)), None)


def is_zlib(head: bytes) -> bool:
    """Its signature is so short that the bytes after it must decompress too."""
    import zlib

    try:
        zlib.decompressobj().decompress(head, 1 << 16)
    except zlib.error:
        return False
    return len(head) >= 8


def decompressed(name: str, file: Any, kind: str) -> io.BufferedReader:
    """A file that decompresses as it is read. It can seek, slowly, if `file` can."""
    origin = file.tell() if binary.is_seekable(file) else None

    def start() -> Iterator[bytes]:
        if origin is not None:
            file.seek(origin)
        return _pieces(name, file, kind)

    return binary.from_pieces(start, repeatable=origin is not None)


def _new_decompressor(kind: str) -> tuple[Any, type[Exception]]:
    if kind in ("gzip", "zlib"):
        import zlib

        return zlib.decompressobj(zlib.MAX_WBITS | 16 * (kind == "gzip")), zlib.error
    if kind == "zstd":
        zstd = import_module(
            "compression.zstd" if sys.version_info >= (3, 14) else "backports.zstd"
        )
        options = {zstd.DecompressionParameter.window_log_max: 31}  # as `zstd --long=31` writes
        return zstd.ZstdDecompressor(options=options), zstd.ZstdError
    if kind == "bz2":
        import bz2

        return bz2.BZ2Decompressor(), OSError
    import lzma

    return lzma.LZMADecompressor(), lzma.LZMAError


def _pieces(name: str, file: Any, kind: str) -> Iterator[bytes]:
    decompressor, fault = _new_decompressor(kind)
    offset = 0
    for data in streams.blocks(file):
        offset += len(data)
        while True:
            if decompressor.eof:  # padding or another part may follow, as from `cat a.gz b.gz`
                if not (data := data.lstrip(b"\0")):
                    break
                decompressor, _ = _new_decompressor(kind)
            try:
                piece = decompressor.decompress(data, _PIECE_SIZE)
            except fault as error:
                cause = f"not valid {kind} data ({error})"
                raise FileFormatError.at(name, f"before byte {offset}", cause) from error
            yield piece
            if decompressor.eof:
                data = decompressor.unused_data
            else:  # zlib hands back the input that it has not used; the others keep it
                data = getattr(decompressor, "unconsumed_tail", b"")
                if not data and len(piece) < _PIECE_SIZE:
                    break
    if not decompressor.eof:
        raise FileFormatError.at(name, f"byte {offset}", f"the {kind} data is cut off")
