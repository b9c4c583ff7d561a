"""Text from any stream: decoding and line ends are settled here alone.

Work is done a block at a time, so that no Python code runs for a line.
"""

from __future__ import annotations

import codecs
import io
from collections.abc import Callable, Generator, Iterator, Sequence
from itertools import chain
from typing import Any

from datapipes.core.streams import blocks, close, unwrapped
from datapipes.readers import limits
from datapipes.readers.encodings import HEAD_BYTES, encoding_of
from datapipes.readers.errors import FileFormatError
from instrument.base.urls import without_secrets

# `str.splitlines` breaks at these too, but a file's lines do not end at them.
_FALSE_BREAKS = "\v\f\x1c\x1d\x1e\x85\u2028\u2029"
_SIGNATURES = {
    b"\x1f\x8b": "is compressed with gzip: put .decompress() first",
    b"BZh91AY": "is compressed with bzip2: put .decompress() first",
    b"\xfd7zXZ": "is compressed with xz: put .decompress() first",
    b"\x28\xb5\x2f\xfd": "is compressed with zstd: put .decompress() first",
    b"PK\x03\x04": "is a zip archive or a spreadsheet",
    b"PAR1\x15": "is a Parquet file: use .read_parquet()",
}


class TextFile(io.TextIOWrapper):
    """A file opened as text, which finds its encoding and names itself when decoding fails.

    Until it is read, a reader may take its bytes instead and decode them by its own arguments.
    """

    def __init__(self, binary: io.BufferedReader, encoding: str | None) -> None:
        super().__init__(binary, encoding or "utf-8")
        self.bytes, self.given_encoding, self.unread = binary, encoding, True

    def _begin(self) -> None:
        if self.unread:
            self.unread = False
            self.reconfigure(encoding=encoding_of(self.bytes.peek(), self.given_encoding))

    def seek(self, cookie: int, whence: int = io.SEEK_SET, /) -> int:
        self._begin()
        return super().seek(cookie, whence)

    def read(self, size: int | None = -1, /) -> str:
        self._begin()
        try:
            return super().read(size)
        except UnicodeError as error:
            raise self._explained(error) from error

    def readline(self, size: int = -1, /) -> str:  # type: ignore[override]
        self._begin()
        try:
            return super().readline(size)
        except UnicodeError as error:
            raise self._explained(error) from error

    def __iter__(self) -> Iterator[str]:  # type: ignore[override]
        self._begin()
        try:
            yield from iter(super().readline, "")
        except UnicodeError as error:
            raise self._explained(error) from error

    def _explained(self, error: UnicodeError) -> FileFormatError:
        """Read again from the start, as the error's position is within some block."""
        if self.seekable():
            self.seek(0)
            try:
                for _ in line_blocks(self.name, self.buffer, self.given_encoding):
                    pass
            except FileFormatError as located:
                return located
        return FileFormatError.at(self.name, None, error)


def _underneath(stream: Any, encoding: str | None) -> tuple[Any, str | None, bool]:
    """The file to read, its encoding if one was given, and whether it was a `TextFile`."""
    file = unwrapped(stream)
    if type(file) is TextFile and file.unread:
        return file.buffer, encoding or file.given_encoding, True
    return file, encoding, False


def binary(name: str, stream: Any) -> Any:
    """The binary file that `stream` is, or stands on."""
    file, _, _ = _underneath(stream, None)
    if isinstance(file, io.TextIOBase):
        name = without_secrets(name)
        raise TypeError(f"{name!r} is open as text, but its bytes are needed: open it in mode 'b'")
    return file


def read(name: str, stream: Any, encoding: str | None = None) -> str:
    """All of the text. The stream is closed."""
    file, encoding, _ = _underneath(stream, encoding)
    try:
        data = file.read()
    except UnicodeDecodeError as error:  # from a text stream that somebody else opened
        raise FileFormatError.at(name, None, error) from error
    finally:
        close(stream)
    if isinstance(data, str):
        return data.removeprefix("\ufeff")
    try:
        return str(data, encoding_of(data, encoding))
    except UnicodeError:  # once more, slowly, for the line's number
        return "".join(lines(name, io.BytesIO(data), encoding, keep_ends=True))


def lines(name: str, stream: Any, *args: Any, **kwargs: Any) -> Iterator[Any]:
    """The lines of `line_blocks`, one by one."""
    return chain.from_iterable(line_blocks(name, stream, *args, **kwargs))


def line_blocks(
    name: str,
    stream: Any,
    encoding: str | None = None,
    errors: str = "strict",
    *,
    keep_ends: bool = False,
    decode: bool = True,
    skip: int = 0,
    start: Sequence[Any] | None = None,
    noted: Callable[[int, int | None, int], object] | None = None,
) -> Generator[list[Any], None, None]:
    """Lists of the stream's lines, which end at LF, CRLF or CR. The stream is closed afterwards.

    Without `decode`, a binary stream gives bytes: those that the file would hold if it were
    saved with no byte-order mark and, if it is UTF-16 or UTF-32, as UTF-8.

    Before each list, `noted` gets the number of lines before it, their bytes if that is known, and
    the list's size. The first two may be given back as `start`.
    """
    file, encoding, as_text = _underneath(stream, encoding)
    count, offset = start[:2] if start else (0, None)
    skip, decode = max(skip, count), decode or as_text
    try:
        if offset and getattr(file, "seekable", bool)():
            file.seek(offset, io.SEEK_CUR)
            content = _decoded(b"", blocks(file), "utf-8", errors) if decode else blocks(file)
        else:
            count, (content, offset) = 0, _content(blocks(file), encoding, errors, decode)
        for text in _whole_lines(content):
            found = _split(text, keep_ends, translate=as_text)
            if noted is not None and count >= skip:
                noted(count, offset, len(text))
            if offset is not None:
                offset += len(text) if type(text) is bytes or text.isascii() else len(text.encode())
            count += len(found)
            yield found if count - len(found) >= skip else found[len(found) - count + skip :]
    except _Unreadable as error:
        raise FileFormatError.at(name, f"line {count + 1}", error) from error.__cause__
    except UnicodeDecodeError as error:  # from a text stream that somebody else opened
        raise FileFormatError.at(name, f"line {count + 1} or later", error) from error
    finally:
        close(stream)


class _Unreadable(Exception):
    pass


def _content(
    source: Iterator[Any], encoding: str | None, errors: str, decode: bool
) -> tuple[Iterator[Any], int | None]:
    """Also the bytes before it, if each of its characters tells how many more it took."""
    head = next(source, b"")
    if isinstance(head, str):
        return chain([head.removeprefix("\ufeff")], source), None
    while len(head) < HEAD_BYTES and (more := next(source, b"")):
        head += more
    codec = encoding_of(head, encoding)
    mark = 3 * (codec == "utf-8-sig" and head.startswith(codecs.BOM_UTF8))
    if decode:
        is_exact = codec.startswith("utf-8") and errors == "strict"
        return _decoded(head, source, codec, errors), mark if is_exact else None
    if codec.startswith(("utf-16", "utf-32")):
        return map(str.encode, _decoded(head, source, codec, errors)), None
    return chain([head[mark:]], source), mark


def _decoded(head: bytes, rest: Iterator[bytes], codec: str, errors: str) -> Iterator[str]:
    decoder = codecs.getincrementaldecoder(codec)(errors)
    for block in chain([head] * bool(head), rest, [b""]):
        state = decoder.getstate()
        try:
            text = decoder.decode(block, final=not block)
        except UnicodeDecodeError as error:
            # The lines before the fault are good. One more character shows that a CR is no CRLF.
            decoder.setstate(state)
            good = block[: max(0, len(block) - len(error.object) + error.start)]
            yield decoder.decode(good) + "\ufffd"
            raise _Unreadable(_why(error, head)) from error
        yield text


def _why(error: UnicodeDecodeError, head: bytes) -> str:
    for signature, cause in _SIGNATURES.items():
        if head.startswith(signature):
            return f"this is no text; the file {cause}"
    return (
        f"{error.object[error.start : error.end]!r} is not valid {error.encoding} "
        f"({error.reason}). Give the file's encoding, such as encoding='cp1252'"
    )


def _whole_lines(source: Iterator[Any]) -> Iterator[Any]:
    """The same text or bytes, cut only after line ends."""
    pending: list[Any] = []
    held = limit = 0
    for block in filter(None, source):
        lf, cr = ("\n", "\r") if isinstance(block, str) else (b"\n", b"\r")
        # A CR at the very end may be half of a CRLF: the next block decides.
        end = max(block.rfind(lf), block.rfind(cr, 0, -1)) + 1
        if end or (pending and pending[-1].endswith(cr)):
            pending.append(block[:end])
            yield block[:0].join(pending)
            pending.clear()
            held = 0
        if end < len(block):
            pending.append(block[end:])
            held += len(block) - end
            if held > 1 << 20 and held > (limit := limit or limits.record_bytes()):
                pending.clear()
                raise _Unreadable(limits.too_large("line", limit))
    if pending:
        yield pending[0][:0].join(pending)


def _split(text: Any, keep_ends: bool, translate: bool) -> list[Any]:
    if not isinstance(text, str):
        return text.splitlines(keep_ends)  # type: ignore[no-any-return]
    if (translate or not keep_ends) and "\r" in text:
        text = io.IncrementalNewlineDecoder(None, translate=True).decode(text, final=True)
    if not keep_ends:
        found = text.split("\n")
        if not found[-1]:
            found.pop()
        return found  # type: ignore[no-any-return]
    if any(map(text.__contains__, _FALSE_BREAKS)):
        return io.StringIO(text, newline="").readlines()
    return text.splitlines(keepends=True)  # type: ignore[no-any-return]
