"""Binary files made from others: peeked at, made seekable, or computed a piece at a time."""

from __future__ import annotations

import io
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from typing import Any

from datapipes.core import streams
from datapipes.core.streams import StreamWrapper
from datapipes.readers import text

_MOST_AT_ONCE = 1 << 24


def sources(items: Iterable[Any]) -> Iterator[tuple[str, StreamWrapper, Any]]:
    """Each `(name, stream)` as its name, a parent for the streams made from it, and its bytes.

    The stream closes when the caller has moved on and the last of those children has closed.
    """
    for name, stream in map(streams.named, items):
        parent = stream if isinstance(stream, StreamWrapper) else StreamWrapper(stream)
        try:
            yield str(name), parent, text.binary(name, parent)
        finally:
            parent.autoclose()


def is_seekable(file: Any) -> bool:
    return hasattr(file, "seekable") and bool(file.seekable())


def read_up_to(file: Any, size: int) -> bytes:
    """`size` bytes, or all that are left. Memory follows what arrives, not what a header claims."""
    piece: bytes = file.read(size if size < _MOST_AT_ONCE else _MOST_AT_ONCE)
    if len(piece) == size:
        return piece
    pieces = [piece]
    while piece and (size := size - len(piece)):
        pieces.append(piece := file.read(min(size, _MOST_AT_ONCE)))
    return b"".join(pieces)


def skip(file: Any, size: int) -> None:
    if size and is_seekable(file):
        file.seek(size, io.SEEK_CUR)
        return
    while size and (piece := file.read(min(size, 1 << 20))):
        size -= len(piece)


def peek(file: Any, size: int) -> tuple[bytes, Any]:
    """The next `size` bytes, and a file that still has them to read."""
    if is_seekable(file):
        start = file.tell()
        head = read_up_to(file, size)
        file.seek(start)
        return head, file
    head = read_up_to(file, size)
    return head, from_pieces(lambda: chain([head], streams.blocks(file)), repeatable=False)


def made_seekable(file: Any) -> Any:
    """`file`, or if it cannot seek, a temporary copy that goes when it is dropped."""
    if is_seekable(file):
        return file
    import tempfile

    copy = StreamWrapper(tempfile.TemporaryFile())  # noqa: SIM115
    copy.writelines(streams.blocks(file))
    copy.seek(0)
    return copy


def from_pieces(start: Callable[[], Iterator[bytes]], repeatable: bool) -> io.BufferedReader:
    """A file of what `start()` yields. If it is `repeatable`, the file seeks by starting again."""
    return io.BufferedReader(_Pieces(start, repeatable), streams.BLOCK_SIZE)


def is_computed(file: Any) -> bool:
    """Whether `file` came from `from_pieces`, so that going back in it is slow."""
    return isinstance(getattr(file, "raw", None), _Pieces)


class Positioned(io.RawIOBase):
    """A readable file whose `seek` only notes the position, for `readinto` to reach."""

    position = 0

    def size(self) -> int:
        raise NotImplementedError

    def readable(self) -> bool:
        return True

    def tell(self) -> int:
        return self.position

    def seek(self, offset: int, whence: int = io.SEEK_SET, /) -> int:
        if whence != io.SEEK_SET:
            offset += self.position if whence == io.SEEK_CUR else self.size()
        self.position = max(0, offset)
        return self.position


class _Pieces(Positioned):
    def __init__(self, start: Callable[[], Iterator[bytes]], repeatable: bool) -> None:
        self.start, self.repeatable = start, repeatable
        self.pieces: Iterator[bytes] | None = None
        self.piece, self.end = b"", 0  # the latest piece, and the position just after it
        self.failure: BaseException | None = None

    def seekable(self) -> bool:
        return self.repeatable

    def size(self) -> int:
        while self._advance():
            pass
        return self.end

    def readinto(self, buffer: Any, /) -> int:
        part = self._take(len(buffer))
        buffer[: len(part)] = part
        return len(part)

    def readall(self) -> bytes:
        return b"".join(iter(lambda: self._take(1 << 30), b""))

    def close(self) -> None:
        self.pieces, self.failure = None, None
        super().close()

    def _take(self, most: int) -> memoryview:
        if self.position < self.end - len(self.piece):
            self.pieces, self.piece, self.end, self.failure = None, b"", 0, None
        while self.position >= self.end:
            if not self._advance():
                return memoryview(b"")
        part = memoryview(self.piece)[self.position - self.end :][:most]
        self.position += len(part)
        return part

    def _advance(self) -> bool:
        if self.failure is not None:  # a generator that has raised would look like the end
            raise self.failure
        if self.pieces is None:
            self.pieces = self.start()
        try:
            piece = next(self.pieces, None)
        except BaseException as error:
            self.failure = error
            raise
        if piece is not None:
            self.piece, self.end = piece, self.end + len(piece)
        return piece is not None
