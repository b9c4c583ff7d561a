"""Where a pipeline starts."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

from _native.pipes import combinators
from datapipes.bases.classes import Resumable
from datapipes.core import arguments
from datapipes.core.pipe import is_pipe
from datapipes.core.sets import has_one_order, in_one_order, is_set
from datapipes.resuming import own
from datapipes.resuming.place import Place
from datapipes.resuming.upstream import has_state

T = TypeVar("T")
_IMMUTABLE = frozenset({int, float, str, bytes, bool, type(None)})
_SEQUENCES = (list, tuple, range, str, bytes)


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


class IterableWrapper(Resumable[T]):
    """Makes any iterable a pipe. Each pass works on a deep copy unless `deepcopy=False`.

    >>> list(IterableWrapper(range(3)))
    [0, 1, 2]

    A generator object can be read only once, so a second pass over one gives a warning.
    """

    _keeps_keys = True
    _free_settings = ("deepcopy", "iterable")

    def __init__(self, iterable: Iterable[T], deepcopy: bool = True) -> None:
        self.iterable = arguments.iterable("iterable", iterable)
        self.deepcopy = deepcopy
        self._consumed = False

    def _open_pass(self, at: Place) -> Iterator[T]:
        data = self.iterable
        if is_pipe(data):
            return combinators.Concat((at.input(data),))
        if type(data).__name__ == "DataLoader":
            own.refuse(at, "torch's DataLoader has no state. Use torchdata's StatefulDataLoader")
        elif not has_one_order(data):
            own.refuse(at, "a set of objects has another order in each process. Wrap a list")
        if has_state(data):
            return combinators.Wrap(lambda: own.begin(self._open(), iter, at, of_a_pipe=False))
        return combinators.Wrap(lambda: at.pick(in_one_order(self._open())))

    def _listed(self) -> Any:
        data: Any = self.iterable
        if is_set(data):
            return list(in_one_order(data)) if has_one_order(data) else None
        return data if type(data) in _SEQUENCES or hasattr(type(data), "__array__") else None

    def __len__(self) -> int:
        return arguments.length_of(self.iterable, self)

    def _open(self) -> Any:
        data = self.iterable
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


def listed_by(pipe: Any) -> Any:
    """All the items that `pipe` may yield, if it only selects or reorders a source's list."""
    while type(pipe).__name__ in ("Shuffler", "ShardingFilter", "Cycler", "Header", "Prefetcher"):
        pipe = next(pipe._stage_inputs(), None)
    return pipe._listed() if is_pipe(pipe) else None
