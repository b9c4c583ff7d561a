"""Where a pipeline starts."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

from _native import combinators
from datapipes import arguments
from datapipes.base import IterDataPipe
from datapipes.pipe import is_pipe

T = TypeVar("T")
_IMMUTABLE = frozenset({int, float, str, bytes, bool, type(None)})


def protective_copy(data: T) -> T:
    """A deep copy, so that later stages may change items in place; else `data`, with a warning."""
    if type(data) in (range, str, bytes):
        return data
    if type(data) in (list, tuple) and _IMMUTABLE.issuperset(map(type, data)):  # type: ignore[call-overload]
        return data[:]  # type: ignore[index,no-any-return]
    import copy

    try:
        return copy.deepcopy(data)
    except TypeError:
        warnings.warn(
            f"this {type(data).__name__} cannot be deep-copied, so changing its items in place "
            "changes the source. Pass deepcopy=False to say that this is fine.",
            stacklevel=2,
        )
        return data


class IterableWrapper(IterDataPipe[T]):
    """Makes any iterable a pipe. Each pass works on a deep copy unless `deepcopy=False`.

    >>> list(IterableWrapper(range(3)))
    [0, 1, 2]

    A generator object can be read only once, so a second pass over one gives a warning.
    """

    _keeps_keys = True

    def __init__(self, iterable: Iterable[T], deepcopy: bool = True) -> None:
        self.iterable = arguments.iterable("iterable", iterable)
        self.deepcopy = deepcopy
        self._consumed = False

    def __iter__(self) -> Iterator[T]:
        return combinators.Wrap(self._open)

    def __len__(self) -> int:
        return arguments.length_of(self.iterable, self)

    def _open(self) -> Any:
        data = self.iterable
        if is_pipe(data):
            return data
        if not isinstance(data, Iterator):
            return protective_copy(data) if self.deepcopy else data
        if self.deepcopy:
            import copy

            try:
                return copy.deepcopy(data)
            except TypeError:
                pass
        if self._consumed:
            warnings.warn(
                f"IterableWrapper holds a {type(data).__name__}, which an earlier pass has "
                "consumed: this epoch will be short or empty. Wrap something that can be iterated "
                "again, or write an IterDataPipe whose __iter__ makes a new generator.",
                stacklevel=2,
            )
        self._consumed = True
        return data
