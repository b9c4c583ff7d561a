"""Pipes that apply the user's function."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import Any, TypeVar

from _native.pipes import combinators
from datapipes.bases.classes import Resumable, functional_datapipe
from datapipes.core import arguments, columns, failures
from datapipes.core.graph import streams_of
from datapipes.core.pipe import is_pipe
from datapipes.core.streams import StreamWrapper
from datapipes.resuming import own
from datapipes.resuming.expanding import expanding
from datapipes.resuming.place import Place
from instrument.base import locations

T = TypeVar("T")
_GENERATOR = 0x20  # inspect.CO_GENERATOR


def identity(item: T) -> T:
    return item


def _as_tuple(*fields: Any) -> tuple[Any, ...]:
    return fields


def unchanged(input_col: Any) -> Callable[..., Any]:
    """The function that gives those columns as they are."""
    return _as_tuple if isinstance(input_col, list | tuple) and len(input_col) > 1 else identity


@functional_datapipe("map")
class Mapper(Resumable[T]):
    """Applies `fn` to each item, or to its `input_col`, with the result in `output_col`.

    >>> from datapipes import IterableWrapper
    >>> list(IterableWrapper([1, 2]).map(str))
    ['1', '2']
    >>> list(IterableWrapper([(2, 3)]).map(pow, input_col=(0, 1), output_col=-1))
    [(2, 3, 8)]

    With no `output_col`, the result takes the place of the input columns.
    """

    _keeps_keys = _one_for_one = _catches_errors = _passes_failures = True
    _function_attribute = "fn"

    def __init__(
        self,
        datapipe: Iterable[Any],
        fn: Callable[..., Any],
        input_col: Any = None,
        output_col: Any = None,
    ) -> None:
        self.datapipe = arguments.iterable("datapipe", datapipe)
        self.output_col = columns.check("fn", fn, input_col, output_col)
        self.fn, self.input_col = fn, input_col

    def _open_pass(self, at: Place) -> Iterator[T]:
        function = columns.rewriting(self.fn, self.input_col, self.output_col)
        return combinators.Map(at.input(self.datapipe), failures.catching(function, at.catches))

    def __len__(self) -> int:
        return arguments.length_of(self.datapipe, self)

    def _stage_traits(self) -> dict[str, Any]:
        return {"function": _row_function(self.fn, self.input_col)}


def _row_function(fn: Callable[..., Any], input_col: Any) -> str:
    """How advice should name a function of the whole item."""
    return locations.name_of(fn) if input_col is None else "fn"


@functional_datapipe("filter")
class Filter(Resumable[T]):
    """Keeps the items for which `filter_fn`, of the item or its `input_col`, is True.

    >>> from datapipes import IterableWrapper
    >>> list(IterableWrapper(["1", "a", "2"]).filter(str.isdigit))
    ['1', '2']

    It must return a bool (numpy's counts). Streams in a dropped item are closed.
    """

    _keeps_keys = _takes_any_items = _passes_failures = True
    _function_attribute = "filter_fn"

    def __init__(
        self, datapipe: Iterable[T], filter_fn: Callable[..., Any], input_col: Any = None
    ) -> None:
        self.datapipe = arguments.iterable("datapipe", datapipe)
        columns.check("filter_fn", filter_fn, input_col)
        self.filter_fn, self.input_col = filter_fn, input_col

    def _open_pass(self, at: Place) -> Iterator[T]:
        predicate = columns.reading(self.filter_fn, self.input_col)
        if at.catches:
            predicate = functools.partial(_failed_or, predicate)
        items, marks = at.follow(self.datapipe)
        if (again := at.demand.start - marks.given) > 0 and at.epoch.old is None:
            from datapipes.resuming import repeatable

            predicate = repeatable.deciding(predicate, at.name, again)
        kept = combinators.Filter(items, predicate, _as_bool, StreamWrapper.close_streams, marks)
        return at.select(kept, marks.given)

    def _count(self, limit: int) -> int | None:
        source: Any = self.datapipe
        while is_pipe(source) and source._rearranges and source._is_random():
            source = next(iter(streams_of(source)), None) if not source._merges else None
        listed = source._listed() if is_pipe(source) else None
        if listed is None:
            return None
        kept = filter(columns.reading(self.filter_fn, self.input_col), listed)
        return sum(1 for _ in islice(kept, limit))


def _failed_or(predicate: Callable[[Any], Any], item: Any) -> Any:
    return type(item) is failures.Failed or predicate(item)


def _as_bool(verdict: object) -> bool:
    kind = type(verdict)
    if kind.__module__ == "numpy" and kind.__name__ in ("bool", "bool_"):
        return bool(verdict)
    raise ValueError(f"filter_fn must return a bool, not {kind.__name__}")


@functional_datapipe("flatmap")
class FlatMapper(Resumable[T]):
    """Yields everything in `fn` of each item, or of its `input_col`; with no `fn`, in the item.

    >>> from datapipes import IterableWrapper
    >>> list(IterableWrapper(["a b", "c"]).flatmap(str.split))
    ['a', 'b', 'c']
    """

    _keeps_keys = _takes_any_items = _holds_items = _opens_other_pipes = True
    _function_attribute = "fn"
    _yields = "pieces"

    def __init__(
        self,
        datapipe: Iterable[Any],
        fn: Callable[..., Iterable[T]] | None = None,
        input_col: Any = None,
    ) -> None:
        self.datapipe = arguments.iterable("datapipe", datapipe)
        self.fn: Callable[..., Any] = unchanged(input_col) if fn is None else fn
        self.input_col = input_col
        columns.check("fn", self.fn, input_col)

    def _open_pass(self, at: Place) -> Iterator[T]:
        return expanding(at, self.datapipe, columns.reading(self.fn, self.input_col))

    def _stage_traits(self) -> dict[str, Any]:
        function = locations.python_function(self.fn)
        if self.fn in (identity, _as_tuple) or (
            function and function.__code__.co_flags & _GENERATOR
        ):
            return {}  # a pool would only make the generator, and not run it
        return {"function": _row_function(self.fn, self.input_col), "flattens": True}


@functional_datapipe("apply")
class Applier(Resumable[T]):
    """Makes a stage of any function from an iterator to an iterable: `fn(items, *args)`.

    >>> from itertools import accumulate
    >>> from datapipes import IterableWrapper
    >>> list(IterableWrapper([1, 3, 2]).apply(accumulate, max))
    [1, 3, 3]
    """

    _function_attribute = "fn"
    _holds_items = True

    def __init__(
        self, datapipe: Iterable[Any], fn: Callable[..., Iterable[T]], *args: Any, **kwargs: Any
    ) -> None:
        self.datapipe = arguments.iterable("datapipe", datapipe)
        self.fn, self.args, self.kwargs = arguments.function("fn", fn), args, kwargs

    def _open_pass(self, at: Place) -> Iterator[T]:
        items, _ = at.follow(self.datapipe)  # the function's own state is made again by replay
        made = combinators.Wrap(lambda: self.fn(iter(items), *self.args, **self.kwargs))
        return own.replayed(made, at)  # type: ignore[no-any-return]

    def _iterates_users_code(self) -> bool:
        return True
