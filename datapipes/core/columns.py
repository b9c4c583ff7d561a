"""`input_col` and `output_col`: applying a function to some fields of each row."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from datapipes.core import arguments

_MISSING = object()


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
    """A new row with `result` in `output_col` (-1: a new last one), or in place of the inputs.

    `row` stays as it is, since a cache, a branch or a later epoch may hold it too.
    """
    kind = type(row)
    if kind is dict or kind is list:
        fields = row.copy()
    elif isinstance(row, tuple):
        fields = list(row)
    else:
        return _store_in_copy(row, result, input_col, output_col)
    _put(fields, result, input_col, output_col)
    if kind is dict or kind is list:
        return fields
    if kind is not tuple and hasattr(row, "_make") and len(fields) == len(row):
        return row._make(fields)
    return tuple(fields)


def with_field(row: Any, column: Any, value: Any) -> Any:
    """A new row that has `value` under `column`."""
    return _store_in_copy(row, value, [column], None)


def _put(fields: Any, result: Any, input_col: Any, output_col: Any) -> None:
    if output_col == -1:
        fields.append(result)
    elif output_col is not None:
        fields[output_col] = result
    elif isinstance(input_col, (list, tuple)):
        fields[input_col[0]] = result
        if len(input_col) > 1:
            for column in _others(fields, input_col):
                del fields[column]
    else:
        fields[input_col] = result


def _others(fields: Any, input_col: Any) -> Iterable[Any]:
    """Each column but the first, once, in an order in which they can be deleted."""
    if type(fields) is not list and not isinstance(fields, Sequence):
        return set(input_col) - {input_col[0]}
    size = len(fields)
    return sorted({column % size for column in input_col} - {input_col[0] % size}, reverse=True)


def _store_in_copy(row: Any, result: Any, input_col: Any, output_col: Any) -> Any:
    fields = _copied(row)
    if hasattr(row, "__copy__") or hasattr(row, "__array__") or isinstance(row, (dict, list)):
        _put(fields, result, input_col, output_col)
        return fields
    # A view on a table writes through to it, however it is copied.
    column = input_col if output_col is None else output_col
    column = column[0] if output_col is None and isinstance(column, (list, tuple)) else column
    before = _field(row, column)
    _put(fields, result, input_col, output_col)
    if before is not result and _field(row, column) is result:
        if before is not _MISSING:
            row[column] = before
        raise TypeError(
            f"a {type(row).__name__} shares its fields with its copies, so storing one would "
            "change the source's row. Give the class a __copy__ method, or put .map(dict) first"
        )
    return fields


def _field(row: Any, column: Any) -> Any:
    with contextlib.suppress(LookupError, AttributeError):
        return row[column]
    return _MISSING


def _copied(row: Any, depth: int = 3) -> Any:
    """A row of the same type and with the same values, whose fields can be set on their own."""
    import copy

    if (torch := sys.modules.get("torch")) is not None and isinstance(row, torch.Tensor):
        return row.clone()
    new = copy.copy(row)
    if getattr(row, "__dict__", None) is row:  # a dict whose keys are its attributes
        new.__dict__ = new
    elif depth and not hasattr(type(row), "__copy__"):
        # `copy` leaves a wrapper with the original's inner dict or list.
        for name, value in _attributes(new):
            is_field = isinstance(new, dict) and name in new
            if hasattr(type(value), "__setitem__") and not is_field:
                object.__setattr__(new, name, _copied(value, depth - 1))
    return new


def _attributes(row: Any) -> list[tuple[str, Any]]:
    import copyreg

    slots = copyreg._slotnames(type(row))  # type: ignore[attr-defined]
    found = [(name, getattr(row, name)) for name in slots if hasattr(row, name)]
    return [*getattr(row, "__dict__", {}).items(), *found]


def validate_input_col(fn: Callable[..., Any], input_col: Any) -> None:
    check("fn", fn, input_col)
