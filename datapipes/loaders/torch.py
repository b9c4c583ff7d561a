"""torch's DataLoader. `patches.py` says which of its methods each function here wraps."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

from _native.stages.stage import enclosing
from datapipes.bases.classes import IterDataPipe
from datapipes.core import arguments
from datapipes.core.graph import registered, sources_first
from datapipes.core.pipe import Pipe, is_pipe, pipes_of
from datapipes.epoch import jobs, shares
from datapipes.epoch.comparing import Board, Exchange, same_in_every_worker
from datapipes.epoch.seeds import own_seeds
from datapipes.epoch.upstream import WORKERS, upstream_of
from datapipes.loaders import turns
from datapipes.resuming import taps
from instrument.base import worker_messages
from instrument.base.topology import Share

Method = Callable[..., Any]


def accept_shuffle(initialise: Method, loader: Any, *args: Any, **kwargs: Any) -> None:
    """torch allows `shuffle=True` for its own pipes, but for no other iterable dataset."""
    dataset = args[0] if args else kwargs.get("dataset")
    if is_pipe(dataset) and isinstance(dataset, IterDataPipe):
        kwargs.update(zip(("dataset", "batch_size", "shuffle"), args, strict=False))
        if type(shuffle := kwargs.get("shuffle")) is bool:
            if not _set_shuffle(dataset, shuffle) and shuffle:
                kwargs["dataset"] = dataset.shuffle()
            kwargs["shuffle"] = None
        first = [kwargs.pop(name) for name in ("dataset", "batch_size", "shuffle")[: len(args)]]
        args = (*first, *args[3:])
    initialise(loader, *args, **kwargs)


def _set_shuffle(root: Pipe, shuffle: bool) -> bool:
    """Returns whether the pipeline has a random stage."""
    found = False
    for pipe, _ in sources_first([root]):
        is_ours = own_seeds(pipe) is not None
        can_switch = hasattr(type(pipe), "set_shuffle") and hasattr(type(pipe), "set_seed")
        found |= is_ours or can_switch
        if can_switch and (shuffle or not is_ours):  # ours shuffle until they are told not to
            pipe.set_shuffle(shuffle)  # type: ignore[attr-defined]
    return found


def length(original: Method, loader: Any) -> int:
    """Each worker has a short last batch of its own, and a loop may take no more than this says."""
    whole, workers, dataset = int(original(loader)), loader.num_workers, loader.dataset
    if workers < 2 or not isinstance(dataset, IterDataPipe):
        return whole
    lengths = []
    for number in range(workers):
        with jobs.assuming(worker=Share(number, workers), in_worker=True, in_loader=True):
            lengths.append(arguments.length_if_any(dataset) or 0)
    items = loader._IterableDataset_len_called
    if lengths == [items] * workers:  # it is a length that the user's code states for all of them
        lengths = [len(range(number, items, workers)) for number in range(workers)]
    loader._IterableDataset_len_called, size = sum(lengths), loader.batch_size or 1
    return sum(each // size if loader.drop_last else -(-each // size) for each in lengths)


def begin_in_process(initialise: Method, iterator: Any, loader: Any, *args: Any) -> None:
    if not turns.concerns_us(loader):
        initialise(iterator, loader, *args)
        return
    with jobs.assuming(in_loader=True):
        this = turns.passes[iterator] = turns.Pass(loader, jobs.current())
        token = enclosing.set(None)  # its epochs are its own, even within a pipeline
        try:
            initialise(iterator, loader, *args)
        finally:
            enclosing.reset(token)
    if not (roots := pipes_of(loader.dataset)):
        turns.count_on(this)
    elif any(pipe._own_counters() for pipe, _ in sources_first(roots)):
        iterator._next_data = _FindingTheEnd(iterator, loader)


def start_workers(initialise: Method, iterator: Any, loader: Any, *args: Any) -> None:
    if not turns.concerns_us(loader):
        initialise(iterator, loader, *args)
        return
    iterator._shutdown = True  # until it has workers: its `__del__` asks, also after a refusal
    is_plain = loader.num_workers > 1 and loader.worker_init_fn is None  # that may divide the data
    if is_plain and (root := turns.root_of(loader.dataset)) is not None:
        for pipe, is_sure in shares.undivided(root):
            if is_sure:
                registered(root)
                raise same_in_every_worker(registered(pipe).name)
    this = turns.passes[iterator] = turns.Pass(loader, jobs.current())
    this.board, users = Board(loader.num_workers), loader.worker_init_fn
    loader.worker_init_fn = turns.WorkerStart(this, users, loader.dataset)
    try:
        initialise(iterator, loader, *args)
    finally:
        loader.worker_init_fn = users
    _begun(iterator, loader, this)


def resume_workers(
    reset: Method, iterator: Any, loader: Any, first_iter: bool = False, **options: Any
) -> None:
    if not first_iter and (last := turns.passes.get(iterator)) is not None:
        this = turns.passes[iterator] = turns.Pass(loader, jobs.current())
        this.board, this.serial = last.board, last.serial + 1
        worker_messages.send(iterator, turns.message_for(this))
        _begun(iterator, loader, this)
    reset(iterator, loader, first_iter, **options)


def _begun(iterator: Any, loader: Any, this: turns.Pass) -> None:
    turns.count_on(this)
    if this.board is not None and this.job.has_ranks and jobs.neighbours():
        exchange = taps.exchange_for(pipes_of(loader.dataset), this.board, this.serial)
        iterator._next_data = _Comparing(iterator, exchange)


class _Comparing:
    """Stands in for an iterator's `_next_data`, as only this process can reach the other ranks."""

    def __init__(self, iterator: Any, exchange: Exchange) -> None:
        self.iterator, self.exchange = weakref.ref(iterator), exchange
        self.steps, self.due = 0, 1

    def __call__(self) -> Any:
        iterator: Any = self.iterator()
        try:
            batch = type(iterator)._next_data(iterator)
        except StopIteration:
            self.exchange(self.steps)
            raise
        self.steps += 1
        if self.steps >= self.due:
            self.due = self.exchange(self.steps)
        return batch


class _FindingTheEnd:
    """The same for a pipeline with a cache, which fills only if somebody asks for the end."""

    def __init__(self, iterator: Any, loader: Any) -> None:
        self.iterator, self.loader = weakref.ref(iterator), weakref.ref(loader)
        self.more: list[Any] = []

    def __call__(self) -> Any:
        iterator, loader = self.iterator(), self.loader()
        take = type(iterator)._next_data  # type: ignore[union-attr]
        batch = self.more.pop() if self.more else take(iterator)
        items = (
            loader is not None and loader._IterableDataset_len_called
        )  # once `len()` has been called
        if items and iterator._num_yielded + 1 == len(loader):  # type: ignore[union-attr,arg-type]
            try:  # noqa: SIM105
                self.more.append(take(iterator))
            except StopIteration:
                pass
        return batch


def divides_among_workers(dataset: Any) -> bool | None:
    """For the tuner. A stage that counts its items, such as `header`, does so in each worker."""
    if not is_pipe(dataset):
        return None
    pipes = (pipe for pipe, _ in sources_first([dataset]) if upstream_of(pipe).partly_divided)
    is_divided = bool(upstream_of(dataset).partly_divided & WORKERS)
    return (
        is_divided
        and not any(shares.undivided(dataset))
        and not any(p._counts_items() for p in pipes)
    )
