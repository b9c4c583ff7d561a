"""The body of an HTTP reply: taken up again where it breaks off, and decoded."""

from __future__ import annotations

import io
import re
import time
import zlib
from collections.abc import Callable
from typing import Any
from urllib.parse import urlsplit

from _native.system.errors import pass_on_interrupt
from datapipes.core import streams
from datapipes.readers import compression
from datapipes.readers.errors import FileFormatError

PAUSE_S = 0.25  # doubled at each try that brings nothing
_CODINGS = {"gzip": "gzip", "x-gzip": "gzip", "deflate": "zlib", "zstd": "zstd"}
_RANGE = re.compile(r"bytes (\d+)-(\d+)/(\d+|\*)")


class Body:
    """Reads like urllib3's response, whose attributes it has. `again(headers)` asks once more."""

    def __init__(self, reply: Any, again: Callable[[dict[str, str]], Any], retries: int) -> None:
        self._first = self._reply = reply
        self._again, self._retries, self._position = again, retries, 0
        self._tried_at, self._tries = 0, 0

    def __getattr__(self, name: str) -> Any:
        return getattr(self._first.raw, name)

    def close(self) -> None:
        self._reply.close()

    def read(self, size: int | None = None) -> bytes:
        return (
            b"".join(iter(lambda: self._next("read", 1 << 22), b""))
            if size is None
            else self.read1(size)
        )

    def read1(self, size: int) -> bytes:
        return self._next("read1", size)

    def _next(self, method: str, size: int) -> bytes:
        while True:
            try:
                data: bytes = getattr(self._reply.raw, method)(size)
            except Exception as error:
                pass_on_interrupt(error)
                if isinstance(error, MemoryError) or not self._resumed():
                    raise
            else:
                self._position += len(data)
                return data

    def _resumed(self) -> bool:
        """Only where the server has said which version of the file this is."""
        version = _version(self._first)
        if version is None or self._first.status_code != 200:
            return False
        if self._position > self._tried_at:
            self._tried_at, self._tries = self._position, 0
        self._reply.close()
        while self._tries < self._retries:
            time.sleep(PAUSE_S * (2**self._tries - 1))
            self._tries += 1
            reply = self._again({"Range": f"bytes={self._position}-", "If-Range": version})
            if not isinstance(reply, Exception):
                self._reply = reply
                return self._goes_on(reply)
        return False

    def _goes_on(self, reply: Any) -> bool:
        first = self._first
        if reply.status_code not in (200, 206):
            return False
        is_alike = reply.headers.get("Content-Encoding") == first.headers.get("Content-Encoding")
        if _version(reply) != _version(first) or not is_alike:
            raise OSError("it broke off, and the file has changed on the server since") from None
        if reply.status_code == 200:  # it knows no ranges
            left = self._position
            while left and (data := reply.raw.read(min(left, 1 << 20))):
                left -= len(data)
            return not left and _length(reply) == _length(first)
        part = _RANGE.fullmatch(reply.headers.get("Content-Range", ""))
        if part is None or int(part[1]) != self._position:
            return False
        end = str(int(part[2]) + 1)
        is_rest = end == (_length(first) or part[3]) and part[3] in (end, "*")
        return is_rest and _length(reply) == str(int(end) - self._position)


def _version(reply: Any) -> str | None:
    """A weak ETag allows for other bytes."""
    tag = reply.headers.get("ETag")
    return tag if tag and not tag.startswith("W/") else reply.headers.get("Last-Modified")  # type: ignore[no-any-return]


def _length(reply: Any) -> str | None:
    return reply.headers.get("Content-Length")  # type: ignore[no-any-return]


def is_part(reply: Any) -> bool:
    """Has the server sent a part of the file, unasked?"""
    if reply.status_code != 206 or "Range" in reply.request.headers:
        return False
    part = _RANGE.fullmatch(reply.headers.get("Content-Range", ""))
    return part is None or part[1] != "0" or str(int(part[2]) + 1) != part[3]


def is_transcoded(reply: Any) -> bool:
    """Cloud Storage gunzips what is stored as gzip, unless the client accepts gzip."""
    stored = reply.headers.get("x-goog-stored-content-encoding", "")
    return stored.lower() == "gzip" and "Content-Encoding" not in reply.headers


def decoded(url: str, reply: Any, body: Any) -> Any:
    """`body` without a compression that the caller has not asked for.

    Unlike urllib3's decoders, ours notice data that is cut off.
    """
    plain = body
    for coding in reversed(reply.headers.get("Content-Encoding", "").lower().split(",")):
        coding = coding.strip()
        if coding in ("br", "compress"):
            cause = f"the server sends it as {coding}, although the plain file was asked for"
            raise FileFormatError.at(url, None, cause)
        if coding in _CODINGS and _length(reply) != "0" and not _is_the_file(url, coding, plain):
            plain = compression.decompressed(url, plain, _CODINGS[coding])
    return body if plain is body else _Decoded(plain, body)


def _is_the_file(url: str, coding: str, body: Any) -> bool:
    """Servers often label `a.gz` as gzip on top of the file. It is so only if gzip is inside."""
    endings = {"gzip": (".gz", ".tgz"), "zstd": (".zst", ".tzst")}.get(_CODINGS[coding], ())
    if not urlsplit(url).path.lower().endswith(endings):
        return False
    try:
        return coding == "zstd" or zlib.decompressobj(31).decompress(body.peek(), 2) != b"\x1f\x8b"
    except zlib.error:
        return True


class _Decoded(io.BufferedReader):
    is_decoded = True  # `decompress` has nothing left to do

    def __init__(self, plain: Any, body: Any) -> None:
        super().__init__(plain.detach(), streams.BLOCK_SIZE)
        self._body = body

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(self._body, name)

    def close(self) -> None:
        super().close()
        self._body.close()
