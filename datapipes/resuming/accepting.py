"""Changes to a job that its user has made on purpose."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar

from datapipes.core import arguments

CHANGES = "batch_size", "weights", "folder", "order"
accepted: ContextVar[tuple[str, ...]] = ContextVar("accepted", default=())


@contextlib.contextmanager
def accepting(*changes: str) -> Iterator[None]:
    """States that are loaded within this may differ in these ways. docs/resuming.md lists them.

    >>> from datapipes import IterableWrapper, SampleMultiplexer
    >>> def mix(weight):
    ...     return iter(SampleMultiplexer({IterableWrapper("ab"): weight, IterableWrapper("X"): 1}))
    >>> again = mix(1e-9)
    >>> with accepting("weights"):
    ...     again.load_state_dict(mix(1e9).state_dict())
    >>> "".join(again)
    'Xab'
    """
    for each in changes:
        arguments.choice("a change", each, CHANGES)
    token = accepted.set((*accepted.get(), *changes))
    try:
        yield
    finally:
        accepted.reset(token)


def how_to_accept(change: str) -> str:
    return f'If that is on purpose, load the state within `with datapipes.accepting("{change}"):`'
