"""Before a sharding filter, every worker and rank must see the same items in the same order."""

from __future__ import annotations

import sys
from collections import Counter
from collections.abc import Iterator
from typing import Any

from _native.system.errors import pass_on_interrupt
from datapipes import unseeded
from datapipes.core import sets
from datapipes.core.graph import registered, sources_first
from datapipes.core.pipe import Pipe, is_pipe
from datapipes.epoch import ranks
from instrument.base import locations, topology
from instrument.stage import digest

_compared: Counter[str] = Counter()


def before(pipe: Pipe) -> Iterator[Pipe]:
    return (each for each, _ in sources_first(pipe._stage_inputs()))


def fault(pipe: Pipe) -> str | None:
    """What can be seen without running anything."""
    for each in before(pipe):
        if not each._has_one_order():
            return "with ordered=False before it, each worker has another order. Shard first."
        if not sets.has_one_order(vars(each).get("iterable")):
            return "a set of objects has another order in each process. Wrap a sorted list."
        if unseeded.in_code(each):
            return unseeded_in(each)
    return None


def unseeded_in(pipe: Pipe) -> str:
    return (
        f"{registered(pipe).name} draws random numbers before it. If they decide which items come "
        "or in what order, each worker and rank has other ones. Shard first, use .shuffle(), or "
        "draw from a generator that has the same seed everywhere."
    )


def suspect(pipe: Pipe) -> Pipe | None:
    """The stage to blame if a global generator is used for the first item, where that is clear."""
    found = None
    for each in before(pipe):
        function = vars(each).get(each._function_attribute or "")
        wrapped = type(vars(each).get("iterable")).__name__
        augments = each._one_for_one and function is not None and locations.is_users(function)
        if augments or unseeded.seeds_itself(each) or wrapped.endswith("DataLoader"):
            return None
        if unseeded.deciding_functions(each) or _wraps_code(each):
            found = each if found is None else found
    return found


def _wraps_code(pipe: Pipe) -> bool:
    wrapped = vars(pipe).get("iterable", ())
    return not is_pipe(wrapped) and pipe._listed() is None and "iterable" in vars(pipe)


def known_count(pipe: Any) -> int | None:
    """How many items a pipe has, where a source's list says so."""
    while is_pipe(pipe) and (pipe._one_for_one or type(pipe).__name__ == "Shuffler"):
        pipe = next(pipe._stage_inputs(), None)
    try:
        listed = pipe._listed() if is_pipe(pipe) else None
        return None if listed is None else len(listed)
    except Exception as error:  # the pass itself will say why
        pass_on_interrupt(error)
        return None


def other_order_on_another_rank(pipe: Pipe) -> str | None:
    """Compares wrapped lists through the process group's store, which waits for nobody."""
    c10d = sys.modules.get("torch.distributed.distributed_c10d")
    if c10d is None or not c10d.is_initialized() or topology.loader_worker() is not None:
        return None
    for each in before(pipe):
        items: Any = vars(each).get("iterable")
        if type(items) not in (list, tuple) or not sets.is_plain(tuple(items[:100])):
            continue
        texts = list(map(repr, items))
        key = f"pipespan/order/{digest(*sorted(texts))}"
        _compared[key] += 1
        mine = digest(*texts)
        try:
            store = c10d._get_default_store()
            first = store.compare_set(f"{key}/{_compared[key]}", "", mine).decode()
        except Exception as error:
            pass_on_interrupt(error)
            return None
        if first != mine and not ranks.is_chosen():
            return (
                f"another rank has the {len(items)} items of {registered(each).name} in another "
                "order. Sort them, and shuffle with .shuffle()."
            )
    return None
