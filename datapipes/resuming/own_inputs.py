"""How far a user's pipe with a state has read its inputs, which that state must account for."""

from __future__ import annotations

import weakref
from typing import Any

from _native.stages.proxies import position_of
from datapipes.core.graph import streams_of
from datapipes.core.pipe import Pipe
from datapipes.resuming.demand import ResumeError


class OwnInputs:
    def __init__(self, pipe: Pipe) -> None:
        self._numbers = {id(each): str(number) for number, each in enumerate(streams_of(pipe))}
        self._passes: dict[str, tuple[Any, weakref.ref[Any]] | None] = {}

    def note_opened(self, pipe: Pipe, place: Any, iterator: object) -> None:
        """An input that is read several times has no one position."""
        if (number := self._numbers.get(id(pipe))) is not None and iterator is not pipe:
            is_first = number not in self._passes
            self._passes[number] = (place, weakref.ref(iterator)) if is_first else None

    def positions(self) -> dict[str, int]:
        found = {}
        for number, opened in list(self._passes.items()):
            if opened is not None:
                place, iterator = opened[0], opened[1]()
                found[number] = (place.length or 0) if iterator is None else position_of(iterator)
        return found

    def require_reached(self, then: dict[str, int], name: str) -> None:
        """After the first item of a resumed pass. Half will do, as a pipe may read ahead."""
        for number, position in self.positions().items():
            if 0 < 2 * position <= then.get(number, 0):
                raise ResumeError(
                    f"{name} reads its input from the start again, so samples would repeat. Its "
                    "state_dict() must say how far it has read, and __iter__ must go on from "
                    "there. A pipe with no state_dict() is resumed for you"
                )
