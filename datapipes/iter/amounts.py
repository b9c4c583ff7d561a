"""The check for an argument that need not be whole: a weight, a length or a time."""

from typing import Any


def amount(name: str, value: Any) -> float:
    if not hasattr(type(value), "__float__"):
        raise TypeError(f"{name} must be a number, not {type(value).__name__}")
    if not 0 <= value < float("inf"):
        raise ValueError(f"{name} must be finite and not negative, not {value}")
    return float(value)
