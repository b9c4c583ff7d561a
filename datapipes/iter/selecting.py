"""Taking some of a stream."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterable, Iterator, Sized
from itertools import islice
from typing import Any, TypeVar

from _native.pipes import combinators
from datapipes.bases.classes import Resumable, functional_datapipe
from datapipes.core import arguments, former_names
from datapipes.epoch.shares import count_of
from datapipes.resuming import own
from datapipes.resuming.place import Place

T = TypeVar("T")


@functional_datapipe("header")
class Header(Resumable[T]):
    """The first `limit` items, or all with None. It reads no item beyond them.

    >>> from datapipes import IterableWrapper
    >>> list(IterableWrapper(range(100)).header(3))
    [0, 1, 2]

    If the source has no length, `len()` is `limit`, with a warning that it may be too high.
    """

    _keeps_keys = _takes_any_items = _leaves_items_alone = True

    def __init__(self, source_datapipe: Iterable[T], limit: int | None = 10) -> None:
        self.source_datapipe = arguments.iterable("source_datapipe", source_datapipe)
        self.limit = None if limit is None else arguments.count("limit", limit, least=0)

    def _open_pass(self, at: Place) -> Iterator[T]:
        items, (wanted, start) = at.input(self.source_datapipe), at.demand
        left = None if self.limit is None else len(wanted) + self.limit - start
        return combinators.Wrap(lambda: islice(items, left))

    def _counts_items(self) -> bool:
        return True

    def _count(self, limit: int) -> int | None:
        items = count_of(self.source_datapipe, limit)
        return items if items is None or self.limit is None else min(items, self.limit)

    def __len__(self) -> int:
        try:
            items = arguments.length_of(self.source_datapipe, self)
        except TypeError:
            if self.limit is None:
                raise
            if arguments.asking_quietly.get():
                return self.limit
            warnings.warn(
                "header's source has no length, so len(), which list() calls too, is the limit and "
                "may be too high. Add .set_length(n) to state it.",
                stacklevel=2,
            )
            return self.limit
        return items if self.limit is None else min(items, self.limit)


@functional_datapipe("take_while")
@functional_datapipe("takewhile")
class WhileTaker(Resumable[T]):
    """The items before the first for which `predicate` is false. `take_while` is the same.

    >>> from datapipes import IterableWrapper
    >>> list(IterableWrapper("12a3").takewhile(str.isdigit))
    ['1', '2']
    """

    _keeps_keys = True
    _function_attribute = "predicate"

    def __init__(self, datapipe: Iterable[T], predicate: Callable[[T], object]) -> None:
        self.datapipe = arguments.iterable("datapipe", datapipe)
        self.predicate = arguments.function("predicate", predicate, takes=1)

    def _open_pass(self, at: Place) -> Iterator[T]:
        return self._take(at.input(self.datapipe))

    def _counts_items(self) -> bool:
        return True

    def _take(self, items: Iterable[T]) -> Iterator[T]:
        # Under itertools.takewhile, a StopIteration in the predicate would end the epoch silently.
        for item in items:
            if not self.predicate(item):
                return
            yield item


@functional_datapipe("unique_everseen")
class Deduplicator(Resumable[T]):
    """Drops each item that equals an earlier one of this pass, or whose `key(item)` does.

    >>> from datapipes import IterableWrapper
    >>> list(IterableWrapper("abAc").unique_everseen(str.lower))
    ['a', 'b', 'c']

    It remembers every distinct key. Unhashable ones work, but are searched one by one.
    """

    _keeps_keys = True
    _function_attribute = "key"

    def __init__(self, datapipe: Iterable[T], key: Callable[[T], Any] | None = None) -> None:
        self.datapipe = arguments.iterable("datapipe", datapipe)
        self.key = None if key is None else arguments.function("key", key, takes=1)

    def _open_pass(self, at: Place) -> Iterator[T]:
        from more_itertools import unique_everseen

        items, _ = at.follow(self.datapipe)  # what it has seen can only be read again
        return at.select(combinators.Wrap(lambda: unique_everseen(items, self.key)), 0)


class _InOrder:
    def __init__(self, data_source: Sized) -> None:
        self.data_source = data_source

    def __iter__(self) -> Iterator[int]:
        return iter(range(len(self)))

    def __len__(self) -> int:
        return len(self.data_source)


class Sampler(Resumable[Any]):
    """Yields what `sampler(*sampler_args, data_source=datapipe, **sampler_kwargs)` yields.

    >>> from datapipes import IterableWrapper
    >>> list(Sampler(IterableWrapper("abc")))
    [0, 1, 2]

    As in torch, these are indices and not items; by default, all in order. A random sampler
    keeps its own seed.
    """

    def __init__(
        self,
        datapipe: Sized,
        sampler: Callable[..., Iterable[Any]] = _InOrder,
        sampler_args: tuple[Any, ...] | None = None,
        sampler_kwargs: dict[str, Any] | None = None,
    ) -> None:
        if not isinstance(datapipe, Sized):
            raise arguments.BadCount(f"datapipe needs a length; {type(datapipe).__name__} has none")
        self.datapipe = datapipe
        options = {**(sampler_kwargs or {}), "data_source": datapipe}
        made = arguments.function("sampler", sampler)(*(sampler_args or ()), **options)
        self.sampler = arguments.iterable("what sampler returns", made)

    def _open_pass(self, at: Place) -> Iterator[Any]:
        return combinators.Wrap(lambda: own.begin(self.sampler, iter, at, of_a_pipe=False))

    def _iterates_users_code(self) -> bool:
        return True

    def __len__(self) -> int:
        return arguments.length_of(self.sampler, self)


__getattr__ = former_names.find
