"""Pipes that apply the user's function."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

from _native import combinators
from datapipes import arguments, columns
from datapipes.base import IterDataPipe, functional_datapipe
from datapipes.streams import StreamWrapper
from instrument import origins

T = TypeVar("T")
_GENERATOR = 0x20  # inspect.CO_GENERATOR


def identity(item: T) -> T:
    return item


@functional_datapipe("map")
class Mapper(IterDataPipe[T]):
    """Applies `fn` to each item, or to its `input_col`, with the result in `output_col`.

    >>> from datapipes import IterableWrapper
    >>> list(IterableWrapper([1, 2]).map(str))
    ['1', '2']
    >>> list(IterableWrapper([(2, 3)]).map(pow, input_col=(0, 1), output_col=-1))
    [(2, 3, 8)]

    With no `output_col`, the result takes the place of the input columns.
    """

    _keeps_keys = True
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

    def __iter__(self) -> Iterator[T]:
        function = columns.rewriting(self.fn, self.input_col, self.output_col)
        return combinators.Map(self.datapipe, function)

    def __len__(self) -> int:
        return arguments.length_of(self.datapipe, self)

    def _stage_traits(self) -> dict[str, Any]:
        return {"function": _row_function(self.fn, self.input_col)}


def _row_function(fn: Callable[..., Any], input_col: Any) -> str:
    """How advice should name a function of the whole item."""
    return origins.name_of(fn) if input_col is None else "fn"


@functional_datapipe("filter")
class Filter(IterDataPipe[T]):
    """Keeps the items for which `filter_fn`, of the item or its `input_col`, is True.

    >>> from datapipes import IterableWrapper
    >>> list(IterableWrapper(["1", "a", "2"]).filter(str.isdigit))
    ['1', '2']

    It must return a bool (numpy's counts). Streams in a dropped item are closed.
    """

    _keeps_keys = True
    _function_attribute = "filter_fn"

    def __init__(
        self, datapipe: Iterable[T], filter_fn: Callable[..., Any], input_col: Any = None
    ) -> None:
        self.datapipe = arguments.iterable("datapipe", datapipe)
        columns.check("filter_fn", filter_fn, input_col)
        self.filter_fn, self.input_col = filter_fn, input_col

    def __iter__(self) -> Iterator[T]:
        predicate = columns.reading(self.filter_fn, self.input_col)
        return combinators.Filter(self.datapipe, predicate, _as_bool, StreamWrapper.close_streams)


def _as_bool(verdict: object) -> bool:
    kind = type(verdict)
    if kind.__module__ == "numpy" and kind.__name__ in ("bool", "bool_"):
        return bool(verdict)
    raise ValueError(f"filter_fn must return a bool, not {kind.__name__}")


@functional_datapipe("flatmap")
class FlatMapper(IterDataPipe[T]):
    """Yields everything in `fn` of each item, or of its `input_col`; with no `fn`, in the item.

    >>> from datapipes import IterableWrapper
    >>> list(IterableWrapper(["a b", "c"]).flatmap(str.split))
    ['a', 'b', 'c']
    """

    _keeps_keys = True
    _function_attribute = "fn"

    def __init__(
        self,
        datapipe: Iterable[Any],
        fn: Callable[..., Iterable[T]] | None = None,
        input_col: Any = None,
    ) -> None:
        self.datapipe = arguments.iterable("datapipe", datapipe)
        self.fn: Callable[..., Any] = identity if fn is None else fn
        self.input_col = input_col
        columns.check("fn", self.fn, input_col)

    def __iter__(self) -> Iterator[T]:
        return combinators.Expand(self.datapipe, columns.reading(self.fn, self.input_col), False)

    def _stage_traits(self) -> dict[str, Any]:
        function = origins.python_function(self.fn)
        if self.fn is identity or (function and function.__code__.co_flags & _GENERATOR):
            return {}  # a pool would only make the generator, and not run it
        return {"function": _row_function(self.fn, self.input_col), "flattens": True}


@functional_datapipe("apply")
class Applier(IterDataPipe[T]):
    """Makes a stage of any function from an iterator to an iterable: `fn(items, *args)`.

    >>> from itertools import accumulate
    >>> from datapipes import IterableWrapper
    >>> list(IterableWrapper([1, 3, 2]).apply(accumulate, max))
    [1, 3, 3]
    """

    _function_attribute = "fn"

    def __init__(
        self, datapipe: Iterable[Any], fn: Callable[..., Iterable[T]], *args: Any, **kwargs: Any
    ) -> None:
        self.datapipe = arguments.iterable("datapipe", datapipe)
        self.fn, self.args, self.kwargs = arguments.function("fn", fn), args, kwargs

    def __iter__(self) -> Iterator[T]:
        return combinators.Wrap(lambda: self.fn(iter(self.datapipe), *self.args, **self.kwargs))
