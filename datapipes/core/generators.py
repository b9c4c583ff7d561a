"""Tells whether code has drawn from the global generators of Python, numpy or torch."""

from __future__ import annotations

import sys
from typing import Any


class Draws:
    """From its making on. It is true once any of them has moved."""

    def __init__(self) -> None:
        self._before = _states()

    def __bool__(self) -> bool:
        now = _states()
        return any(now[name] != state for name, state in self._before.items())


def _states() -> dict[str, Any]:
    import random

    states: dict[str, Any] = {"random": random.getstate()}
    if (numpy := sys.modules.get("numpy.random")) is not None:
        state = numpy.get_state(legacy=False)
        parts = state["state"].values()
        states["numpy"] = [getattr(each, "tobytes", each.__repr__)() for each in parts]
    if (torch := sys.modules.get("torch")) is not None:
        states["torch"] = torch.default_generator.get_state().tolist()
    return states
