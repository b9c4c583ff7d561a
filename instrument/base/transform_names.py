"""What a transform is called, found without running any of its code."""

from __future__ import annotations

import functools
import re
from types import BuiltinFunctionType, FunctionType, MethodType

from instrument.base import locations

_NAMES = ("name", "_name", "__name__")
_FUNCTIONS = ("lambd", "func", "fn", "function")  # as in the `Lambda` of many libraries
_FUNCTION_TYPES = (FunctionType, BuiltinFunctionType, MethodType, functools.partial)
_PLAIN = re.compile(r"[\w .+-]{1,40}")  # no path or URL


def transform_name(transform: object) -> str:
    """`blur` or `Resize`; or `AugmentOp(Rotate)` and `Lambda(blur)`, where a class serves many."""
    label = locations.name_of(transform)
    if label != type(transform).__name__:
        return label
    try:
        own = object.__getattribute__(transform, "__dict__")
    except AttributeError:
        return label
    for name in map(own.get, _NAMES):
        if type(name) is str and name != label and _PLAIN.fullmatch(name):
            return f"{label}({name})"
    for function in map(own.get, _FUNCTIONS):
        if type(function) in _FUNCTION_TYPES:
            return f"{label}({locations.name_of(function)})"
    return label


def in_a_tally(transform: object) -> str:
    """Colons divide the name of a line's tally."""
    return transform_name(transform).replace(":", " ")
