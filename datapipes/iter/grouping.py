"""Gathering items that belong together: by key, by position or between separators."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

from _native import combinators
from datapipes import arguments
from datapipes.base import DataChunk, IterDataPipe, functional_datapipe

T = TypeVar("T")


@functional_datapipe("groupby")
class Grouper(IterDataPipe[Any]):
    """Gathers the items with one `group_key_fn(item)`, wherever they are in the stream.

    >>> from datapipes import IterableWrapper
    >>> list(IterableWrapper(["a1", "b1", "a2"]).groupby(lambda name: name[0], keep_key=True))
    [('a', ['a1', 'a2']), ('b', ['b1'])]

    A group leaves when it has `group_size` items, and all leave at the end. When `buffer_size`
    items wait (None: no limit), the largest group leaves early. If that one is smaller than
    `guaranteed_group_size`, by default `group_size`, it is an error, or with `drop_remaining`
    the group is dropped.
    """

    _function_attribute = "group_key_fn"

    def __init__(
        self,
        datapipe: Iterable[T],
        group_key_fn: Callable[[T], Any],
        *,
        keep_key: bool = False,
        buffer_size: int | None = 10000,
        group_size: int | None = None,
        guaranteed_group_size: int | None = None,
        drop_remaining: bool = False,
    ) -> None:
        self.datapipe = arguments.iterable("datapipe", datapipe)
        self.group_key_fn = arguments.function("group_key_fn", group_key_fn, takes=1)
        self.keep_key, self.drop_remaining = keep_key, drop_remaining
        self.group_size = None if group_size is None else arguments.count("group_size", group_size)
        if buffer_size is not None:
            buffer_size = arguments.count("buffer_size", buffer_size, least=group_size or 1)
        self.buffer_size = buffer_size
        if guaranteed_group_size is None:
            guaranteed_group_size = group_size or 1
        elif arguments.count("guaranteed_group_size", guaranteed_group_size) > (group_size or 0):
            raise arguments.BadCount("guaranteed_group_size needs a group_size at least as large")
        self.guaranteed_group_size = guaranteed_group_size

    def __iter__(self) -> Iterator[Any]:
        groups = self._groups()
        return groups if self.keep_key else (group for _, group in groups)

    def _groups(self) -> Iterator[tuple[Any, DataChunk[Any]]]:
        groups: defaultdict[Any, DataChunk[Any]] = defaultdict(DataChunk)
        held = 0
        for item in self.datapipe:
            key = self.group_key_fn(item)
            group = groups[key]
            group.append(item)
            held += 1
            if len(group) != self.group_size:
                if held != self.buffer_size:
                    continue
                sizes = list(map(len, groups.values()))
                key = list(groups)[sizes.index(max(sizes))]
            group = groups.pop(key)
            held -= len(group)
            if len(group) >= self.guaranteed_group_size:
                yield key, group
            elif not self.drop_remaining:
                raise RuntimeError(
                    f"groupby: {self.buffer_size} items fill the buffer, and its largest group, "
                    f"{key!r}, has {len(group)} of the {self.guaranteed_group_size} that it needs. "
                    "Raise buffer_size, lower guaranteed_group_size, or pass drop_remaining=True."
                )
        for key in list(groups):
            yield key, groups.pop(key)


def _join_lines(lines: list[str]) -> str:
    return "\n".join(lines)


@functional_datapipe("lines_to_paragraphs")
class ParagraphAggregator(IterDataPipe[tuple[str, Any]]):
    r"""Joins `(file, line)` pairs into `(file, paragraph)`, up to an empty line or the next file.

    >>> from datapipes import IterableWrapper
    >>> lines = IterableWrapper([("f", "a"), ("f", "b"), ("f", ""), ("f", "c")])
    >>> list(lines.lines_to_paragraphs())
    [('f', 'a\nb'), ('f', 'c')]
    """

    _function_attribute = "joiner"

    def __init__(
        self,
        source_datapipe: Iterable[tuple[str, Any]],
        joiner: Callable[[list[Any]], Any] = _join_lines,
    ) -> None:
        self.source_datapipe = arguments.iterable("source_datapipe", source_datapipe)
        self.joiner = arguments.function("joiner", joiner, takes=1)

    def __iter__(self) -> Iterator[tuple[str, Any]]:
        runs = itertools.groupby(self.source_datapipe, lambda pair: (pair[0], bool(pair[1])))
        for (name, has_text), pairs in runs:
            if has_text:
                yield name, self.joiner([line for _, line in pairs])


@functional_datapipe("windowed")
class Windower(IterDataPipe[tuple[Any, ...]]):
    """A window of `n` items that slides by `step`. `fillvalue` completes a short last one.

    >>> from datapipes import IterableWrapper
    >>> list(IterableWrapper(range(4)).windowed(3, step=2))
    [(0, 1, 2), (2, 3, None)]
    """

    def __init__(
        self, datapipe: Iterable[Any], n: int, fillvalue: Any = None, step: int = 1
    ) -> None:
        self.datapipe = arguments.iterable("datapipe", datapipe)
        self.n, self.step = arguments.count("n", n), arguments.count("step", step)
        self.fillvalue = fillvalue

    def __iter__(self) -> Iterator[tuple[Any, ...]]:
        from more_itertools import windowed

        return combinators.Wrap(lambda: windowed(self.datapipe, self.n, self.fillvalue, self.step))

    def __len__(self) -> int:
        items = arguments.length_of(self.datapipe, self)
        if items <= self.n:
            return min(items, 1)
        most_filled = min(self.n, self.step) - 1  # a window holds at least one new item
        return (items + most_filled - self.n) // self.step + 1


@functional_datapipe("split_at")
class SeparatorSplitter(IterDataPipe[list[T]]):
    """The lists of items between those for which `pred` is true, as `str.split` cuts text.

    >>> from datapipes import IterableWrapper
    >>> list(IterableWrapper("ab,c").split_at(lambda letter: letter == ","))
    [['a', 'b'], ['c']]

    It cuts at most `maxsplit` times (-1: no limit). With `keep_separator`, each separator comes
    in a list of its own.
    """

    _function_attribute = "pred"

    def __init__(
        self,
        datapipe: Iterable[T],
        pred: Callable[[T], object],
        maxsplit: int = -1,
        keep_separator: bool = False,
    ) -> None:
        self.datapipe = arguments.iterable("datapipe", datapipe)
        self.pred = arguments.function("pred", pred, takes=1)
        self.maxsplit = arguments.count("maxsplit", maxsplit, least=-1)
        self.keep_separator = keep_separator

    def __iter__(self) -> Iterator[list[T]]:
        from more_itertools import split_at

        return combinators.Wrap(
            lambda: split_at(iter(self.datapipe), self.pred, self.maxsplit, self.keep_separator)
        )
