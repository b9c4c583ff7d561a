"""torchdata's StatefulDataLoader, whose state gains the epochs that its own process has counted."""

from __future__ import annotations

import json
from typing import Any

from datapipes.core.pipe import pipes_of
from datapipes.epoch import jobs
from datapipes.epoch.seeds import repeatable
from datapipes.loaders import turns
from datapipes.loaders.torch import Method, begin_in_process, start_workers
from datapipes.resuming import migration, own
from datapipes.resuming.demand import AT_ANOTHER_SIZE, ResumeError

KEY = "pipespan"


def begin(initialise: Method, iterator: Any, loader: Any, next_iter_state: Any = None) -> None:
    start, state = start_workers if loader.num_workers else begin_in_process, next_iter_state
    if not state or not turns.concerns_us(loader):
        start(initialise, iterator, loader, state)
        return
    every, iterator._shutdown = turns.seeds_in(loader), True  # as in `start_workers`
    told = [seeds.told for seeds in every if seeds.is_told]
    with jobs.assuming(has_old_state=_restore(loader, state)):
        start(initialise, iterator, loader, state)
    this = turns.passes[iterator]
    this.is_loaded = True
    if KEY not in state:
        migration.replay_stateless(iterator, state, loader)
    if told and iterator._finished:  # that `set_epoch` was meant for the pass that begins next
        turns.tell(loader, max(*told, this.number + 1))


def _restore(loader: Any, state: dict[str, Any]) -> bool:
    """Sets the epochs as they were before that pass. Says whether the state is of version 1."""
    every, random, ours = turns.seeds_in(loader), turns.random_in(loader), state.get(KEY)
    if ours is None:
        return False
    if ours["workers"] != loader.num_workers and pipes_of(loader.dataset):
        raise ResumeError(
            f"the state was taken with {ours['workers']} workers, and there are now "
            f"{loader.num_workers}. {AT_ANOTHER_SIZE}"
        )
    if "seeds" in ours:
        numbers = dict(zip(random, ours["seeds"], strict=False))
        saved, is_old = [[numbers.get(each, ours["epoch"]), 0, None, False] for each in every], True
    else:
        saved, is_old = json.loads(ours["epochs"]), ours["has_old_state"]
    for seeds, each in zip(every, saved, strict=False):  # the pipes' own state names a difference
        seeds.load(each)
        seeds.keeps_drawn = True  # for a dataset that has no state, and is replayed
    return bool(is_old)


def fetch(next_data: Method, iterator: Any) -> Any:
    """torchdata replays a dataset that has no state, so the pipes that it builds must repeat."""
    if (this := turns.passes.get(iterator)) is None or not this.builds_pipes:
        return next_data(iterator)
    token = repeatable.set(this.draw)
    try:
        return next_data(iterator)
    finally:
        repeatable.reset(token)


def add_to_state(state_dict: Method, iterator: Any) -> Any:
    state, this = state_dict(iterator), turns.passes.get(iterator)
    if this is None:
        return state
    pairs = zip(this.began, this.seeds, strict=True)
    epochs = json.dumps([[*began[:2], seeds.drawn, *began[3:]] for began, seeds in pairs])
    ours = {"workers": iterator._num_workers, "has_old_state": this.job.has_old_state}
    return {**state, KEY: ours | {"epochs": epochs}}


def heed_set_epoch(iterate: Method, loader: Any) -> Any:
    """`state_dict()` on a new loader begins a pass, which the next `iter()` would go on with."""
    this = turns.passes.get(loader._iterator) if loader._initial_iter_for_state_dict else None
    if this is not None and not this.is_loaded and any(each.is_told for each in this.seeds):
        loader._iterator, loader._initial_iter_for_state_dict = None, False
    return iterate(loader)


def refuse_if_read_ahead(state_dict: Method, loader: Any) -> Any:
    own.require_not_read_ahead(loader._iterator)
    return state_dict(loader)
