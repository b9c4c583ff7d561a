"""Pipes that read text a line at a time."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from itertools import islice, repeat
from typing import Any

from _native import combinators
from datapipes import arguments, streams
from datapipes.base import IterDataPipe, functional_datapipe
from datapipes.readers import text
from instrument import set_key


class TextReader(IterDataPipe[Any]):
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
        text.check(encoding, errors)
        self.encoding, self.errors, self.return_path = encoding, errors, return_path

    def _lines(self, name: str, stream: Any, **options: bool) -> Iterator[Any]:
        lines = text.lines(name, stream, self.encoding, self.errors, **options)
        return islice(lines, self.skip_lines, None) if self.skip_lines else lines


@functional_datapipe("readlines")
class LineReader(TextReader):
    r"""Yields `(name, line)` for each line of each `(name, stream)`.

    >>> from io import BytesIO
    >>> list(LineReader([("a", BytesIO("one\r\ntwo".encode("utf-16")))], decode=True))
    [('a', 'one'), ('a', 'two')]

    A binary stream gives bytes unless `decode=True`. Lines end at LF, CRLF or CR, and blank ones
    are kept. Bytes that are not valid text are an error unless `errors` says otherwise.
    """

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

    def __iter__(self) -> Iterator[Any]:
        if self.skip_lines:  # the native numbering starts at 1
            return self._numbered()
        return combinators.Expand(self.source_datapipe, self._open, True)

    def _open(self, item: object) -> tuple[str, Iterator[Any]]:
        name, stream = streams.named(item)
        lines = self._lines(name, stream, keep_ends=not self.strip_newline, decode=self.decode)
        return str(name), zip(repeat(name), lines) if self.return_path else lines

    def _numbered(self) -> Iterator[Any]:
        for name, lines in map(self._open, self.source_datapipe):
            for number, line in enumerate(lines, self.skip_lines + 1):
                set_key(name, number)
                yield line
