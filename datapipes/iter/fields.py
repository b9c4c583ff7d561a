"""Picking, dropping and flattening the fields of each tuple, list or dict."""

from __future__ import annotations

import warnings
from collections.abc import Collection, Hashable, Iterable, Iterator
from typing import Any

from _native.pipes import combinators
from datapipes.bases.classes import Resumable, functional_datapipe
from datapipes.core import arguments
from datapipes.resuming.place import Place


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

    def _warn(self, message: str) -> None:
        warnings.warn(f"{type(self).__name__}: {message}", stacklevel=1)

    def _found(self, row: Any, wanted: frozenset[Any]) -> Collection[Any]:
        """The keys or positions that `wanted` stands for in `row`. Warns of any that it lacks."""
        if isinstance(row, dict):
            found = [key for key in wanted if key in row]
        else:
            size = len(row)
            found = [index % size for index in wanted if index in range(-size, size)]
        if len(found) < len(wanted):
            self._warn(f"a row lacks some of the fields {sorted(wanted, key=repr)}")
        return found

    def _select(self, row: Any, wanted: frozenset[Any], keep: bool) -> Any:
        if not isinstance(row, tuple | list | dict):
            return self._unchanged(row)
        found = self._found(row, wanted)
        if isinstance(row, dict):
            return {key: value for key, value in row.items() if (key in wanted) is keep}
        fields = [value for index, value in enumerate(row) if (index in found) is keep]
        return tuple(fields) if isinstance(row, tuple) else fields

    def _unchanged(self, row: Any) -> Any:
        self._warn(f"a row of type {type(row).__name__} has no such fields, and passes unchanged")
        return row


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

    A missing field gives a warning.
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

    Fields stay in the row's order. A missing field gives a warning.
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
            self._warn("index is a list, so stop and step are ignored")

    def _edit(self, row: Any) -> Any:
        index: Any = self.index
        if isinstance(index, list):
            return self._select(row, self._wanted, keep=True)
        if isinstance(row, tuple | list):
            return row[index : self.stop : self.step]
        if isinstance(row, dict) and index in row:
            return {index: row[index]}
        return self._unchanged(row)


@functional_datapipe("flatten")
class Flattener(_RowEditor):
    """Puts the contents of the nested fields at `indices`, by default all, in their place.

    >>> from datapipes import IterableWrapper
    >>> list(IterableWrapper([(0, (1, 2), [3, [4]])]).flatten())
    [(0, 1, 2, 3, [4])]

    It opens one level: dicts in a dict, tuples and lists in anything else. Where keys clash, the
    outer value or else the later one stays, with a warning.
    """

    def __init__(
        self, datapipe: Iterable[Any], indices: Hashable | list[Any] | None = None
    ) -> None:
        self.datapipe = arguments.iterable("datapipe", datapipe)
        self.indices = _field_set("indices", [] if indices is None else indices)

    def _edit(self, row: Any) -> Any:
        chosen = self._found(row, self.indices) if self.indices else None
        if isinstance(row, dict):
            return self._flat_dict(row, chosen)
        fields: list[Any] = []
        for index, value in enumerate(row):
            if isinstance(value, (tuple, list)) and (chosen is None or index in chosen):
                fields += value
            else:
                fields.append(value)
        return tuple(fields) if isinstance(row, tuple) else fields

    def _flat_dict(self, row: dict[Any, Any], chosen: Collection[Any] | None) -> dict[Any, Any]:
        flat = {}
        for key, value in row.items():
            if not isinstance(value, dict) or (chosen is not None and key not in chosen):
                flat[key] = value
                continue
            for inner_key, inner_value in value.items():
                if inner_key in row or inner_key in flat:
                    self._warn("a row has the same key twice, so one of the values is dropped")
                if inner_key not in row:
                    flat[inner_key] = inner_value
        return flat
