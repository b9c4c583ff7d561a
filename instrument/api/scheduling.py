"""Recording a few steps now and then."""

from collections.abc import Callable
from enum import Enum


class Action(Enum):
    """What a profile does during a step. torch's `ProfilerAction` serves as well."""

    NONE = 0
    WARMUP = 1
    RECORD = 2
    RECORD_AND_SAVE = 3


def schedule(
    *, wait: int = 0, warmup: int = 0, active: int, repeat: int = 0, skip_first: int = 0
) -> Callable[[int], Action]:
    """Skip `wait + warmup` steps and record `active` ones, `repeat` times (0: for ever).

    >>> [schedule(wait=1, active=2, repeat=1)(step).name for step in range(4)]
    ['NONE', 'RECORD', 'RECORD_AND_SAVE', 'NONE']
    """
    given = {"wait": wait, "warmup": warmup, "repeat": repeat, "skip_first": skip_first}
    for name, value in {**given, "active": active}.items():
        least = 1 if name == "active" else 0
        if not isinstance(value, int) or value < least:
            raise ValueError(f"{name} must be an integer of at least {least}, not {value!r}")
    length = wait + warmup + active

    def action(step: int) -> Action:
        cycle, position = divmod(step - skip_first, length)
        if cycle < 0 or 0 < repeat <= cycle or position < wait:
            return Action.NONE
        if position < wait + warmup:
            return Action.WARMUP
        return Action.RECORD_AND_SAVE if position == length - 1 else Action.RECORD

    return action
