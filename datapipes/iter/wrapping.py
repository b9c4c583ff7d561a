"""Where a pipeline starts."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

from _native.pipes import combinators
from datapipes.bases.classes import Resumable
from datapipes.core import arguments, peers
from datapipes.core.graph import readers_of, streams_of
from datapipes.core.pipe import Pipe, has_state, is_pipe, pipes_of
from datapipes.core.sets import has_one_order, in_one_order, is_set
from datapipes.epoch.shares import count_of
from datapipes.epoch.upstream import NOBODY, Levels
from datapipes.iter import huggingface
from datapipes.resuming import own
from datapipes.resuming.place import Place

T = TypeVar("T")
_IMMUTABLE = frozenset({int, float, str, bytes, bool, type(None)})
_SEQUENCES = (list, tuple, range, str, bytes)


def protective_copy(data: Any) -> Any:
    """A deep copy, so that later stages may change items in place. Open files are shared."""
    if type(data) in (range, str, bytes) or peers.is_loader(data):  # a loader makes new items
        return data
    if type(data) in (list, tuple) and _IMMUTABLE.issuperset(map(type, data)):
        return data[:]
    import copy

    try:
        return copy.deepcopy(data)
    except TypeError:
        if type(data) is dict:
            return {key: protective_copy(value) for key, value in data.items()}
        return type(data)(map(protective_copy, data)) if type(data) in (list, tuple) else data


class IterableWrapper(Resumable[T]):
    """Makes any iterable a pipe. Each pass works on a deep copy unless `deepcopy=False`.

    >>> list(IterableWrapper(range(3)))
    [0, 1, 2]

    A generator object can be read only once, so a second pass over one is an error.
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
        if peers.is_loader(data) and not has_state(data):
            own.refuse(at, "torch's DataLoader has no state. Use ours, or StatefulDataLoader")
        elif not has_one_order(data):
            own.refuse(at, "a set of objects has another order in each process. Wrap a list")
        if not self._iterates_users_code():
            return combinators.Wrap(lambda: at.pick(in_one_order(self._open())))
        iterate = functools.partial(self._iterate, at.whole)

        def begin() -> Any:
            if huggingface.is_stream(data := self._open()):
                data = huggingface.for_a_pass(data, at.get("own") is not None)
            return own.begin(data, iterate, at, of_a_pipe=False)

        return combinators.Wrap(begin)

    def _comes_divided(self) -> Levels:
        data = self.iterable
        return huggingface.levels_of(data) if huggingface.is_stream(data) else NOBODY

    def _changes_items(self) -> bool:
        """A Dataset is read by index, whatever its transforms make of the samples."""
        return not hasattr(type(self.iterable), "__iter__")

    def _iterate(self, whole: Any, data: Any) -> Iterator[T]:
        iterator, root = iter(data), whole.root_or(self)
        if peers.is_loader(data) and any(p._holds_items for p in readers_of(self, root)):
            own.read_ahead[iterator] = whole
        return iterator  # type: ignore[no-any-return]

    def _iterates_users_code(self) -> bool:
        data = self.iterable
        is_plain = type(data) in _SEQUENCES or is_set(data) or peers.is_array(data)
        return not is_plain and not is_pipe(data)

    def _pipes_within(self) -> list[Pipe]:
        return pipes_of(self.iterable.dataset) if peers.is_loader(self.iterable) else []  # type: ignore[attr-defined]

    def _count(self, limit: int) -> int | None:
        return count_of(self.iterable, limit) if is_pipe(self.iterable) else super()._count(limit)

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
            raise RuntimeError(
                f"IterableWrapper holds a {type(data).__name__}, which an earlier pass has "
                "consumed, so this epoch would be short or empty. Wrap something that can be "
                "iterated again, or write an IterDataPipe whose __iter__ makes a new generator."
            )
        self._consumed = True
        return data


def listed_by(pipe: Any) -> Any:
    """All the items that `pipe` may yield, if it only selects or reorders a source's list."""
    while is_pipe(pipe) and pipe._leaves_items_alone and len(streams_of(pipe)) == 1:
        [pipe] = streams_of(pipe)
    return pipe._listed() if is_pipe(pipe) else None
