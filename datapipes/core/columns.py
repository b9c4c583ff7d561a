"""`input_col` and `output_col`: applying a function to some fields of each row."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from datapipes.core import arguments


def check(name: str, fn: Callable[..., Any], input_col: Any, output_col: Any = None) -> Any:
    """Check the function called `name` and its columns. Returns `output_col` as one column."""
    several = isinstance(input_col, list | tuple)
    if several and not input_col:
        raise ValueError("input_col must name at least one column")
    arguments.function(name, fn, takes=len(input_col) if several else 1)
    if input_col is None and output_col is not None:
        raise ValueError("output_col must be None when input_col is None")
    if isinstance(output_col, list | tuple):
        if len(output_col) != 1:
            raise ValueError(f"output_col must name one column, not {len(output_col)}")
        return output_col[0]
    return output_col


def reading(fn: Callable[..., Any], input_col: Any) -> Callable[[Any], Any]:
    """A function from a row to `fn` of its columns."""
    if input_col is None:
        return fn
    if isinstance(input_col, list | tuple):
        return lambda row: fn(*[row[column] for column in input_col])
    return lambda row: fn(row[input_col])


def rewriting(fn: Callable[..., Any], input_col: Any, output_col: Any) -> Callable[[Any], Any]:
    """A function from a row to that row with `fn`'s result in it."""
    if input_col is None:
        return fn
    read = reading(fn, input_col)
    return lambda row: store(row, read(row), input_col, output_col)


def store(row: Any, result: Any, input_col: Any, output_col: Any) -> Any:
    """Put `result` in `output_col` (-1: a new last one), or else in place of the inputs.

    As in torch, a list or dict is changed in place.
    """
    fields = list(row) if isinstance(row, tuple) else row
    if output_col == -1:
        fields.append(result)
    elif output_col is not None:
        fields[output_col] = result
    elif isinstance(input_col, list | tuple):
        fields[input_col[0]] = result
        for column in sorted(input_col[1:], reverse=True):
            del fields[column]
    else:
        fields[input_col] = result
    return tuple(fields) if isinstance(row, tuple) else fields


def validate_input_col(fn: Callable[..., Any], input_col: Any) -> None:
    check("fn", fn, input_col)
