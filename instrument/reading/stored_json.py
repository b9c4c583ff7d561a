"""Stored JSON may be damaged, so each value is checked as it is taken."""

from __future__ import annotations

from typing import Any, TypeVar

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
