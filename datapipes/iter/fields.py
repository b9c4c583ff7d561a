"""Picking, dropping and flattening the fields of each tuple, list or dict."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping
from typing import Any

from _native.pipes import combinators
from datapipes.bases.classes import Resumable, functional_datapipe
from datapipes.core import arguments
from datapipes.resuming.place import Place

_MAPPINGS = (dict, Mapping)  # dict first, as that test is much quicker


class _RowEditor(Resumable[Any]):
    """One row out for each row in. A subclass defines `_edit`."""

    _keeps_keys = _one_for_one = True
    datapipe: Iterable[Any]

    def _open_pass(self, at: Place) -> Iterator[Any]:
        return combinators.Map(at.input(self.datapipe), self._edit)

    def __len__(self) -> int:
        return arguments.length_of(self.datapipe, self)

    def _edit(self, row: Any) -> Any:
        raise NotImplementedError

    def _found(self, row: Any, wanted: frozenset[Any]) -> Collection[Any]:
        """The keys or positions that `wanted` stands for in `row`, which must have them all."""
        if isinstance(row, _MAPPINGS):
            found = [key for key in wanted if key in row]
        else:
            size = len(row)
            found = [index % size for index in wanted if index in range(-size, size)]
        if len(found) < len(wanted):
            raise self._lacks(row, wanted)
        return found

    def _lacks(self, row: Any, wanted: frozenset[Any]) -> LookupError:
        keyed = isinstance(row, _MAPPINGS)
        has = row if keyed else range(-len(row), len(row))
        missing = sorted((field for field in wanted if field not in has), key=repr)
        return (KeyError if keyed else IndexError)(
            f"{type(self).__name__}: a row lacks the fields {missing}. It has "
            f"{list(row) if keyed else len(row)!s:.200}. For rows that differ, use map"
        )

    def _select(self, row: Any, wanted: frozenset[Any], keep: bool) -> Any:
        if not isinstance(row, (tuple, list, *_MAPPINGS)):
            raise self._no_fields(row)
        found = self._found(row, wanted)
        if not isinstance(row, (tuple, list)):
            return {key: value for key, value in row.items() if (key in wanted) is keep}
        fields = [value for index, value in enumerate(row) if (index in found) is keep]
        return tuple(fields) if isinstance(row, tuple) else fields

    def _no_fields(self, row: Any) -> TypeError:
        return TypeError(
            f"{type(self).__name__} needs tuples, lists or dicts, not {type(row).__name__}. "
            "For other items, use map"
        )


def _field_set(name: str, fields: Any) -> frozenset[Any]:
    """Only a list means several, as a tuple can be a dict's key."""
    try:
        return frozenset(fields if isinstance(fields, list) else [fields])
    except TypeError:
        raise TypeError(f"{name} must be a position, a key, or a list of them") from None


@functional_datapipe("drop")
class Dropper(_RowEditor):
    """Removes the fields at `indices`: a position or key, or a list of them.

    >>> from datapipes import IterableWrapper
    >>> list(IterableWrapper([("a", "b", "c")]).drop([0, -1]))
    [('b',)]

    A missing field is an error.
    """

    def __init__(self, datapipe: Iterable[Any], indices: Hashable | list[Any]) -> None:
        self.datapipe = arguments.iterable("datapipe", datapipe)
        self.indices = _field_set("indices", indices)

    def _edit(self, row: Any) -> Any:
        return self._select(row, self.indices, keep=False)


@functional_datapipe("slice")
class Slicer(_RowEditor):
    """Keeps `row[index:stop:step]`, or the fields in the list `index`, or a dict's key `index`.

    >>> from datapipes import IterableWrapper
    >>> list(IterableWrapper([("a", "b", "c")]).slice(1))
    [('b', 'c')]
    >>> list(IterableWrapper([{"x": 1, "y": 2, "z": 3}]).slice(["z", "x"]))
    [{'x': 1, 'z': 3}]

    Fields stay in the row's order. A missing field is an error.
    """

    def __init__(
        self,
        datapipe: Iterable[Any],
        index: Hashable | list[Any],
        stop: int | None = None,
        step: int | None = None,
    ) -> None:
        self.datapipe = arguments.iterable("datapipe", datapipe)
        self.index, self._wanted = index, _field_set("index", index)
        self.stop = None if stop is None else arguments.count("stop", stop, least=None)
        self.step = None if step is None else arguments.count("step", step, least=None)
        if step == 0:
            raise ValueError("step must not be 0")
        if isinstance(index, list) and (stop or step):
            raise ValueError("stop and step have no meaning when index is a list")

    def _edit(self, row: Any) -> Any:
        index: Any = self.index
        if isinstance(index, list):
            return self._select(row, self._wanted, keep=True)
        if isinstance(row, tuple | list):
            return row[index : self.stop : self.step]
        if not isinstance(row, _MAPPINGS):
            raise self._no_fields(row)
        if index not in row:
            raise self._lacks(row, self._wanted)
        return {index: row[index]}


@functional_datapipe("flatten")
class Flattener(_RowEditor):
    """Puts the contents of the nested fields at `indices`, by default all, in their place.

    >>> from datapipes import IterableWrapper
    >>> list(IterableWrapper([(0, (1, 2), [3, [4]])]).flatten())
    [(0, 1, 2, 3, [4])]

    It opens one level: dicts in a dict, tuples and lists in anything else. A missing field is
    an error, and so are two values that would get the same key.
    """

    def __init__(
        self, datapipe: Iterable[Any], indices: Hashable | list[Any] | None = None
    ) -> None:
        self.datapipe = arguments.iterable("datapipe", datapipe)
        self.indices = _field_set("indices", [] if indices is None else indices)

    def _edit(self, row: Any) -> Any:
        chosen = self._found(row, self.indices) if self.indices else None
        if type(row) is not tuple and isinstance(row, _MAPPINGS):
            return self._flat_dict(row, chosen)
        fields: list[Any] = []
        for index, value in enumerate(row):
            if isinstance(value, (tuple, list)) and (chosen is None or index in chosen):
                fields += value
            else:
                fields.append(value)
        return tuple(fields) if isinstance(row, tuple) else fields

    def _flat_dict(self, row: Mapping[Any, Any], chosen: Collection[Any] | None) -> dict[Any, Any]:
        pairs: list[tuple[Any, Any]] = []
        for key, value in row.items():
            if (chosen is None or key in chosen) and isinstance(value, _MAPPINGS):
                pairs += value.items()
            else:
                pairs.append((key, value))
        flat = dict(pairs)
        if len(flat) < len(pairs):
            [(twice, _)] = Counter(key for key, _ in pairs).most_common(1)
            raise ValueError(
                f"flatten: two values of a row would have the key {twice!r}. Rename one with map, "
                "or name the fields to open with indices"
            )
        return flat
