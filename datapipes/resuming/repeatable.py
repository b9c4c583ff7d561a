"""Refuses a resume that would run a function again whose random numbers decide which items come."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from itertools import chain, islice, tee
from typing import Any

from datapipes.core import fingerprints
from datapipes.core.generators import Draws
from datapipes.core.pipe import is_pipe
from datapipes.core.streams import holds_stream
from datapipes.resuming.demand import ResumeError

_CHECKED, _COMPARED = 64, 2000  # calls, and items of one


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
    """For its first call. It may draw, as for crops, if its items keep their count and places."""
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
            once, again = _identities(first), _identities(begun(item)[1])
            moved = {*once} & {*again} - {a for a, b in zip(once, again, strict=False) if a == b}
            if moved or len(once) != len(again):
                raise _refusal(name)
        return result

    return checked


def _identities(items: Any) -> list[int]:
    return [fingerprints.of_values(item).value for item in islice(items, _COMPARED)]


def _watched(function: Callable[[Any], Any], item: Any) -> tuple[Any, bool]:
    draws = Draws()
    return function(item), bool(draws)


def reaching(items: Iterator[Any], count: int, is_there: Callable[[], bool], name: str) -> Any:
    """The same items. After `count` of them, the stage must stand where it stood before."""

    def first() -> Iterator[Any]:
        for number, item in enumerate(islice(items, count), 1):
            if number == count and not is_there():
                raise changed_at_random(name)
            yield item

    return chain(first(), items)


def changed_at_random(name: str) -> ResumeError:
    return ResumeError(
        f"{name} decides otherwise than before the state was taken, as a function before it "
        "changes items at random. The rest of this epoch would lose some and repeat others. Seed "
        "that function from its item, or move it after this stage"
    )


def _refusal(name: str) -> ResumeError:
    return ResumeError(
        f"{name} draws random numbers that the state does not hold, so the rest of this epoch "
        "would lose some items and repeat others. Seed them from the item, or use .shuffle()"
    )
