"""Refuses a resume that would run a function again whose random numbers decide which items come."""

from __future__ import annotations

import random
import sys
from collections.abc import Callable
from itertools import islice, tee
from typing import Any

from datapipes.core import fingerprints
from datapipes.core.pipe import is_pipe
from datapipes.core.streams import holds_stream
from datapipes.epoch.comparing import FEW
from datapipes.resuming.demand import ResumeError

_CHECKED = 64  # calls


def deciding(function: Callable[[Any], Any], name: str, again: int) -> Callable[[Any], Any]:
    """A predicate or classifier, at least `again` of whose calls were made before the state."""
    left = min(again, _CHECKED)

    def checked(item: Any) -> Any:
        nonlocal left
        if not left:
            return function(item)
        left -= 1
        verdict, has_drawn = _watched(function, item)
        if has_drawn and _watched(function, item)[1]:  # once, it may have been another thread
            raise _refusal(name)
        return verdict

    return checked if left > 0 else function


def expanding(function: Callable[[Any], Any], name: str) -> Callable[[Any], Any]:
    """For its first call. It may draw, as for crops, if its items are known as the same."""
    is_checked = False

    def begun(item: Any) -> tuple[Any, Any]:
        """The result, and its items to look at, if that is possible."""
        if not hasattr(result := function(item), "__next__"):
            return result, result if hasattr(result, "__getitem__") and not is_pipe(
                result
            ) else None
        result, look, started = tee(result, 3)
        next(started, None)  # a generator draws only now
        return result, look

    def checked(item: Any) -> Any:
        nonlocal is_checked
        if is_checked:
            return function(item)
        is_checked = True
        (result, first), has_drawn = _watched(begun, item)
        if has_drawn:
            if first is None or holds_stream(item):
                raise _refusal(name)
            if _identities(first) != _identities(begun(item)[1]):
                raise _refusal(name)
        return result

    return checked


def _identities(items: Any) -> list[int]:
    return [fingerprints.of_identity(item).value for item in islice(items, FEW)]


def _watched(function: Callable[[Any], Any], item: Any) -> tuple[Any, bool]:
    before = _global_states()
    result, after = function(item), _global_states()
    return result, any(after[name] != state for name, state in before.items())


def _global_states() -> dict[str, Any]:
    states: dict[str, Any] = {"random": random.getstate()}
    if (numpy := sys.modules.get("numpy.random")) is not None:
        states["numpy"] = repr(numpy.get_state(legacy=False))
    if (torch := sys.modules.get("torch")) is not None:
        states["torch"] = torch.default_generator.get_state().tolist()
    return states


def _refusal(name: str) -> ResumeError:
    return ResumeError(
        f"{name} draws random numbers that the state does not hold, so the rest of this epoch "
        "would lose some items and repeat others. Seed them from the item, or use .shuffle()"
    )
