"""The table of `with_lines`, from all of a profile's processes."""

from __future__ import annotations

import io
from collections import defaultdict
from collections.abc import Iterable, Iterator

from instrument.base.locations import indented_line
from instrument.reading.tallies import EVERY_LINE, WHOLE_PROCESS
from instrument.reading.totals import Process


def table(processes: Iterable[Process]) -> str:
    """Empty if nothing was timed. line_profiler reads the lines' text from their files."""
    functions: dict[tuple[str, int, str], dict[int, tuple[int, int]]] = defaultdict(dict)
    for process in processes:
        for name, tally in process.tallies.beginning(WHOLE_PROCESS, EVERY_LINE):
            try:
                _, number, first, function, file = name.split(":", 4)
                lines = functions[file, int(first), function]
                (hits, ns), (more_hits, more_ns) = lines.get(int(number), (0, 0)), tally.numbers
            except ValueError:  # damaged, or cut off for its length
                continue
            lines[int(number)] = hits + more_hits, ns + more_ns
    if not functions:
        return ""
    try:
        from line_profiler import show_text
    except ImportError:
        return "The timings of with_lines need line_profiler: install pipespan[line_profiler]\n"
    text = io.StringIO()
    timings = {
        key: [(number, *counts) for number, counts in sorted(lines.items())]
        for key, lines in functions.items()
    }
    show_text(timings, 1e-9, output_unit=1e-6, stream=text, stripzeros=True)
    return "\n".join(_without_literals(text.getvalue().split("\n")))


def _without_literals(rows: list[str]) -> Iterator[str]:
    """line_profiler quotes the source as it is, so its last column is filled in anew."""
    file, column = "", 0
    for row in rows:
        if row.startswith(("File: ", "Could not find file ")):
            file = row.removeprefix("File: ")
        elif row.lstrip().startswith("Line #"):
            column = row.rindex("Line Contents")
        elif (number := row.lstrip().partition(" ")[0]).isdecimal():
            row = row[:column] + indented_line(file, int(number))
        yield row
