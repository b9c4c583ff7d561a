"""What a pipe's stages carry from one epoch into the next, beside their seeds."""

from __future__ import annotations

import copy
from typing import Any

from _native.system.errors import pass_on_interrupt
from datapipes.core import peers
from datapipes.core.graph import sources_first
from datapipes.core.pipe import Pipe, has_state
from datapipes.epoch.upstream import Attribute, upstream_of
from datapipes.resuming import own


def _holders(root: Pipe) -> list[Any]:
    """Another wrapped iterable is copied for each pass, or its state is that of the last one."""
    pipes = [pipe for pipe, _ in sources_first([root])]
    wrapped = filter(peers.is_loader, (vars(pipe).get("iterable") for pipe in pipes))
    return list(filter(has_state, (*pipes, *wrapped)))


def of(root: Pipe, has_run: bool) -> dict[str, list[Any]] | None:
    """Between two passes. A loader that has not run would start its workers for a state."""
    counters, holders = upstream_of(root).counters, _holders(root)
    if not (counters or holders):
        return None
    states = [_state(each) if has_run or not peers.is_loader(each) else None for each in holders]
    return {"counters": [e.read() if e.has_changed() else None for e in counters], "own": states}


def _state(holder: Any) -> Any:
    try:
        return getattr(own.state_of(holder), "value", None)
    except Exception as error:  # nobody has asked for it, and some have none between passes
        pass_on_interrupt(error)
        return None


def restore(root: Pipe, carried: dict[str, list[Any]] | None, is_resized: bool) -> None:
    """A cache or a wrapped loader is about the old rank's share."""
    if carried is None:
        return
    for counter, value in zip(upstream_of(root).counters, carried["counters"], strict=False):
        if value is not None and (type(counter) is Attribute or not is_resized):
            counter.restore(value)
    for holder, state in zip(_holders(root), carried["own"], strict=False):
        if state is not None and not (is_resized and peers.is_loader(holder)):
            holder.load_state_dict(copy.deepcopy(state))
