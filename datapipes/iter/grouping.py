"""Gathering items that belong together: by key, by position or between separators."""

from __future__ import annotations

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeVar

from _native.pipes import combinators
from _native.pipes.restart_points import RestartPoints
from datapipes.bases.classes import DataChunk, Resumable, functional_datapipe
from datapipes.core import arguments, former_names
from datapipes.resuming.demand import Demand
from datapipes.resuming.place import Place

T = TypeVar("T")


@functional_datapipe("groupby")
class Grouper(Resumable[Any]):
    """Gathers the items with one `group_key_fn(item)`, wherever they are in the stream.

    >>> from datapipes import IterableWrapper
    >>> list(IterableWrapper(["a1", "b1", "a2"]).groupby(lambda name: name[0], keep_key=True))
    [('a', ['a1', 'a2']), ('b', ['b1'])]

    A group leaves when it has `group_size` items, and all leave at the end. When `buffer_size`
    items wait (None: no limit), the largest group leaves early. If that one is smaller than
    `guaranteed_group_size`, by default `group_size`, it is an error, or with `drop_remaining`
    the group is dropped.
    """

    _holds_items = True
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

    def _open_pass(self, at: Place) -> Iterator[Any]:
        def results(items: Iterator[Any], marks: RestartPoints) -> Iterator[Any]:
            groups = self._groups(items, marks, at.inputs[0].demand)
            return groups if self.keep_key else (group for _, group in groups)

        return at.run(self.datapipe, results, ring=4)

    def _groups(
        self, items: Iterator[Any], marks: RestartPoints, demand: Demand
    ) -> Iterator[tuple[Any, DataChunk[Any]]]:
        """Given only the waiting items again, in their order, it makes the same groups of them."""
        groups: defaultdict[Any, DataChunk[Any]] = defaultdict(DataChunk)
        origins: defaultdict[Any, list[int]] = defaultdict(list)
        held, due = 0, demand.start + 1
        for origin, item in zip(demand.positions(), items, strict=False):
            if origin >= due:
                marks.note({"held": [*itertools.chain(*origins.values())]}, held=1)
                due = origin + 4 + held
            key = self.group_key_fn(item)
            origins[key].append(origin)
            group = groups[key]
            group.append(item)
            held += 1
            if len(group) != self.group_size:
                if held != self.buffer_size:
                    continue
                sizes = list(map(len, groups.values()))
                key = list(groups)[sizes.index(max(sizes))]
            group = groups.pop(key)
            held -= len(origins.pop(key))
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
class ParagraphAggregator(Resumable[tuple[str, Any]]):
    r"""Joins `(file, line)` pairs into `(file, paragraph)`, up to an empty line or the next file.

    >>> from datapipes import IterableWrapper
    >>> lines = IterableWrapper([("f", "a"), ("f", "b"), ("f", ""), ("f", "c")])
    >>> list(lines.lines_to_paragraphs())
    [('f', 'a\nb'), ('f', 'c')]
    """

    _holds_items = True
    _yields = "records"
    _function_attribute = "joiner"

    def __init__(
        self,
        source_datapipe: Iterable[tuple[str, Any]],
        joiner: Callable[[list[Any]], Any] = _join_lines,
    ) -> None:
        self.source_datapipe = arguments.iterable("source_datapipe", source_datapipe)
        self.joiner = arguments.function("joiner", joiner, takes=1)

    def _open_pass(self, at: Place) -> Iterator[tuple[str, Any]]:
        return at.run(self.source_datapipe, self._paragraphs)

    def _paragraphs(self, items: Iterator[Any], marks: RestartPoints) -> Iterator[tuple[str, Any]]:
        runs = itertools.groupby(items, lambda pair: (pair[0], bool(pair[1])))
        for (name, has_text), pairs in runs:
            marks.note(held=1)
            if has_text:
                yield name, self.joiner([line for _, line in pairs])


@functional_datapipe("windowed")
class Windower(Resumable[tuple[Any, ...]]):
    """A window of `n` items that slides by `step`. `fillvalue` completes a short last one.

    >>> from datapipes import IterableWrapper
    >>> list(IterableWrapper(range(4)).windowed(3, step=2))
    [(0, 1, 2), (2, 3, None)]
    """

    _holds_items = True

    def __init__(
        self, datapipe: Iterable[Any], n: int, fillvalue: Any = None, step: int = 1
    ) -> None:
        self.datapipe = arguments.iterable("datapipe", datapipe)
        self.n, self.step = arguments.count("n", n), arguments.count("step", step)
        self.fillvalue = fillvalue

    def _open_pass(self, at: Place) -> Iterator[tuple[Any, ...]]:
        from more_itertools import windowed

        # From the window before, as a first one is completed even if it has nothing new.
        step, first = self.step, max(0, at.demand.first - 1)
        items = at.input(self.datapipe, Demand((), first * step))
        before = items.place
        at.mark = lambda position: ({}, [(before, max(0, position - 1) * step)])
        windows = combinators.Wrap(lambda: windowed(items, self.n, self.fillvalue, step))
        return at.select(windows, first)

    def __len__(self) -> int:
        items = arguments.length_of(self.datapipe, self)
        if items <= self.n:
            return min(items, 1)
        most_filled = min(self.n, self.step) - 1  # a window holds at least one new item
        return (items + most_filled - self.n) // self.step + 1


@functional_datapipe("split_at")
class SeparatorSplitter(Resumable[list[T]]):
    """The lists of items between those for which `pred` is true, as `str.split` cuts text.

    >>> from datapipes import IterableWrapper
    >>> list(IterableWrapper("ab,c").split_at(lambda letter: letter == ","))
    [['a', 'b'], ['c']]

    It cuts at most `maxsplit` times (-1: no limit). With `keep_separator`, each separator comes
    in a list of its own.
    """

    _holds_items = True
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

    def _open_pass(self, at: Place) -> Iterator[list[T]]:
        left = at.get("extra", self.maxsplit)
        return at.run(self.datapipe, lambda items, marks: self._parts(items, marks, left))

    def _parts(self, items: Iterator[T], marks: RestartPoints, left: int) -> Iterator[list[T]]:
        """`left` more cuts are allowed."""
        part: list[T] = []
        for item in items:
            if not left or not self.pred(item):
                part.append(item)
                continue
            left = max(-1, left - 1)
            marks.note(left, ahead=1 + bool(self.keep_separator))
            yield part
            part = []
            if self.keep_separator:
                yield [item]
        yield part


__getattr__ = former_names.find
