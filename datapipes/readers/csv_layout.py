"""Finds a CSV file's delimiter and header from its first rows.

`csv.Sniffer` always has an answer, knows nothing of titles, and can take a letter for the
delimiter. The rules here accept a layout only on evidence, and say so when two fit equally well.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

DELIMITERS = ",;\t|"
SAMPLE_ROWS = 30
_MOST_TITLES_OF_SEVERAL_CELLS = 2  # more may be a table of their own

Row = list[str]


class Layout(NamedTuple):
    delimiter: str
    rows_above: int  # titles and blank rows
    width: int  # without the empty columns that spreadsheets leave on the right
    spaced: bool  # a space follows each delimiter in the header
    doubtful: bool  # a title could as well be the header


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
        at, doubtful = _header_at(rows, first) if titles else (first, False)
        header = rows[at] if at < len(rows) else []
        layout = Layout(delimiter, at, _width(header, rows[at + 1 :]), _is_prose(header), doubtful)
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
        _, *rows = [row for row in sample(delimiter) if not is_blank(row)] or [[]]
        if len(rows) > 1 and min(map(_filled, rows)) > 1:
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


def _header_at(rows: list[Row], first: int) -> tuple[int, bool]:
    """The header's index, and whether that is in doubt."""
    places = [at for at in range(first, len(rows)) if not is_blank(rows[at])]
    table, gaps = [rows[at] for at in places], [b - a > 1 for a, b in pairwise(places)]
    if all(gaps):  # such blank rows set nothing off
        gaps = [False] * len(gaps)
    for number, apart in enumerate(gaps, 1):
        above, header, below = table[:number], table[number], table[number + 1 :]
        if _could_head(header, below) and all(_is_slighter(row, header) for row in above):
            is_set_off = apart and all(_filled(row) == 1 or _is_sentence(row) for row in above)
            is_clear = is_set_off or any(_standing_out(header, below))
            if is_clear or _used(above[0]) < _used(header):
                is_sure = is_clear and _are_titles(above, header, apart)
                has_rival = any(gaps[number : number + 1]) or _has_header(below)
                return places[number], has_rival or not is_sure
    return first, len(table) > 1 and _may_be_title(table[0], table[1:], gaps[0])


def _could_head(header: Row, below: list[Row]) -> bool:
    if _filled(header) < 2 or not _could_be_names(header) or _fit(header, below, False) <= 0.5:
        return False
    if _is_prose(header) and not all(map(_is_prose, below)):
        return False
    return not any(_filled(row) > _filled(header) and _could_be_names(row) for row in below)


def _standing_out(header: Row, below: list[Row]) -> Iterator[bool]:
    """For each name, whether it is a word or a year above values of mostly another kind."""
    for column, name in enumerate(map(str.strip, header)):
        cells = [cell for row in below for cell in row[column : column + 1] if cell.strip()]
        if _is_year(name):
            others = sum(not _is_year(cell.strip()) for cell in cells)
        elif any(map(str.isdigit, name)):
            others = sum(not any(map(str.isalpha, cell)) for cell in cells)
        else:
            others = sum(any(map(str.isdigit, cell)) for cell in cells)
        if name:
            yield 3 * others > 2 * len(cells)


def _are_titles(above: list[Row], header: Row, apart: bool) -> bool:
    """Whether these rows can be neither the header of the table below them nor another table."""
    several = [row for row in above if _filled(row) > 1 and not _is_prose(row)]
    if len(several) > _MOST_TITLES_OF_SEVERAL_CELLS or _is_column_name(above[0]):
        return False
    for row in several:
        lacks_names = not apart and len(row) == len(header) and _could_be_names(row)
        if lacks_names or not any(map(str.isalpha, row[0])):
            return False
    return all(_used(row) != _used(header) for row in above)


def _may_be_title(top: Row, below: list[Row], apart: bool) -> bool:
    """For a first row that no fuller header follows. This is only ever a reason to refuse."""
    width, (second, *rest) = _width(top, below), below
    if width == 1:
        is_set_off = apart or (second == [""] and not _is_column_name(top))
        return is_set_off or top[0].startswith(("#", "```"))
    is_odd = not _could_be_names(top) or _is_sentence(top)
    if _used(top) < width and (apart or is_odd or _used(top) == 1 < width - 1):
        return True
    if _has_header(below):
        return True
    if not _could_be_names(second):
        return False
    if (apart or _used(top) < width) and any(_standing_out(second, rest)):
        return True
    if apart:
        return _filled(top) <= 2 or is_odd or _is_prose(top)
    return is_odd and not all(cell.isdigit() for cell in top[1:])  # as pandas names columns


def _has_header(rows: list[Row]) -> bool:
    """Whether one of the first rows has a name above numbers in each of its columns."""
    return any(
        _filled(row) > 1 and _could_be_names(row) and all(_standing_out(row, rows[at + 1 :]))
        for at, row in enumerate(rows[:_MOST_TITLES_OF_SEVERAL_CELLS])
    )


def _is_slighter(row: Row, header: Row) -> bool:
    return _filled(row) < _filled(header) or (_is_prose(row) and not _is_prose(header))


def _is_column_name(row: Row) -> bool:
    """`city,` too: a header whose other columns have no name."""
    return _used(row) == 1 and row[0].isidentifier() and row[0].islower()


def _is_sentence(row: Row) -> bool:
    """`Sales, by region` or `Sales, 2024`, and not `image, caption` or `Image, Caption`."""
    if not _is_prose(row):
        return False
    return not _could_be_names(row) or (row[0][:1].isupper() and row[1].lstrip()[:1].islower())


def _is_year(cell: str) -> bool:
    return len(cell) == 4 and cell.isdigit() and "1800" <= cell < "2200"


def _could_be_names(row: Row) -> bool:
    """Names differ, and hold letters or are a series of years. Data is often numbers and dates."""
    names = [cell for cell in map(str.strip, row) if cell]
    if len(set(names)) < len(names):
        return False
    years = [name for name in names[1:] if _is_year(name)]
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
