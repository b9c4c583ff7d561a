"""The two kinds of pipe, and the decorator that makes a pipe a chained method."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, Generic, TypeVar

from _native.pipes.combinators import Wrap
from _native.stages.proxies import as_pass
from datapipes.bases import passes
from datapipes.bases.timing import note_calls_by_hand, wrap_methods
from datapipes.core import arguments, as_datasets, catalogue
from datapipes.core.chaining import Chainable, Functions
from datapipes.core.graph import registered, sources_first
from datapipes.core.pipe import has_own
from datapipes.epoch import opening
from datapipes.epoch.upstream import NOTHING, upstream_of
from datapipes.methods import IterMethods, MapMethods
from datapipes.resuming.place import Place

T = TypeVar("T")
T_co = TypeVar("T_co", covariant=True)
C = TypeVar("C", bound=type)


class DataChunk(list[T]):
    """A batch: a list that `unbatch` opens."""

    @property
    def items(self) -> list[T]:
        return list(self)

    def raw_iterator(self) -> Iterator[T]:
        return iter(self)

    def as_str(self, indent: str = "") -> str:
        return f"{indent}[{', '.join(map(str, self))}]"


class _Base(Chainable):
    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        as_datasets.adopt(cls)

    def _state_of(self, place: Place, items: int) -> dict[str, Any]:
        from datapipes.resuming import states

        return states.state_of(self, place, items)

    def _resume(self, earlier: Place, state: Any) -> tuple[Place, Iterator[Any]]:
        from datapipes.resuming import states

        return states.resume(self, earlier, state)


class IterDataPipe(_Base, IterMethods[T_co], Generic[T_co]):
    """A pipe to iterate over. Define `__iter__`, and each item becomes a span.

    >>> class Squares(IterDataPipe[int]):
    ...     def __iter__(self):
    ...         for number in range(5):
    ...             yield number * number
    >>> list(Squares().batch(2))
    [[0, 1], [4, 9], [16]]

    `__iter__` may also return any iterator, or `self` if the class has `__next__`.
    """

    functions = Functions()

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        wrap_methods(cls, "__iter__", "__next__")
        note_calls_by_hand(cls)
        if hasattr(cls, "__next__") and not hasattr(cls, "state_dict"):
            cls.state_dict, cls.load_state_dict = _state_dict, _load_state_dict  # type: ignore[attr-defined]

    def __iter__(self) -> Iterator[T_co]:
        if not hasattr(type(self), "__next__"):
            raise NotImplementedError(f"{type(self).__name__} must define __iter__")
        return self  # type: ignore[return-value]

    def reset(self) -> None:
        """Called at each `iter()`, for a subclass that keeps state between items."""

    def set_epoch(self, epoch: int) -> None:
        """Make the next pass that of `epoch`, in every random stage. Later passes count on.

        >>> from datapipes import IterableWrapper
        >>> pipe = IterableWrapper(range(9)).shuffle(seed=0)
        >>> first = list(pipe)
        >>> pipe.set_epoch(0)
        >>> list(pipe) == first
        True
        """
        epoch = arguments.count("epoch", epoch, least=0)
        for pipe, _ in sources_first([self]):
            if pipe is not self and has_own(pipe, "set_epoch"):
                pipe.set_epoch(epoch)  # type: ignore[attr-defined]
        opening.tell(self, epoch)

    def __add__(self, other: Any) -> Any:
        if not isinstance(other, IterDataPipe):
            return as_datasets.joined("ChainDataset", self, other)
        return catalogue.built_in(catalogue.ITERABLE, "Concater")(self, other)

    def _begin_again(self, place: Place, staged: bool = False) -> Any:
        method: Any = type(self).__iter__
        if hasattr(method, "wrapper") and method.wrapper is method:
            return method.begin(self, place, staged)
        place.covers = True
        place.open(upstream_of(self), type(self).__name__)
        return place.select(iter(self), 0)


def _state_dict(pipe: Any) -> dict[str, Any]:
    """Of a pipe that is its own iterator."""
    stage = registered(pipe)
    return {} if stage.place is None else pipe._state_of(stage.place, stage.calls)


def _load_state_dict(pipe: Any, state: dict[str, Any]) -> None:
    if state:
        from datapipes.resuming import states

        states.replay(pipe, registered(pipe).place or passes.opened(pipe, Place()), state)


class Resumable(IterDataPipe[T_co]):
    """A built-in pipe, which opens its inputs through the place of each pass."""

    __iter__ = passes.iterate_alone

    def _open_pass(self, at: Place) -> Iterator[T_co]:
        raise NotImplementedError


class MapDataPipe(_Base, MapMethods[T_co], Generic[T_co]):
    """A pipe to index. Define `__getitem__`, and each lookup becomes a span keyed by its index.

    >>> class Squares(MapDataPipe[int]):
    ...     def __getitem__(self, index):
    ...         return index * index
    >>> Squares().map(str)[7]
    '49'
    """

    functions = Functions()
    _is_indexed = True

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        wrap_methods(cls, "__getitem__")

    def __getitem__(self, index: Any) -> T_co:
        raise NotImplementedError(f"{type(self).__name__} must define __getitem__")

    def __iter__(self) -> Iterator[T_co]:
        """By index up to `len()`, or with no length up to the first IndexError."""
        place = passes.opened(self, Place())
        return as_pass(Wrap(lambda: self._begin_again(place)), None, self, place)

    def __add__(self, other: Any) -> Any:
        if not isinstance(other, MapDataPipe):
            return as_datasets.joined("ConcatDataset", self, other)
        return catalogue.built_in(catalogue.MAP_STYLE, "Concater")(self, other)

    def _begin_again(self, place: Place) -> Iterator[T_co]:
        place.open(NOTHING, type(self).__name__)
        try:
            length = len(self)  # type: ignore[arg-type]
        except (TypeError, NotImplementedError):
            length = None
        for index in place.demand.positions():
            if length is not None and index >= length:
                return
            try:
                item = self[index]
            except IndexError:
                if length is None:
                    return
                raise
            yield item


def functional_datapipe(name: str, enable_df_api_tracing: bool = False) -> Callable[[C], C]:
    """Let a pipe class be chained as `.name(...)`, its source being its first argument.

    >>> from datapipes import IterableWrapper
    >>> @functional_datapipe("doubled")
    ... class Doubler(IterDataPipe[int]):
    ...     def __init__(self, source):
    ...         self.source = source
    ...     def __iter__(self):
    ...         return (2 * number for number in self.source)
    >>> list(IterableWrapper([1, 2]).doubled())
    [2, 4]

    It may take the name of a built-in method, but for those that torch itself has.
    `enable_df_api_tracing` has no effect.
    """

    def register(cls: C) -> C:
        if not (isinstance(cls, type) and issubclass(cls, IterDataPipe | MapDataPipe)):
            raise TypeError("functional_datapipe decorates an IterDataPipe or MapDataPipe class")
        cls.register_datapipe_as_function(name, cls)
        return cls

    return register
