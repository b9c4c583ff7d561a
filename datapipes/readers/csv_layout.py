"""Finds a CSV file's delimiter and header from its first rows.

`csv.Sniffer` always has an answer, knows nothing of titles, and can take a letter for the
delimiter. The rules here accept a layout only on evidence, and say so when two fit equally well.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

DELIMITERS = ",;\t|"
SAMPLE_ROWS = 30

Row = list[str]


class Layout(NamedTuple):
    delimiter: str
    rows_above: int  # titles and blank rows
    width: int  # without the empty columns that spreadsheets leave on the right
    spaced: bool  # a space follows each delimiter in the header
    doubtful: bool  # nothing but its look says that the title is one


class Ambiguous(Exception):
    pass


def is_blank(row: Sequence[object]) -> bool:
    """An empty line, or a spreadsheet's empty row. A lone `""` is a value."""
    for cell in row:
        if cell is not None and str(cell).strip():
            return False
    return row != [""]


def find(sample: Callable[[str], list[Row]], delimiters: str, titles: bool) -> Layout:
    """The best reading. `sample(delimiter)` gives the first rows, as far as they parse."""
    ranked = []
    for delimiter in delimiters:
        rows = sample(delimiter)
        first = next((at for at, row in enumerate(rows) if not is_blank(row)), len(rows))
        at = _below_titles(rows, first) if titles else first
        header = rows[at] if at < len(rows) else []
        width, doubtful = _width(header, rows[at + 1 :]), _is_doubtful(rows, first, at)
        layout = Layout(delimiter, at, width, _is_prose(header), doubtful)
        fit = _fit(header, rows[at + 1 :]) if len(header) > 1 else -1
        if fit == 1 and sum(map("".join(header).count, delimiters)) == 0 and at == 0:
            return layout
        tidy = not layout.spaced and '"' not in "".join(header)
        ranked.append(((fit > 0.5, fit >= 0, -at, fit, tidy, delimiter != "|"), layout))
    ranked.sort(key=lambda entry: entry[0], reverse=True)
    (rank, best), *others = ranked
    if others and rank[0] and others[0][0] == rank:
        raise Ambiguous(
            f"both {best.delimiter!r} and {others[0][1].delimiter!r} could separate the columns: "
            "say which with delimiter="
        )
    if rank[1]:
        return best
    for delimiter in delimiters[1:] if titles else ():
        top, *rows = [row for row in sample(delimiter) if not is_blank(row)] or [[]]
        if len(rows) > 1 and min(map(_filled, rows)) > 1 and not _is_column_name(top):
            raise Ambiguous(
                f"this may be a title above columns separated by {delimiter!r}, or the name of the "
                "only column: say where the header is with skip_lines="
            )
    return next(layout for _, layout in ranked if layout.delimiter == delimiters[0])


def narrowed(sample: Callable[[str], list[Row]], delimiters: str, width: int) -> str:
    """The first delimiter that makes the first row `width` wide, or else all of them."""
    for delimiter in delimiters:
        if len(next(filter(any, sample(delimiter)), ())) == width:
            return delimiter
    return delimiters


def _below_titles(rows: list[Row], first: int) -> int:
    """The header's index: `first`, unless that row is a title and a table clearly follows."""
    for at in range(first + 1, len(rows)):
        header, above = rows[at], [row for row in rows[first:at] if not is_blank(row)]
        if _filled(header) < 2 or _is_prose(header):
            continue
        apart = is_blank(rows[at - 1])
        if not all(_is_title(row, header, apart) for row in above):
            if _filled(above[0]) >= _filled(header):
                break
            continue
        below = rows[at + 1 :]
        if not apart and _is_column_name(above[0]) and all(map(_could_be_names, below)):
            break  # `tags` above `a;b` and `c;d`: nothing sets a header apart from the data
        if _could_be_names(header) and _fit(header, below, alone=apart) > 0.5:
            return at
        if _filled(header) >= max(map(_filled, rows[at:])):
            break
    return first


def _is_title(row: Row, header: Row, apart: bool) -> bool:
    if _filled(row) == 1 or _is_prose(row):
        return bool(row[0].strip()) or _filled(row) < _filled(header) - 1
    # Such as `Exported,2024-05-01`. With no gap below it, it may be a header that lacks a name.
    return apart and _filled(row) < _filled(header) and _used(row) < _used(header)


def _is_doubtful(rows: list[Row], first: int, at: int) -> bool:
    """Could the title be the header, and what was taken for the header be data?"""
    return at > first and (_is_column_name(rows[first]) or all(map(_could_be_names, rows[at:])))


def _is_column_name(row: Row) -> bool:
    """`city,` too: a header whose other columns have no name."""
    return _used(row) == 1 and row[0].isidentifier() and row[0].islower()


def _could_be_names(row: Row) -> bool:
    """Names hold letters or are a series of years, where data is often numbers and dates."""
    names = [cell for cell in map(str.strip, row) if cell]
    years = [name for name in names[1:] if len(name) == 4 and "1800" <= name < "2200"]
    return all(any(map(str.isalpha, name)) or (name in years and years[1:]) for name in names)


def _is_prose(row: Row) -> bool:
    """Whether these are a sentence's commas, each with a space after it."""
    rest = row[1 : _used(row)]
    return bool(rest) and all(cell.startswith(" ") for cell in rest)


def _fit(header: Row, rows: list[Row], alone: bool = True) -> float:
    """The share of rows that are as wide as the header; `alone` if there are none."""
    fits = [_used(row) <= len(header) <= len(row) + _padding(header) for row in rows if any(row)]
    return sum(fits) / len(fits) if fits else alone


def _width(header: Row, rows: list[Row]) -> int:
    if not _padding(header):
        return len(header)
    return min(len(header), max(map(_used, [header, *rows])))


def _filled(row: Row) -> int:
    return sum(map(bool, map(str.strip, row)))


def _used(row: Row) -> int:
    return len(row) - _padding(row)


def _padding(row: Row) -> int:
    """The number of empty cells at the end."""
    if row and row[-1]:
        return 0
    return next((count for count, cell in enumerate(reversed(row)) if cell), len(row))
