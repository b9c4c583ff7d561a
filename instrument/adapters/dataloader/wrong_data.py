"""Runs the watches for wrong data at the right moments of a loader's epochs and fetches."""

from __future__ import annotations

from collections.abc import Callable
from types import ModuleType
from typing import Any

from instrument.adapters.dataloader import dataset_search, descriptors, intentions
from instrument.adapters.dataloader.contents import Contents
from instrument.adapters.dataloader.iterations import Iteration
from instrument.adapters.dataloader.orders import Epochs, Order
from instrument.adapters.dataloader.randomness import RandomStates
from instrument.adapters.dataloader.staleness import Changes
from instrument.adapters.patches import Patches
from instrument.adapters.process.samples import Digests
from instrument.adapters.process.shares import has_other_ranks
from instrument.base import topology
from instrument.base.warning import describe, warn_once
from instrument.base.weak_maps import WeakMap
from instrument.reading.tallies import RANDOM_EPOCHS
from instrument.stage import Stage

_epochs: WeakMap[Stage, Epochs] = WeakMap()
_changes: WeakMap[Iteration, Changes] = WeakMap()
_orders: WeakMap[Iteration, Order] = WeakMap()


def install(data: ModuleType, patches: Patches) -> None:
    for kept in (_epochs, _changes, _orders):
        patches.on_undo(kept.clear)


def _guarded(watch: Callable[..., object], *args: Any) -> bool:
    """Whether the watch goes on. One that fails ends."""
    try:
        return watch(*args) is not False
    except Exception as error:
        warn_once("wrong data", f"some checks for wrong data are left out: {describe(error)}")
        return False


def before_epoch(loader: Any, iteration: Iteration) -> None:
    _guarded(_begin_order, loader, iteration)
    definition = iteration.stage.definition
    if iteration in _changes:
        _guarded(_changes[iteration].before_epoch, loader.dataset)
    if definition["workers"] > 1 and definition["start_method"] == "fork" and not iteration.epoch:
        _guarded(descriptors.before_fork, loader.dataset)


def _begin_order(loader: Any, iteration: Iteration) -> None:
    epochs = _epochs.get(iteration.stage)
    if epochs is not None and epochs.unfinished is not None:  # a trainer may stop at `len(loader)`
        epochs.unfinished.store()
    if epochs is None or epochs.loader() is not loader:  # a new one may be another trial's
        epochs = _epochs[iteration.stage] = Epochs(loader, epochs.begun if epochs else 0)
    iteration.is_first_epoch = epochs.count == 0 and epochs.begun < RANDOM_EPOCHS
    epochs.begun += 1
    epochs.unfinished = _orders[iteration] = Order(iteration.stage, loader, epochs)


def after_start(loader: Any, iteration: Iteration) -> None:
    descriptors.forking.clear()
    if iteration.stage.definition["persistent"] and iteration not in _changes:
        _guarded(_begin_changes, iteration, iteration.stage, loader.dataset)


def _begin_changes(iteration: Iteration, stage: Stage, dataset: object) -> None:
    if not dataset_search.is_pipe(dataset):  # its workers are told of each epoch
        _changes[iteration] = Changes(stage, dataset)


def before_profile_ends(session: object) -> None:
    for epochs in list(_epochs.values()):
        if epochs.unfinished is not None:
            _guarded(epochs.unfinished.store)


def goes_on_from_a_state(iteration: Iteration) -> None:
    """The rest of an epoch says nothing of its order or of what it missed."""
    _orders.pop(iteration, None)


def took_indices(iteration: Iteration, indices: Any, is_a_step: bool) -> None:
    """`indices` is None at the sampler's end."""
    order = _orders.get(iteration)
    if order is not None and not _guarded(order.take, indices, is_a_step):
        del _orders[iteration]


class FetchWatch:
    """One pass of one fetcher. Its tallies are those of `stage`."""

    digests: Digests | None = None
    contents: Contents | None = None
    random_states: RandomStates | None = None
    inherited: descriptors.Inherited | None = None
    is_batched = False

    def __init__(self, stage: Stage, loader: Stage, in_a_worker: bool) -> None:
        self.stage, self.loader = stage, loader
        self.iteration: Iteration | None = topology.loader_iteration if in_a_worker else None

    def begin(self, fetcher: Any, found: dataset_search.Randomness) -> None:
        _guarded(self._begin, fetcher, found)

    def _begin(self, fetcher: Any, found: dataset_search.Randomness) -> None:
        iteration, dataset = self.iteration, fetcher.dataset
        self.is_batched, is_a_stream = fetcher.auto_collation, "dataset_iter" in vars(fetcher)
        epochs = _epochs.get(self.loader)
        if iteration is not None:
            epoch = iteration.worker_epoch
            is_first_epoch = iteration.is_first_epoch and not epoch
        else:
            epoch = epochs.begun - 1 if epochs else RANDOM_EPOCHS
            is_first_epoch = epoch < RANDOM_EPOCHS and not (epochs and epochs.count)
        # Workers share out a map-style dataset's indices, and so cannot repeat each other.
        has_peers = (is_a_stream and self.loader.definition["workers"] > 1) or has_other_ranks()
        if has_peers:
            self.digests = Digests(self.stage, iteration.ticket(epoch, 0) if iteration else 0)
        if epoch < RANDOM_EPOCHS:
            self.random_states = RandomStates(self.stage, *found, iteration is not None)
        if iteration is not None and descriptors.forking:
            self.inherited = descriptors.Inherited(self.stage)
        if dataset_search.is_pipe(dataset):  # it sees to its own order and shares
            return
        counts = has_peers and is_first_epoch
        counts = counts and not (is_a_stream and intentions.stream_draws(dataset))
        is_first = iteration is None or topology.worker() == 0
        if counts or (is_a_stream and is_first):
            stream = dataset if is_a_stream and is_first else None
            self.contents = Contents(self.stage, counts, stream)
        if iteration is not None and is_first and self.loader.definition["persistent"]:
            if iteration in _changes:
                _changes[iteration].before_epoch(dataset)
            else:
                _begin_changes(iteration, self.stage, dataset)

    def before_batch(self) -> None:
        if self.random_states is not None and not _guarded(self.random_states.before_batch):
            self.random_states = None
        if self.inherited is not None and not _guarded(self.inherited.before_batch):
            self.inherited = None

    def note_samples(self, batch: Any) -> None:
        samples = batch if self.is_batched and type(batch) is list else [batch]
        if (digests := self.digests) is not None and not (
            digests.wants_more and _guarded(digests.add, self.stage, samples)
        ):
            self.digests = None
        if self.contents is not None and not _guarded(self.contents.add, samples):
            self.contents = None

    def after_batch(self, fetcher: Any) -> bool:
        """False once it needs no more."""
        dataset, has_ended = fetcher.dataset, vars(fetcher).get("ended")
        if self.inherited is not None and not _guarded(self.inherited.after_batch, dataset):
            self.inherited = None
        if has_ended and self.contents is not None:
            _guarded(self.contents.end)
            self.contents = None
        if self.random_states is not None and not _guarded(self.random_states.after_batch):
            self.random_states = None
        return any((self.digests, self.contents, self.random_states, self.inherited))
