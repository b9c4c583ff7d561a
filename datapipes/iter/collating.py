"""Turning a batch of rows into columns."""

from __future__ import annotations

import functools
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from _native.pipes import combinators
from datapipes.bases.classes import Resumable, functional_datapipe
from datapipes.core import arguments
from datapipes.iter.mapping import Mapper
from datapipes.resuming.place import Place


def default_collate(batch: Sequence[Any]) -> Any:
    """torch's `default_collate` if the program has imported torch, and else `collate_arrays`."""
    torch_data = sys.modules.get("torch.utils.data")
    return collate_arrays(batch) if torch_data is None else torch_data.default_collate(batch)


def collate_arrays(batch: Sequence[Any]) -> Any:
    """Collates as torch does, into numpy arrays, or into lists where numpy is not installed.

    >>> collate_arrays([{"id": 1, "text": "a"}, {"id": 2, "text": "b"}])
    {'id': array([1, 2]), 'text': ['a', 'b']}
    """
    if len(batch) == 0:
        raise ValueError("collate: the batch is empty")
    first, numpy = batch[0], _numpy()
    if isinstance(first, str | bytes):
        return batch
    if isinstance(first, Mapping):
        return {key: collate_arrays([row[key] for row in batch]) for key in first}
    if isinstance(first, Sequence):
        if len(sizes := set(map(len, batch))) > 1:
            raise RuntimeError(f"collate: the rows differ in length: {sorted(sizes)}")
        columns = [collate_arrays(column) for column in zip(*batch, strict=True)]
        return first._make(columns) if hasattr(first, "_make") else columns
    if isinstance(first, int | float):
        return list(batch) if numpy is None else numpy.array(batch)
    if numpy is not None and hasattr(first, "__array__"):
        return numpy.stack(batch)
    raise TypeError(
        "collate: a batch must hold arrays, numbers, strings, or dicts and sequences of them; "
        f"not {type(first).__name__}. Pass a collate_fn."
    )


@functools.cache
def _numpy() -> Any:
    try:
        import numpy
    except ImportError:
        return None
    return numpy


@functional_datapipe("collate")
class Collator(Mapper[Any]):
    """Turns each batch of samples into one sample of batches, or applies `collate_fn` to it.

    >>> from datapipes import IterableWrapper
    >>> [batch] = IterableWrapper([{"x": 1, "y": "a"}, {"x": 2, "y": "b"}]).batch(2).collate()
    >>> batch["x"].tolist(), batch["y"]
    ([1, 2], ['a', 'b'])

    Numbers and arrays become tensors if the program has imported torch, else numpy arrays, and
    lists without numpy. `conversion` is another name for `collate_fn`.
    """

    def __init__(
        self,
        datapipe: Iterable[Any],
        conversion: Callable[[Any], Any] = default_collate,
        collate_fn: Callable[[Any], Any] | None = None,
    ) -> None:
        name, fn = ("conversion", conversion) if collate_fn is None else ("collate_fn", collate_fn)
        super().__init__(datapipe, arguments.function(name, fn, takes=1))

    def _stage_traits(self) -> dict[str, Any]:
        return {} if self.fn is default_collate else super()._stage_traits()


@functional_datapipe("rows2columnar")
class Rows2Columnar(Resumable[dict[Any, list[Any]]]):
    """Turns each batch of rows into a dict with a list for each column.

    >>> from datapipes import IterableWrapper
    >>> [columns] = IterableWrapper([(1, "a"), (2, "b")]).batch(2).rows2columnar(["x", "y"])
    >>> dict(columns)
    {'x': [1, 2], 'y': ['a', 'b']}

    `column_names` names the fields of sequences, and picks those of dicts. A row that lacks a
    field is an error, as the columns would no longer line up.
    """

    _keeps_keys = _one_for_one = True

    def __init__(
        self, source_datapipe: Iterable[Iterable[Any]], column_names: Sequence[Any] | None = None
    ) -> None:
        self.source_datapipe = arguments.iterable("source_datapipe", source_datapipe)
        if isinstance(column_names, str):
            raise TypeError("column_names must be a list of names, not one str")
        given = () if column_names is None else column_names
        self.column_names = list(arguments.iterable("column_names", given))

    def _open_pass(self, at: Place) -> Iterator[dict[Any, list[Any]]]:
        return combinators.Map(at.input(self.source_datapipe), self._columns)

    def __len__(self) -> int:
        return arguments.length_of(self.source_datapipe, self)

    def _columns(self, batch: Iterable[Any]) -> dict[Any, list[Any]]:
        names, columns = self.column_names, defaultdict(list)
        rows = 0
        for row in batch:
            rows += 1
            if isinstance(row, dict):
                for name in names or row:
                    columns[name].append(row[name])
                continue
            try:
                for position, value in enumerate(row):
                    columns[names[position]].append(value)
            except IndexError:
                raise IndexError(
                    f"rows2columnar: a row has more fields than the {len(names)} column_names"
                ) from None
        for name, values in columns.items():
            if len(values) != rows:
                raise ValueError(
                    f"rows2columnar: the column {name!r} has {len(values)} values for {rows} rows. "
                    "Give every row the same fields with map, and each column a name of its own"
                )
        return columns
