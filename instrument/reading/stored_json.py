"""Stored JSON may be damaged, so each value is checked as it is taken."""

from __future__ import annotations

import functools
from typing import Any, TypeVar, get_args, get_origin, get_type_hints

T = TypeVar("T")


def expect(value: Any, kind: type[T], what: str) -> T:
    if type(value) is not kind:
        raise ValueError(f"{what} should be {kind.__name__}, not {type(value).__name__}")
    if isinstance(value, int) and not -(1 << 63) <= value < 1 << 63:
        raise ValueError(f"{what} is out of range")
    return value


def optional(value: Any, kind: type[T], what: str) -> T | None:
    return None if value is None else expect(value, kind, what)


def clean(text: str) -> str:
    """`text` with lone surrogates escaped, as Arrow and terminals need."""
    return text.encode("utf-8", "backslashreplace").decode()


def optional_text(value: Any, what: str) -> str | None:
    return None if value is None else clean(expect(value, str, what))


_fields = functools.cache(get_type_hints)


def typed(value: Any, kind: Any) -> Any:
    """`value` as a plain type, a list, a NamedTuple that was stored as a list, or `X | None`."""
    if kind is Any:
        return value
    if get_origin(kind) is list:
        return [typed(each, get_args(kind)[0]) for each in expect(value, list, "a list")]
    if get_origin(kind) is not None:
        return None if value is None else typed(value, get_args(kind)[0])
    if issubclass(kind, tuple):
        values = value if isinstance(value, tuple) else expect(value, list, kind.__name__)
        try:
            return kind(*map(typed, values, _fields(kind).values()))
        except TypeError:
            raise ValueError(f"{kind.__name__} is too short") from None
    return clean(expect(value, str, "a text")) if kind is str else expect(value, kind, "a value")
