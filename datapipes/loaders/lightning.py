"""Lightning tells each epoch to samplers only, and after it has begun the first pass.

It also reads a batch ahead of a loader with no length, and saves only rank 0's state.
"""

from __future__ import annotations

import warnings
import weakref
from collections.abc import Callable
from typing import Any

from datapipes.core import peers
from datapipes.core.pipe import has_state, is_pipe, pipes_of
from datapipes.epoch import jobs, opening
from datapipes.loaders import gathering, turns
from datapipes.loaders.torch import Method
from datapipes.resuming.demand import ResumeError

# By fetcher: its loaders' states from before the batch that it has read ahead.
_before: weakref.WeakKeyDictionary[Any, list[Callable[[], Any] | None]] = (
    weakref.WeakKeyDictionary()
)

# By loop: its count of batches when it loaded states from between two epochs, and those.
_between: weakref.WeakKeyDictionary[Any, tuple[int, list[Any]]] = weakref.WeakKeyDictionary()


def begin_epoch(on_advance_start: Method, loop: Any) -> None:
    epoch, earlier = loop.epoch_progress.current.processed, loop._combined_loader
    is_loaded_again = _load_again(loop)
    _tell(loop, epoch)  # first, so that the user's own call in a hook has the last word
    on_advance_start(loop)
    if loop._combined_loader is not earlier:
        _tell(loop, epoch)
    # After a checkpoint, Lightning goes on with the pass that it began before it knew the epoch.
    is_resumed = getattr(loop, "is_resuming", False) or loop.epoch_loop.restarting
    iterators = getattr(loop._combined_loader._iterator, "iterators", ())
    begun = [turns.passes[each] for each in iterators if each in turns.passes]
    is_over = loop.epoch_loop.batch_progress.is_last_batch
    is_stale = any(each.number != epoch and (is_over or not each.is_loaded) for each in begun)
    if is_resumed and (is_stale or is_loaded_again):
        iter(loop._data_fetcher)
    if is_resumed:
        _count_from_the_rest(loop)


def _load_again(loop: Any) -> bool:
    """It may begin passes that it never trains on, and those must not count as epochs."""
    batches, pairs = _between.get(loop, (-1, []))
    if batches != loop.epoch_loop.batch_progress.total.ready:
        return False
    for loader, state in pairs:
        loader.load_state_dict(state)
    return bool(pairs)


def _count_from_the_rest(loop: Any) -> None:
    """It would stop at the new `len()`, counting on from the old job's step."""
    progress = loop.epoch_loop.batch_progress.current
    for loader in filter(peers.is_our_loader, loop._combined_loader.flattened):
        ledger = loader._run.counts.lasting.ledger
        if ledger.is_resized and loop.max_batches != float("inf"):
            done = 0 if ledger.left is None else max(0, loop.max_batches - ledger.left)
            behind = progress.ready - progress.completed
            progress.ready = progress.started = progress.processed = done
            progress.completed = done - behind


def _stateful(combined: Any) -> list[Any]:
    return list(filter(has_state, combined.flattened))


def _has_pipes(loader: Any) -> bool:
    return peers.is_our_loader(loader) or (
        peers.is_loader(loader) and bool(pipes_of(loader.dataset))
    )


def fetch(take: Method, fetcher: Any) -> Any:
    if fetcher.length is None and getattr(fetcher, "prefetch_batches", None):
        _before[fetcher] = list(map(_state_for_later, _stateful(fetcher.combined_loader)))
    return take(fetcher)


def _state_for_later(loader: Any) -> Callable[[], Any] | None:
    if peers.is_our_loader(loader):
        return loader._state_for_later()  # type: ignore[no-any-return]
    state = _has_pipes(loader) and loader.state_dict()
    return (lambda: state) if state else None


def save_states(on_save_checkpoint: Method, loop: Any) -> Any:
    """All ranks run this."""
    if loop._combined_loader is None:
        return on_save_checkpoint(loop)
    loaders, fetcher = _stateful(loop._combined_loader), loop._data_fetcher
    is_ahead = bool(getattr(fetcher, "batches", None))
    if getattr(fetcher, "done", False) and not is_ahead:
        for loader in filter(peers.is_our_loader, loaders):
            loader._end_epoch()
    saved = on_save_checkpoint(loop)
    states = saved.get("combined_loader", [])
    for at, loader in enumerate(loaders[: len(states)]):
        if is_ahead and (earlier := _before[fetcher][at]) is not None:
            states[at] = earlier()
        if _has_pipes(loader) and jobs.current().has_ranks:
            try:
                states[at] = gathering.gathered(states[at])
            except (TimeoutError, ResumeError) as error:  # the model must be saved all the same
                warnings.warn(f"this checkpoint's loader will not resume: {error}", stacklevel=2)
    return saved


def load_states(load: Method, loop: Any) -> None:
    states, combined = loop._combined_loader_states_to_load, loop._combined_loader
    if loop.restarting:
        loop._combined_loader_states_to_load = list(map(gathering.own_part, states))
        load(loop)
    elif combined is not None:  # it loads none at an epoch's end, but ours counts its epochs
        for loader, state in zip(_stateful(combined), states, strict=False):
            if peers.is_our_loader(loader):
                loader.load_state_dict(state)
        loop._combined_loader_states_to_load = []
    if states and combined is not None:
        pairs = [
            (loader, state)
            for loader, state in zip(_stateful(combined), states, strict=False)
            if peers.is_our_loader(loader) and not loader._run.counts.lasting.ledger.is_under_way
        ]
        _between[loop] = loop.epoch_loop.batch_progress.total.ready, pairs


def begin_evaluation(reset: Method, loop: Any) -> None:
    """All ranks evaluate together, at a step that they agree on."""
    if jobs.current().has_ranks:
        _tell(loop, loop.trainer.global_step)
    reset(loop)


def _tell(loop: Any, epoch: int) -> None:
    for loader in loop._combined_loader.flattened:
        if peers.is_loader(loader) and turns.concerns_us(loader):
            turns.tell(loader, epoch)
        elif is_pipe(loader):
            opening.tell(loader, epoch)
