"""The names that a function's code reads, without running it."""

from __future__ import annotations

import dis
import functools
from collections.abc import Iterable, Iterator
from types import CodeType, FunctionType
from typing import NamedTuple

from instrument.base import locations

READERS = ("__getitem__", "__getitems__", "__iter__", "__next__")


class Names(NamedTuple):
    attributes: frozenset[str]
    variables: tuple[str, ...]  # global ones, in the order of their first use


@functools.lru_cache(maxsize=1024)
def names_read(code: CodeType) -> Names:
    """With those of its comprehensions and inner functions."""
    attributes, variables = set[str](), list[str]()
    for each in dis.get_instructions(code):
        if each.opname in ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR"):
            attributes.add(each.argval)
        elif each.opname == "LOAD_GLOBAL":
            variables.append(each.argval)
        elif type(each.argval) is CodeType:
            inner = names_read(each.argval)
            attributes |= inner.attributes
            variables += inner.variables
    return Names(frozenset(attributes), tuple(dict.fromkeys(variables)))


def reading_code(classes: Iterable[type]) -> set[CodeType]:
    """The methods of a dataset's objects that reading a sample may run, going by their names."""
    bases = {base for kind in classes for base in kind.__mro__[:-1]}
    found: set[CodeType] = set()
    named = {*READERS, "__call__", "forward"}
    pending = list(named)
    while pending:
        for function in _methods(bases, pending.pop()):
            found.add(function.__code__)
            new = names_read(function.__code__).attributes - named
            named |= new
            pending += new
    return found


def _methods(bases: set[type], name: str) -> Iterator[FunctionType]:
    for base in bases:
        member = vars(base).get(name)
        if type(member) in (staticmethod, classmethod, property):
            member = member.fget if type(member) is property else member.__func__  # type: ignore[union-attr]
        if member is not None and (function := locations.python_function(member)):
            yield function
