"""Refuses a resume in the middle of an input that comes otherwise the second time."""

from __future__ import annotations

import weakref
from array import array
from collections.abc import Iterator
from typing import Any
from zlib import crc32

from datapipes.core import fingerprints
from datapipes.resuming.place import Place, Restart
from datapipes.resuming.repeatable import changed_at_random

_MOST_TOLD_APART = 256  # elements that are no integers


class LastInput:
    """Of a stage that gives an input in parts. Made again, its elements must keep their places.

    Only the iterator holds this, so that a place holds no data.
    """

    def __init__(self, at: Place, numbers: Iterator[int]) -> None:
        self._numbers, self._then, self._name = numbers, at.get("last input"), at.name
        self._last: tuple[int, Any] = -1, None
        self._signed: list[int] = [-1]
        mark, alive, then = at.mark, weakref.ref(self), self._then

        def with_signature(position: int) -> Restart:
            own, inputs = mark(position)  # type: ignore[misc]
            found = alive()
            return own | {"last input": found._signature() if found else then}, inputs

        at.mark = with_signature

    def __call__(self, elements: Any) -> Any:
        self._last = next(self._numbers), elements
        if self._then and self._last[0] == self._then[0] and (now := self._signature()):
            then = self._then
            if now[1] != then[1] or (now[2] != then[2] and now[3] == then[3]):
                raise changed_at_random(self._name)
        return elements

    def _signature(self) -> list[int] | None:
        """Its number, its length, and digests of its elements in their order and in none."""
        number, elements = self._last
        if self._then and number < self._then[0]:
            return list(self._then)
        if not isinstance(elements, list):
            return None
        if self._signed[0] != number:
            try:
                marks = array("q", elements) if type(elements[0]) is int else None
            except (TypeError, OverflowError, IndexError):
                marks = None
            if marks is None:
                some = elements if len(elements) <= _MOST_TOLD_APART else ()
                marks = array("q", [fingerprints.of_identity(each).value for each in some])
            self._signed = [number, len(elements), crc32(marks), crc32(array("q", sorted(marks)))]
        return self._signed
