"""Pipes that read CSV files."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from itertools import chain, islice, tee
from typing import Any, NoReturn

from datapipes.bases.classes import functional_datapipe
from datapipes.core import streams
from datapipes.core.failures import failed
from datapipes.readers import csv_layout, csv_quotes, limits
from datapipes.readers.csv_layout import is_blank
from datapipes.readers.errors import FileFormatError
from datapipes.readers.lines import TextReader
from datapipes.resuming.expanding import Spot
from instrument import set_key

_MOST_SAMPLED_LINES = 10_000  # the wrong delimiter may open a quote that never closes
_IF_QUOTES_ARE_TEXT = ". If quotes are plain text here, pass quoting=csv.QUOTE_NONE"


@functools.cache
def _parser() -> Any:
    """An instance of csv's C module that is ours alone, as the limit on a field is global in it."""
    import importlib.util

    spec: Any = importlib.util.find_spec("_csv")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    module.field_size_limit(2**31 - 1)
    return module


class _CSVReader(TextReader):
    _takes_any_items = _holds_items = True
    _yields = "records"

    def __init__(self, *shared: Any, skip_blank_rows: bool, fmtparams: dict[str, Any]) -> None:
        super().__init__(*shared)
        self.skip_blank_rows, self.fmtparams = skip_blank_rows, fmtparams
        try:
            self._reader([])
        except TypeError as error:
            raise TypeError(f"bad CSV format argument: {error}") from None

    def _reader(self, lines: Iterable[str], **found: Any) -> Any:
        options = {"strict": True, **self.fmtparams, **found}
        if isinstance(dialect := options.get("dialect"), str):
            import csv

            if dialect not in csv.list_dialects():
                raise ValueError(f"dialect must be one of {csv.list_dialects()}, not {dialect!r}")
            options["dialect"] = csv.get_dialect(dialect)
        return _parser().reader(lines, **options)

    def _rows(self, lines: Iterable[str], bare: list[Any], **found: Any) -> Any:
        """A reader that refuses quotes which may be text. `bare` is what it keeps on the way."""
        delimiter = found.get("delimiter", self.fmtparams.get("delimiter"))
        if delimiter in csv_quotes.DELIMITERS and csv_quotes.OPTIONS.isdisjoint(self.fmtparams):
            lines = csv_quotes.checked(lines, delimiter, _parser().reader, bare)
        return self._reader(lines, **found)

    def _sample(self, start: Any, delimiter: str) -> list[list[str]]:
        rows: list[list[str]] = []
        lines = islice(start.__copy__(), _MOST_SAMPLED_LINES)
        quoting = _parser().QUOTE_MINIMAL  # the other styles convert cells, and may fail to
        if self.fmtparams and self._reader([]).dialect.quoting == _parser().QUOTE_NONE:
            quoting = _parser().QUOTE_NONE
        reader = self._reader(lines, delimiter=delimiter, quoting=quoting)
        with suppress(_parser().Error):
            rows.extend(islice(reader, csv_layout.SAMPLE_ROWS))
        return rows


class _Blocks:
    """Hears of each block of lines: notes those that begin with a row, and bounds a row's size."""

    def __init__(self, name: str, spot: Spot, row_line: Callable[[], int]) -> None:
        self.name, self.spot, self.row_line = name, spot, row_line
        self.header: list[Any] | None = []  # what else it takes to start there, once that is known
        self.bare: list[Any] = [None]  # for `csv_quotes`
        self.line = self.held = 0

    def __call__(self, lines: int, offset: int | None, size: int) -> None:
        line = self.row_line()
        if line == lines + 1 and self.header is not None:
            self.spot.note([lines, offset, *self.header, *self.bare])
        self.line, self.held = line, size + self.held * (line == self.line)
        # Half of a line's limit, as the parser takes four bytes for a character.
        if self.held > 1 << 19 and self.held > (limit := limits.record_bytes() // 2):
            cause = (
                f"{limits.too_large('row', limit)}. A quote that is never closed looks like this"
            )
            raise FileFormatError.at(self.name, f"line {line}", cause)


def _raise_explained(name: str, line: int, error: Exception) -> NoReturn:
    cause = str(error)
    # Under QUOTE_NONNUMERIC the parser raises float's ValueError. Any other is the stream's own.
    if isinstance(error, ValueError) and not cause.startswith("could not convert string to float"):
        raise error
    if cause == "unexpected end of data":
        cause = "a quote in this row is never closed, so the file may be cut off"
        cause += _IF_QUOTES_ARE_TEXT
    elif "expected after" in cause:
        cause += f"{_IF_QUOTES_ARE_TEXT}. Or is delimiter= wrong?"
    raise FileFormatError.at(name, f"line {line}", cause) from error


@functional_datapipe("parse_csv")
class CSVParser(_CSVReader):
    r"""Yields each row of each `(name, stream)` as a list. `fmtparams` are `csv.reader`'s.

    >>> from io import StringIO
    >>> list(CSVParser([("a.csv", StringIO('id,text\n\n1,"a, b"'))]))
    [['id', 'text'], ['1', 'a, b']]

    Rows may differ in length. A file that seems to have another delimiter than commas is an error
    unless `delimiter` is given, and bad quoting is one unless `strict=False`. A binary
    stream is always decoded, whatever `decode` says.

    A line end inside a quoted field becomes LF in text mode, and stays as it was saved in binary
    mode. `csv.field_size_limit()` does not apply, and is left unchanged.

    In files that are separated by tabs or `|`, quotes are often plain text. Where they could be
    either text or quoting, both CSV pipes raise an error that asks for `quoting`.
    """

    def __init__(
        self,
        source_datapipe: Iterable[tuple[str, Any]],
        *,
        skip_lines: int = 0,
        decode: bool = True,
        encoding: str | None = None,
        errors: str = "strict",
        return_path: bool = False,
        as_tuple: bool = False,
        skip_blank_rows: bool = True,
        **fmtparams: Any,
    ) -> None:
        shared = source_datapipe, skip_lines, encoding, errors, return_path
        super().__init__(*shared, skip_blank_rows=skip_blank_rows, fmtparams=fmtparams)
        self.as_tuple = as_tuple

    def _read(self, item: object, spot: Spot) -> Iterator[Any]:
        plain, (name, stream) = not (self.as_tuple or self.return_path), streams.named(item)
        line = 0
        try:
            start = spot.open(name, stream)
            line = first = max(self.skip_lines, start[0] if start else 0) + 1
            blocks = _Blocks(name, spot, lambda: line)
            if start:
                blocks.bare = list(start[2:]) or [False]
            lines = self._lines(name, stream, keep_ends=True, start=start, noted=blocks)
            if not start and not self.fmtparams.keys() & {"delimiter", "dialect"}:
                lines = self._with_commas(name, lines)
            reader = self._rows(lines, blocks.bare)
            for row in reader:
                if (
                    row and row[0] and (len(row) > 1 or str(row[0]).strip())  # saves the call
                ) or not (self.skip_blank_rows and is_blank(row)):
                    set_key(name, line)
                    if not plain:
                        row = tuple(row) if self.as_tuple else row
                        row = (name, row) if self.return_path else row
                    yield row
                line = reader.line_num + first
        except (_parser().Error, ValueError, csv_layout.Ambiguous) as error:
            _raise_explained(name, line, error)
        finally:
            streams.close(stream)

    def _with_commas(self, name: str, lines: Iterator[str]) -> Iterator[str]:
        """The same lines, unless they have another delimiter. With no header, that is not sure."""
        opening = list(islice(lines, 1))
        is_spaced = ", " in "".join(opening) and not self.fmtparams
        checked: Callable[[Any], Iterator[str]] = csv_quotes.unspaced if is_spaced else iter
        if [each for each in csv_layout.DELIMITERS if each in "".join(opening)] == [","]:
            return checked(chain(opening, lines))
        lines, start = tee(chain(opening, lines))
        with suppress(csv_layout.Ambiguous):
            sample = functools.partial(self._sample, start)
            if (found := csv_layout.find(sample, csv_layout.DELIMITERS, True).delimiter) != ",":
                cause = f"{found!r} seems to separate the columns: pass delimiter={found!r}, or ','"
                raise FileFormatError.at(name, f"line {self.skip_lines + 1}", cause)
        return checked(lines)


@functional_datapipe("parse_csv_as_dict")
class CSVDictParser(_CSVReader):
    r"""Yields each row of each `(name, stream)` as a dict, by the names in the file's header.

    >>> from io import StringIO
    >>> list(CSVDictParser([("a.csv", StringIO("Prices\n\nitem;price\ntea;1,50"))]))
    [{'item': 'tea', 'price': '1,50'}]

    The delimiter is found unless `delimiter` or `dialect` is given, and a title above the header
    is passed over unless `skip_lines` or `fieldnames` is. A title that could be the header is an
    error. So is a row with too many fields unless `restkey` is given, and one with too few unless
    `restval` is.

    The layout is detected from the first 30 rows. The delimiter is the one that Excel's `sep=;`
    line names, or else the one that gives the header and the rows the same width. If each delimiter
    in the header has a space after it, such spaces are dropped in all rows, unless
    `skipinitialspace` or `dialect` is given.

    A row counts as a title if it is narrower than the table or holds a sentence, and the row below
    it is clearly a header. A title that is as wide as the table and stands directly above columns
    of text is taken for the header, so pass `skip_lines` for such a file.

    Columns on the right that have no name and no values are dropped. Any other column with no name
    is called `""`, or if there are several, `Unnamed: 0` and so on by position. Two columns with
    the same name are an error. Pass `fieldnames` and `skip_lines=1` to name the columns yourself.
    """

    _catches_errors = True

    def __init__(
        self,
        source_datapipe: Iterable[tuple[str, Any]],
        *,
        skip_lines: int | None = None,
        decode: bool = True,
        encoding: str | None = None,
        errors: str = "strict",
        return_path: bool = False,
        skip_blank_rows: bool = True,
        fieldnames: Iterable[Any] | None = None,
        **fmtparams: Any,
    ) -> None:
        self.rest = {key: fmtparams.pop(key) for key in ("restkey", "restval") if key in fmtparams}
        shared = source_datapipe, skip_lines or 0, encoding, errors, return_path
        super().__init__(*shared, skip_blank_rows=skip_blank_rows, fmtparams=fmtparams)
        if isinstance(fieldnames, str):
            raise TypeError("fieldnames must be a list of names, not a str")
        self.fieldnames = None if fieldnames is None else list(fieldnames)
        self.find_titles = skip_lines is None and fieldnames is None

    def _read(self, item: object, spot: Spot) -> Iterator[Any]:
        return_path, (name, stream) = self.return_path, streams.named(item)
        line = self.skip_lines + 1
        try:
            start, blocks = spot.open(name, stream), _Blocks(name, spot, lambda: line)
            lines = self._lines(name, stream, keep_ends=True, start=start, noted=blocks)
            blocks.header = start and start[2:4]
            if start:
                line, (names, found, *bare) = start[0] + 1, start[2:]
                blocks.bare = bare or [False]
                reader = self._rows(lines, blocks.bare, **found)
                names, first = self.fieldnames or names, line
            else:
                reader, names, first, found = self._start(name, lines, blocks.bare)
            blocks.header = [None if self.fieldnames else list(names), found]
            width, line = len(names), reader.line_num + first
            for row in reader:
                if len(row) == width > 0 and row[0] and (width > 1 or str(row[0]).strip()):
                    record = dict(zip(names, row))  # noqa: B905 (the keyword is slow)
                else:
                    try:
                        record = self._uneven(name, line, names, row)
                    except FileFormatError as error:
                        record = {}
                        yield failed(f"{name}:{line}", error, spot.catches)
                if record:
                    set_key(name, line)
                    yield (name, record) if return_path else record
                line = reader.line_num + first
        except (_parser().Error, ValueError, csv_layout.Ambiguous) as error:
            _raise_explained(name, line, error)
        finally:
            streams.close(stream)

    def _start(
        self, name: str, lines: Iterator[str], bare: list[Any]
    ) -> tuple[Any, list[Any], int, dict[str, Any]]:
        """A reader that stands after the header, the names, its first line's number and options."""
        first = self.skip_lines + 1
        delimiters = csv_layout.DELIMITERS
        if self.fmtparams.keys() & {"delimiter", "dialect"}:
            delimiters = self._reader([]).dialect.delimiter
        opening = next(lines, "")
        hint = opening.rstrip("\r\n").strip('"')
        if hint[:-1].lower() == "sep=" and self.find_titles:  # Excel's way to name the delimiter
            delimiters, first = hint[-1] if len(delimiters) > 1 else delimiters, first + 1
        else:
            lines = chain([opening], lines)
        lines, start = tee(lines)
        sample = functools.partial(self._sample, start)
        if self.fieldnames is not None and not self.rest:
            delimiters = csv_layout.narrowed(sample, delimiters, len(self.fieldnames))
        try:
            layout = csv_layout.find(sample, delimiters, self.find_titles)
        except csv_layout.Ambiguous as error:
            raise FileFormatError.at(name, f"line {first}", error) from None
        found: dict[str, Any] = {"delimiter": layout.delimiter}
        if self.fieldnames is not None:
            return self._rows(lines, bare, **found), self.fieldnames, first, found
        if layout.spaced and not self.fmtparams.keys() & {"skipinitialspace", "dialect"}:
            found["skipinitialspace"] = True
        reader = self._rows(lines, bare, **found)
        line = first
        try:
            for index, row in enumerate(reader):
                if not is_blank(row):
                    if layout.doubtful:
                        raise _title_or_header(name, line, layout.delimiter.join(map(str, row)))
                    if index >= layout.rows_above:
                        return reader, _named(name, line, row[: layout.width or None]), first, found
                line = reader.line_num + first
        except (_parser().Error, csv_layout.Ambiguous) as error:
            _raise_explained(name, line, error)
        return reader, [], first, found

    def _uneven(self, name: str, line: int, names: list[Any], row: list[Any]) -> dict[Any, Any]:
        """The record for a row that may be blank or ragged; empty to skip it."""
        if not row or (self.skip_blank_rows and is_blank(row)):
            return {}
        record, extra = dict(zip(names, row, strict=False)), row[len(names) :]
        if extra and "restkey" in self.rest:
            record[self.rest["restkey"]] = extra
        elif len(row) < len(names) and "restval" in self.rest:
            record.update(dict.fromkeys(names[len(row) :], self.rest["restval"]))
        elif len(row) < len(names) or any(cell != "" for cell in extra):
            raise FileFormatError.at(
                name,
                f"line {line}",
                f"the row has {len(row)} field{'s' * (len(row) != 1)}, but the header has "
                f"{len(names)}: {str(names)[:200]}. If that is not the header, pass skip_lines= "
                f"or delimiter=. To accept such rows, pass {'restkey' if extra else 'restval'}=",
            )
        return record


def _title_or_header(name: str, line: int, text: str) -> FileFormatError:
    cause = (
        f"{text[:80]!r} may be a title or the header. Pass skip_lines={line - 1} if it is the "
        "header, or else the number of lines above the header"
    )
    return FileFormatError.at(name, f"line {line}", cause)


def _named(name: str, line: int, names: list[Any]) -> list[Any]:
    """The header's names. Several empty ones are numbered, as pandas does it."""
    nameless = [at for at, column in enumerate(names) if not str(column).strip()]
    for at in nameless if len(nameless) > 1 else ():
        names[at] = f"Unnamed: {at}"
    seen = set()
    for column in names:
        if column in seen:
            raise FileFormatError.at(
                name,
                f"line {line}",
                f"two columns are named {column!r}, so one would be lost. Pass fieldnames= and "
                "skip_lines=, or use parse_csv",
            )
        seen.add(column)
    return names
