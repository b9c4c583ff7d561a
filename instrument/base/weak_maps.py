"""A `WeakKeyDictionary` that runs no Python code when a key dies.

An exception that a signal handler raised in such code, such as a timeout, would be lost.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterator, MutableMapping
from typing import TypeVar

K = TypeVar("K")
V = TypeVar("V")


class WeakMap(MutableMapping[K, V]):
    def __init__(self) -> None:
        self._values: dict[weakref.ref[K], V] = {}

    def __getitem__(self, key: K) -> V:
        return self._values[weakref.ref(key)]

    def __setitem__(self, key: K, value: V) -> None:
        self._values[weakref.ref(key, self._values.pop)] = value

    def __delitem__(self, key: K) -> None:
        del self._values[weakref.ref(key)]

    def __iter__(self) -> Iterator[K]:
        return (key for each in list(self._values) if (key := each()) is not None)

    def __len__(self) -> int:
        return len(self._values)
