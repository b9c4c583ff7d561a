"""Lets lambdas and closures cross to another process."""

import functools
from types import FunctionType
from typing import Any


class _ByValue:
    def __init__(self, function: Any) -> None:
        self.function = function

    def __reduce__(self) -> tuple[Any, ...]:
        import pickle

        from instrument.base import by_value

        return pickle.loads, (by_value.dumps(self.function),)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return self.function


def portable(value: Any) -> Any:
    """Something that pickles and comes back as `value`, even if that is a local function."""
    function = value.func if type(value) is functools.partial else value
    is_local = type(function) is FunctionType and "<" in function.__qualname__
    return _ByValue(value) if is_local else value
