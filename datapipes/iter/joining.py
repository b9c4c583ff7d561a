"""Pairing the items of one pipe with those of another, by position or by key."""

from __future__ import annotations

import itertools
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from _native.pipes import combinators
from _native.pipes.restart_points import RestartPoints
from datapipes.bases.classes import IterDataPipe, MapDataPipe, Resumable, functional_datapipe
from datapipes.core import arguments
from datapipes.resuming.demand import Demand
from datapipes.resuming.place import Input, Place, Restart

Key = Callable[[Any], Any]
Merge = Callable[[Any, Any], Any]


@functional_datapipe("zip_longest")
class ZipperLongest(Resumable[tuple[Any, ...]]):
    """A tuple with one item from each pipe, and `fill_value` for those that have ended.

    >>> from datapipes import IterableWrapper
    >>> list(IterableWrapper("ab").zip_longest(IterableWrapper([1])))
    [('a', 1), ('b', None)]
    """

    def __init__(self, *datapipes: IterDataPipe[Any], fill_value: Any = None) -> None:
        self.datapipes = arguments.pipes("datapipes", datapipes, IterDataPipe, least=0)
        self.fill_value = fill_value

    def _open_pass(self, at: Place) -> Iterator[tuple[Any, ...]]:
        inputs = [at.input(pipe) for pipe in self.datapipes]
        return combinators.Wrap(lambda: itertools.zip_longest(*inputs, fillvalue=self.fill_value))

    def __len__(self) -> int:
        return max((arguments.length_of(pipe, self) for pipe in self.datapipes), default=0)


class _KeyZipper(Resumable[Any]):
    _function_attribute = "merge_fn"
    _one_for_one = True

    def __init__(
        self, source: Iterable[Any], key_fn: Key, merge_fn: Merge | None, keep_key: bool
    ) -> None:
        self.source_datapipe, self.keep_key = source, keep_key
        self.key_fn = arguments.function("key_fn", key_fn, takes=1)
        self.merge_fn = None if merge_fn is None else arguments.function("merge_fn", merge_fn, 2)

    def __len__(self) -> int:
        return arguments.length_of(self.source_datapipe, self)

    def _merge(self, key: Any, item: Any, match: Any) -> Any:
        merged = (item, match) if self.merge_fn is None else self.merge_fn(item, match)
        return (key, merged) if self.keep_key else merged


@functional_datapipe("zip_with_iter")
class IterKeyZipper(_KeyZipper):
    """Pairs each item with the one of `ref_datapipe` that has the same key.

    >>> from datapipes import IterableWrapper
    >>> labels = IterableWrapper(["b.txt", "a.txt"])
    >>> list(IterableWrapper(["a.jpg", "b.jpg"]).zip_with_iter(labels, lambda name: name[0]))
    [('a.jpg', 'a.txt'), ('b.jpg', 'b.txt')]

    `ref_key_fn` is `key_fn` unless given. `merge_fn(item, match)` takes the place of the pair, and
    `keep_key` yields `(key, pair)`. A match is used once. When more than `buffer_size` references
    wait (None: no limit), the oldest goes. An item whose match has gone, or never comes, is a
    BufferError.
    """

    _by_position = True

    def __init__(
        self,
        source_datapipe: Iterable[Any],
        ref_datapipe: IterDataPipe[Any],
        key_fn: Key,
        ref_key_fn: Key | None = None,
        keep_key: bool = False,
        buffer_size: int | None = 10000,
        merge_fn: Merge | None = None,
    ) -> None:
        source = arguments.iterable("source_datapipe", source_datapipe)
        super().__init__(source, key_fn, merge_fn, keep_key)
        [self.ref_datapipe] = arguments.pipes("ref_datapipe", (ref_datapipe,), IterDataPipe)
        self.ref_key_fn = arguments.function(
            "ref_key_fn", key_fn if ref_key_fn is None else ref_key_fn, takes=1
        )
        if buffer_size is not None:
            buffer_size = arguments.count("buffer_size", buffer_size)
        self.buffer_size = buffer_size

    def _open_pass(self, at: Place) -> Iterator[Any]:
        saved = at.get("extra", {"waiting": [], "references": 0})
        pairs = at.run(
            self.source_datapipe, lambda items, marks: self._pairs(items, marks, references), ring=8
        )
        references = at.input(self.ref_datapipe, Demand(saved["waiting"], saved["references"]))
        of_source, before = at.mark, references.place

        def mark(position: int) -> Restart:
            own, inputs = of_source(position)  # type: ignore[misc]
            extra = own["extra"] or saved
            return own, [*inputs, (before, min(extra["waiting"], default=extra["references"]))]

        at.mark = mark
        return pairs

    def _pairs(self, items: Iterator[Any], marks: RestartPoints, ref: Input) -> Iterator[Any]:
        demand = ref.place.demand
        references, dropped = zip(demand.positions(), ref, strict=False), 0
        waiting: OrderedDict[Any, tuple[int, Any]] = OrderedDict()
        for reference in itertools.islice(references, len(demand.wanted)):
            self._admit(reference, waiting)
        taken, due = demand.start, 0
        for item in items:
            key = self.key_fn(item)
            if key not in waiting:
                for reference in references:
                    taken += 1
                    dropped += self._admit(reference, waiting)
                    if key in waiting:
                        break
                else:
                    hint = f" It may be among the {dropped} dropped: raise buffer_size."
                    raise BufferError(
                        f"zip_with_iter: ref_datapipe has no unused item with the key {key!r}."
                        + hint * bool(dropped)
                    )
            _, match = waiting.pop(key)
            if marks.taken >= due:
                origins = [origin for origin, _ in waiting.values()]
                marks.note({"waiting": origins, "references": taken}, ahead=1)
                due = marks.taken + len(origins) // 4
            yield self._merge(key, item, match)

    def _admit(self, reference: Any, waiting: OrderedDict[Any, Any]) -> bool:
        """Let a numbered `reference` wait for its item. Returns whether an older one had to go."""
        key = self.ref_key_fn(reference[1])
        if key in waiting:
            raise ValueError(f"zip_with_iter: ref_datapipe has the key {key!r} twice")
        full = self.buffer_size is not None and len(waiting) > self.buffer_size
        if full:
            waiting.popitem(last=False)
        waiting[key] = reference
        return full


@functional_datapipe("zip_with_map")
class MapKeyZipper(_KeyZipper):
    """Pairs each item with `map_datapipe[key_fn(item)]`.

    >>> from datapipes import IterableWrapper, SequenceWrapper
    >>> labels = SequenceWrapper({"a": 0, "b": 1})
    >>> list(IterableWrapper(["b.jpg"]).zip_with_map(labels, lambda name: name[0]))
    [('b.jpg', 1)]

    `merge_fn` and `keep_key` are as in `zip_with_iter`. A key with no match is a KeyError.
    """

    def __init__(
        self,
        source_iterdatapipe: Iterable[Any],
        map_datapipe: MapDataPipe[Any],
        key_fn: Key,
        merge_fn: Merge | None = None,
        keep_key: bool = False,
    ) -> None:
        source = arguments.iterable("source_iterdatapipe", source_iterdatapipe)
        super().__init__(source, key_fn, merge_fn, keep_key)
        [self.map_datapipe] = arguments.pipes("map_datapipe", (map_datapipe,), MapDataPipe)

    def _open_pass(self, at: Place) -> Iterator[Any]:
        return combinators.Map(at.input(self.source_datapipe), self._join)

    def _join(self, item: Any) -> Any:
        key = self.key_fn(item)
        try:
            match = self.map_datapipe[key]
        except LookupError as error:
            raise KeyError(f"zip_with_map: map_datapipe has no item for the key {key!r}") from error
        return self._merge(key, item, match)
