"""The line that builds a DataLoader, which tells a training loader from a validation loader."""

from __future__ import annotations

import itertools
import os
import re
import sys
import weakref
from types import FrameType
from typing import Any, NamedTuple

from instrument.adapters.patches import Method
from instrument.base import locations
from instrument.reading.evidence import LIBRARIES

LONGEST_LINE, LONGEST_CALL = 60, 20
MOST_CALLERS = 40
moments = itertools.count(1)  # puts the building of loaders and their passes in order


class _Caller(NamedTuple):
    file: str
    line: int
    function: str

    @property
    def is_the_programs(self) -> bool:
        return locations.is_the_programs(self.file)

    @property
    def words(self) -> str:
        return re.split(r'[("]', locations.source_line(self.file, self.line))[0].strip()

    @property
    def returns(self) -> bool:
        return self.words.startswith(("return ", "yield "))


_built: dict[int, tuple[int, list[_Caller], bool]] = {}


def note_where_built(original: Method, loader: Any, *args: Any, **kwargs: Any) -> None:
    original(loader, *args, **kwargs)
    _built[id(loader)] = next(moments), _callers(loader), kwargs.get("prefetch_factor") is not None
    weakref.finalize(loader, _built.pop, id(loader), None)


def built_at(loader: Any) -> int:
    """One of `moments`; 0 if that was before recording began."""
    return _built.get(id(loader), (0,))[0]


def has_own_prefetch(loader: Any) -> bool:
    """Was it given a `prefetch_factor`, or may it have been?"""
    return id(loader) not in _built or _built[id(loader)][2]


def line_of(loader: Any) -> str | None:
    """As in `train.py:9: val_loader = DataLoader`. Failing that, the line that reads it now."""
    if id(loader) not in _built:
        reader = next((each for each in _callers(loader) if each.is_the_programs), None)
        return reader and _shown(reader, reader.words)
    callers = _built[id(loader)][1]
    library = list(itertools.takewhile(lambda each: not each.is_the_programs, callers))
    # A trainer builds all of its loaders under one line of the program's.
    makers = [n for n, each in enumerate(library) if "loader" in each.function.lower()]
    if makers and makers[-1] + 1 < len(library):
        return _shown(library[makers[-1] + 1], library[makers[-1] + 1].words)
    program = list(itertools.takewhile(lambda each: each.is_the_programs, callers[len(library) :]))
    if not program:
        return None
    while program[1:] and (program[0].returns or program[0].function.endswith("loader")):
        del program[0]  # a function that makes one loader for whoever asks
    return _shown(program[0], program[0].function if program[0].returns else program[0].words)


def setting_of(loader: Any) -> str | None:
    """The library that sets its workers, or the program's name for their number, or the line."""
    # A trainer's callback starts recording after the loader was built. Its reader then stands in.
    callers = _built[id(loader)][1] if id(loader) in _built else _callers(loader)
    libraries = list(itertools.takewhile(lambda each: not each.is_the_programs, callers))
    if known := [part for each in libraries[::-1] for part in LIBRARIES if part in each.file]:
        return known[0]
    if len(libraries) == len(callers) or id(loader) not in _built:
        return None
    file, line, _ = callers[len(libraries)]
    call = locations.source_line(file, line)
    for number in range(line + 1, line + LONGEST_CALL):
        call += locations.source_line(file, number) * (call.count("(") > call.count(")"))
    named = re.search(r"\bnum_workers ?= ?([A-Za-z_][\w.]*) ?[,)]", call)
    return named[1] if named else f"{os.path.basename(file)}:{line}"


def _shown(caller: _Caller, words: str) -> str:
    place = f"{os.path.basename(caller.file)}:{caller.line}"
    return f"{place}: {words[:LONGEST_LINE]}".removesuffix(": ")


def _callers(loader: Any) -> list[_Caller]:
    """Innermost first, without the methods of the loader's own class, which all its kind share."""
    methods = (
        locations.python_function(member)
        for base in type(loader).__mro__[:-1]
        for member in list(vars(base).values())
    )
    own = {id(each.__code__) for each in methods if each is not None}
    found: list[_Caller] = []
    frame: FrameType | None = sys._getframe()
    while frame is not None and len(found) < MOST_CALLERS:
        code = frame.f_code
        if id(code) in own:
            found.clear()  # with any decorators and helpers between its methods
        elif not locations.is_ours(code.co_filename):
            found.append(_Caller(code.co_filename, frame.f_lineno or 0, code.co_name))
        frame = frame.f_back
    return found
