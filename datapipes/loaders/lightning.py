"""Lightning, which tells each epoch to samplers only, and after it has begun the first pass."""

from __future__ import annotations

from typing import Any

from datapipes.core import peers
from datapipes.core.pipe import is_pipe
from datapipes.epoch import jobs, opening
from datapipes.loaders import turns
from datapipes.loaders.torch import Method


def begin_epoch(on_advance_start: Method, loop: Any) -> None:
    epoch, earlier = loop.epoch_progress.current.processed, loop._combined_loader
    _tell(loop, epoch)  # first, so that the user's own call in a hook has the last word
    on_advance_start(loop)
    if loop._combined_loader is not earlier:
        _tell(loop, epoch)
    # After a checkpoint, Lightning goes on with the pass that it began before it knew the epoch.
    is_resumed = getattr(loop, "is_resuming", False) or loop.epoch_loop.restarting
    iterators = getattr(loop._combined_loader._iterator, "iterators", ())
    begun = [turns.passes[each] for each in iterators if each in turns.passes]
    is_over = loop.epoch_loop.batch_progress.is_last_batch
    if is_resumed and any(
        each.number != epoch and (is_over or not each.is_loaded) for each in begun
    ):
        iter(loop._data_fetcher)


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
