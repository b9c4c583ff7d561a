"""An iterable pipe, read into a dict."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Sized
from typing import Any

from datapipes.bases.classes import IterDataPipe, MapDataPipe
from datapipes.core import arguments


class IterToMapConverter(MapDataPipe[Any]):
    """Reads all `(key, value)` items, or `key_value_fn(item)`s, at the first lookup.

    >>> from datapipes import IterableWrapper
    >>> IterableWrapper(["ant", "bee"]).to_map_datapipe(lambda word: (word[0], word))["b"]
    'bee'

    A missing key is an IndexError, and a repeated one a ValueError.
    Before the first lookup, `len()` is the source's; if it has none, `len()` reads it.
    """

    _function_attribute = "key_value_fn"

    def __init__(
        self, datapipe: IterDataPipe[Any], key_value_fn: Callable[[Any], Any] | None = None
    ) -> None:
        [self.datapipe] = arguments.pipes("datapipe", (datapipe,), IterDataPipe)
        if key_value_fn is not None:
            arguments.function("key_value_fn", key_value_fn, takes=1)
        self.key_value_fn = key_value_fn
        self._table: dict[Any, Any] | None = None

    def __getitem__(self, index: Any) -> Any:
        table = self._loaded()
        try:
            return table[index]
        except KeyError:
            raise IndexError(f"to_map_datapipe: no item has the key {index!r}") from None

    def __len__(self) -> int:
        if self._table is None:
            with contextlib.suppress(TypeError, NotImplementedError):
                return arguments.length_of(self.datapipe, self)
        return len(self._loaded())

    def _loaded(self) -> dict[Any, Any]:
        if self._table is None:
            table = {}  # kept only when whole, so that a failed read is tried again
            for item in self.datapipe:
                key, value = _pair(item if self.key_value_fn is None else self.key_value_fn(item))
                if key in table:
                    raise ValueError(
                        f"to_map_datapipe: the key {key!r} comes twice, so a value would be lost. "
                        "Use keys that differ, as from enumerate(), or groupby(keep_key=True)"
                    )
                table[key] = value
            self._table = table
        return self._table


def _pair(item: Any) -> Any:
    if type(item) is not tuple and not isinstance(item, Sized):
        raise TypeError(f"to_map_datapipe needs (key, value) pairs, not {type(item).__name__}")
    if len(item) != 2:
        raise ValueError(f"to_map_datapipe needs (key, value) pairs, not {len(item)} fields")
    return item


IterDataPipe.register_datapipe_as_function("to_map_datapipe", IterToMapConverter)
