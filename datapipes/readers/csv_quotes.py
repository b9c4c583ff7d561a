"""Notices files in which quotes may be text, as in many corpora with tabs or `|` between columns.

Read as CSV, such a file loses its quotes, and the rows between two of them become one field.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from datapipes.readers.csv_layout import Ambiguous

DELIMITERS = ("\t", "|")
# Whoever passes one of these has said what quotes mean.
OPTIONS = frozenset({"quoting", "quotechar", "doublequote", "escapechar", "dialect", "strict"})
_FIX = "Pass quoting=csv.QUOTE_NONE if quotes are text, or else quoting=csv.QUOTE_MINIMAL"


def checked(
    lines: Iterable[str], delimiter: str, reader: Callable[..., Any], bare: list[bool | None]
) -> Iterator[str]:
    """The same lines. `bare[0]` says whether the first row has no quotes, once that is known."""
    # Spreadsheets also quote a cell for its commas or semicolons.
    needless = re.compile(rf'(?:^|[{delimiter}])("[^"{delimiter},;\r\n]+")(?=[{delimiter}\r\n]|$)')
    lines = iter(lines)
    for line in lines:
        if bare[0] is None and delimiter in line.strip(f"{delimiter}\r\n"):
            bare[0] = '"' not in line
        if '"' in line:
            if bare[0] and (found := needless.search(line)):
                raise Ambiguous(f"the quotes of {found[1][:80]} may be part of the text. {_FIX}")
            if _ends_in_quotes(line, delimiter, reader):
                yield line
                yield from _rest_of_row(line, lines, delimiter, reader)
                continue
        yield line


def unspaced(lines: Iterable[str]) -> Iterator[str]:
    """The same lines. To `csv`, a quote after a space is text, and so protects no comma."""
    cut = re.compile(r', ("[^",]+,[^"]*")\s*(?:,|$)')
    for line in lines:
        if ', "' in line and (found := cut.search(line)):
            raise Ambiguous(
                f"{found[1][:80]} would be cut at its comma, as a space comes before the quote. "
                "Pass skipinitialspace=True, or False to keep the spaces"
            )
        yield line


def _rest_of_row(
    first: str, lines: Iterator[str], delimiter: str, reader: Callable[..., Any]
) -> Iterator[str]:
    count = first.count(delimiter)
    alike = [first]  # the lines so far, while each could be a row
    for line in lines:
        if alike and (line.count(delimiter) == count or not line.strip()):
            alike.append(line)
        else:
            alike.clear()
        is_last = '"' in line and not _ends_in_quotes(f'"{line}', delimiter, reader)
        if is_last and alike and delimiter in "".join(next(reader(alike, delimiter=delimiter))):
            raise Ambiguous(f"quotes enclose several lines that each look like a row. {_FIX}")
        yield line
        if is_last:
            return


def _ends_in_quotes(line: str, delimiter: str, reader: Callable[..., Any]) -> bool:
    parser = reader([line, ""], delimiter=delimiter)
    next(parser)
    return bool(parser.line_num > 1)
