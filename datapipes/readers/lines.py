"""Pipes that read text a line at a time."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from itertools import repeat
from typing import Any

from datapipes.bases.classes import Resumable, functional_datapipe
from datapipes.core import arguments, streams
from datapipes.readers import encodings, text
from datapipes.resuming.expanding import Spot, reading
from datapipes.resuming.place import Place
from instrument import set_key


class TextReader(Resumable[Any]):
    """The arguments that the readers of lines, CSV and JSON Lines share."""

    def __init__(
        self,
        source_datapipe: Iterable[tuple[str, Any]],
        skip_lines: int,
        encoding: str | None,
        errors: str,
        return_path: bool,
    ) -> None:
        self.source_datapipe = arguments.iterable("source_datapipe", source_datapipe)
        self.skip_lines = arguments.count("skip_lines", skip_lines, least=0)
        encodings.check(encoding, errors)
        self.encoding, self.errors, self.return_path = encoding, errors, return_path

    def _open_pass(self, at: Place) -> Iterator[Any]:
        return reading(at, self.source_datapipe, self._read)

    def _read(self, item: object, spot: Spot) -> Iterator[Any]:
        raise NotImplementedError

    def _lines(self, name: str, stream: Any, **options: Any) -> Iterator[Any]:
        return text.lines(name, stream, self.encoding, self.errors, skip=self.skip_lines, **options)

    def _from_spot(
        self, name: str, stream: Any, spot: Spot, **options: Any
    ) -> tuple[int, Iterator[Any]]:
        """The lines from where the pass begins, with the number of the first."""
        start = spot.open(name, stream)
        lines = self._lines(
            name, stream, start=start, noted=lambda *where: spot.note(list(where[:2])), **options
        )
        return max(self.skip_lines, start[0] if start else 0) + 1, lines


@functional_datapipe("readlines")
class LineReader(TextReader):
    r"""Yields `(name, line)` for each line of each `(name, stream)`.

    >>> from io import BytesIO
    >>> list(LineReader([("a", BytesIO("one\r\ntwo".encode("utf-16")))], decode=True))
    [('a', 'one'), ('a', 'two')]

    A binary stream gives bytes unless `decode=True`. Lines end at LF, CRLF or CR, and blank ones
    are kept. Bytes that are not valid text are an error unless `errors` says otherwise.

    Form feeds and U+2028 do not end a line. Undecoded lines of a UTF-16 or UTF-32 file come as
    UTF-8 bytes. Unlike in torchdata, `encoding` and `errors` also apply to an unread text stream
    from `open_files`, and a bare CR also ends a line in a binary stream.
    """

    _takes_any_items = _holds_items = True
    _yields = "pieces"

    def __init__(
        self,
        source_datapipe: Iterable[tuple[str, Any]],
        *,
        skip_lines: int = 0,
        strip_newline: bool = True,
        decode: bool = False,
        encoding: str | None = None,
        errors: str = "strict",
        return_path: bool = True,
    ) -> None:
        super().__init__(source_datapipe, skip_lines, encoding, errors, return_path)
        self.strip_newline, self.decode = strip_newline, decode

    def _open_pass(self, at: Place) -> Iterator[Any]:
        if self.skip_lines or at.saved:  # the native numbering starts at 1
            return reading(at, self.source_datapipe, self._read)
        return reading(at, self.source_datapipe, lambda *given: self._open(*given)[::2], True)

    def _open(self, item: object, spot: Spot) -> tuple[str, int, Iterator[Any]]:
        name, stream = streams.named(item)
        options = {"keep_ends": not self.strip_newline, "decode": self.decode}
        first, lines = self._from_spot(name, stream, spot, **options)
        return str(name), first, zip(repeat(name), lines) if self.return_path else lines

    def _read(self, item: object, spot: Spot) -> Iterator[Any]:
        name, first, lines = self._open(item, spot)
        for number, line in enumerate(lines, first):
            set_key(name, number)
            yield line
