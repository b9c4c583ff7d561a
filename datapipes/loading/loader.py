"""`datapipes.DataLoader`."""

from __future__ import annotations

import copy
import inspect
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from datapipes.core import arguments, peers
from datapipes.core.graph import registered
from datapipes.core.pipe import is_pipe
from datapipes.epoch import jobs
from datapipes.epoch.seeds import mix
from datapipes.iter.batching import batch_count
from datapipes.loaders import gathering, turns
from datapipes.loading import ledgers, orders, pipes, restoring, without_torch
from datapipes.loading.iterating import NO_LENGTH, LoaderIterator, Run
from datapipes.resuming import own
from instrument.adapters.dataloader import iterations
from instrument.adapters.dataloader.description import index_sampler
from instrument.base import topology

if TYPE_CHECKING:
    from datapipes.loading.without_torch import DataLoader as Base

    torch: Any
else:
    try:
        import torch
        from torch.utils.data import DataLoader as Base
    except ImportError:
        torch, Base = None, without_torch.DataLoader

_TAKES_IN_ORDER = torch is None or "in_order" in inspect.signature(Base.__init__).parameters
_built: Counter[str] = Counter()


class _Auto(int):
    """Trainers compare `num_workers` with numbers, and pass it to loaders that they build."""

    def __repr__(self) -> str:
        return "'auto'"


class _Options(NamedTuple):
    """Kept apart, as a subclass may have attributes of these names."""

    seed: int | None
    device: Any
    threads: bool
    uneven: str | None
    skip_errors: int
    shares: int | None


def get_worker_info() -> Any:
    """In a loader's worker, its `id`, `num_workers`, `seed` and `dataset`. Elsewhere None."""
    return topology.loader_worker_info()


class DataLoader(Base[Any]):
    """torch's DataLoader, but it sizes itself, and gives the same for any number of workers.

    >>> [batch.tolist() for batch in DataLoader(range(5), batch_size=2)]
    [[0, 1], [2, 3], [4]]

    It takes torch's arguments, and these. docs/loader.md says more.

    seed: decides the order and the augmentations, in place of torch's global seed.
    device: where batches are copied to, while the step before them runs.
    threads: whether the dataset may be read on several threads at once.
    uneven: for ranks with different numbers of batches. With "stop" all end with the first. With
        "pad" the loop gets `(batch, weight)`, and a rank that has run out gets a weight of 0.
    skip_errors: how many failing samples an epoch may pass over.
    shares: into how many parts a pipe's `sharding_filter` divides it, for all ranks together.
    """

    def __init__(
        self,
        dataset: Any,
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: Iterable[Any] | None = None,
        batch_sampler: Iterable[Any] | None = None,
        num_workers: int | Literal["auto"] = "auto",
        collate_fn: Callable[[Any], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], object] | None = None,
        multiprocessing_context: Any = None,
        generator: Any = None,
        *,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        pin_memory_device: str = "",
        in_order: bool = True,
        seed: int | None = None,
        device: Any = None,
        threads: bool = False,
        uneven: Literal["stop", "pad"] | None = None,
        skip_errors: int = 0,
        shares: int | None = None,
    ) -> None:
        if isinstance(num_workers, str) and num_workers != "auto":
            raise TypeError(f'num_workers must be an integer or "auto", not {num_workers!r}')
        if device is not None and torch is None:
            raise ValueError("device needs torch")
        is_auto = isinstance(num_workers, str | _Auto)
        self._own = _Options(
            None if seed is None else arguments.count("seed", seed, least=None),
            None if device is None else torch.device(device),
            bool(threads),
            arguments.choice("uneven", uneven, (None, "stop", "pad")),
            arguments.count("skip_errors", skip_errors, least=0),
            None if shares is None else arguments.count("shares", shares),
        )
        self.in_order = in_order
        # Lightning builds a loader again from attributes of these names.
        for name, value in self._own._asdict().items():
            vars(self).setdefault(name, value)
        self._own_generator = None
        if self._own.seed is not None and generator is None and torch is not None:
            generator = torch.Generator().manual_seed(self._own.seed % (1 << 64))
            self._own_generator = generator
        super().__init__(
            dataset,
            batch_size=batch_size,
            shuffle=shuffle,
            sampler=sampler,
            batch_sampler=batch_sampler,
            num_workers=1 if is_auto else num_workers,
            collate_fn=collate_fn,
            pin_memory=pin_memory,
            drop_last=drop_last,
            timeout=timeout,
            worker_init_fn=worker_init_fn,
            multiprocessing_context=multiprocessing_context,
            generator=generator,
            prefetch_factor=prefetch_factor,
            persistent_workers=persistent_workers,
            pin_memory_device=pin_memory_device,
            **({"in_order": in_order} if _TAKES_IN_ORDER else {}),
        )
        if is_auto:
            vars(self).update(num_workers=_Auto(0), prefetch_factor=prefetch_factor)
        self._limits_prefetch = prefetch_factor is not None
        if self._own.skip_errors and self._is_iterable:
            raise ValueError(
                "skip_errors needs a map-style dataset, as an iterator ends with its error. "
                "Put .skip_errors() into the pipe, after the stage that fails"
            )
        if self._own.shares is not None and not (self._is_iterable and is_pipe(self.dataset)):
            raise ValueError("shares needs a pipe with a sharding_filter()")
        if self._is_torchs_pipe and (device is not None or uneven is not None):
            raise ValueError("device and uneven need another dataset than torch's own datapipes")
        # Ranks know a loader again by the lines that have built it.
        _built[place := jobs.caller()] += 1
        self._identity = f"{place}/{_built[place]}"
        self._run = Run()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_run": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state, _run=Run())

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, _Auto(0) if name == "num_workers" and value == "auto" else value)

    def check_worker_number_rationality(self) -> None:
        """More workers than cores are right for slow storage, so torch's warning is left out."""

    @property
    def _is_auto(self) -> bool:
        return type(vars(self)["num_workers"]) is _Auto

    @property
    def _is_iterable(self) -> bool:
        if torch is None:
            return without_torch.is_iterable(self.dataset)
        return isinstance(self.dataset, torch.utils.data.IterableDataset)

    @property
    def _evens_ranks(self) -> bool:
        return self._own.uneven is not None and (topology.rank() or jobs.WHOLE).total > 1

    @property
    def _is_torchs_pipe(self) -> bool:
        return peers.is_instance(self.dataset, "torch.utils.data", "IterDataPipe")

    def _division(self) -> pipes.Division | None:
        """None for a dataset that is no pipe, or that keeps its own way with workers."""
        if not (self._is_iterable and is_pipe(self.dataset)):
            return None
        if (
            vars(self)["num_workers"] > 1
            and self._own.shares is None
            and pipes.divides_itself(self.dataset)
        ):
            return None
        return pipes.divide(self.dataset, self.batch_sampler is not None, self._own.shares)

    def _stage_traits(self) -> dict[str, Any]:
        traits: dict[str, Any] = {"own": True, "auto": True, "shards": True}
        traits["iterable"] = self._is_iterable
        traits["persistent"] = vars(self)["persistent_workers"] and not self._is_auto
        if self._is_auto and self.multiprocessing_context is None:
            traits["start_method"] = "fork"
        if (division := self._division()) is None:
            return traits | {"shards": not self._is_iterable}
        stages = division.head, *division.maps, division.batcher, *division.batch_maps
        last = [each for each in stages if each is not None][-1]
        in_shares = pipes.runs_in_shares(division, division.shares)
        head = {"head": registered(division.head).key} if not in_shares else {}
        return traits | head | {"inputs": [registered(last)]}

    def set_epoch(self, epoch: int) -> None:
        """Makes the next pass that epoch of `seed`. The sampler and the dataset are told too.

        If a loop counts from an earlier epoch than a loaded state's, all its numbers are moved up.
        """
        run, ledger = self._run, self._run.counts.lasting.ledger
        epoch = arguments.count("epoch", epoch, least=None)
        if ledger.is_loaded:
            due = ledger.told + (not ledger.is_under_way)
            run.epochs_behind = due - epoch if epoch < ledger.told else 0
        epoch += run.epochs_behind
        self._seed_for(epoch)
        inner = getattr(self.batch_sampler, "sampler", None)
        parts = self.batch_sampler, inner, self.sampler, self.dataset
        for each in {id(part): part for part in parts}.values():
            if callable(tell := getattr(each, "set_epoch", None)):
                tell(epoch)
        run.told = epoch

    def _seed_for(self, epoch: int) -> None:
        if (seed := self._own.seed) is None:
            return
        lasting = self._run.counts.lasting
        lasting.number, lasting.seed = epoch, None
        if self._own_generator is not None:  # epoch 0 is what the loader gives untold
            self._own_generator.manual_seed(mix(seed, epoch) if epoch else seed % (1 << 64))

    def _tell(self, epoch: int) -> None:
        """Again, after a state has set the counts of epochs."""
        if epoch == self._run.told:  # or only the sampler or the pipe was told
            self._seed_for(epoch)
        if self._is_iterable:
            turns.tell(self, epoch)
        else:
            orders.set_epoch(orders.inner_of(index_sampler(self)), epoch)

    def state_dict(self) -> dict[str, Any]:
        """Where this rank stands. It waits for no other, and for no worker."""
        own.require_not_read_ahead(self._run.latest())
        return self._state_for_later()()

    def _state_for_later(self) -> Callable[[], dict[str, Any]]:
        """As of now, at next to no cost unless it is called."""
        ledger = copy.copy(self._run.counts.lasting.ledger)
        return lambda: gathering.of_entries([ledgers.entry_of(self, ledger)])

    def _end_epoch(self) -> None:
        """For a trainer that has taken the last batch, and will not ask for another."""
        self._run.counts.lasting.ledger.is_under_way = False

    def load_state_dict(self, state_dict: Any) -> None:
        """The next pass goes on from this rank's state, a whole job's, or a list of all ranks'."""
        ledger = restoring.ledger_for(self, state_dict)
        if self._run.iterator is not None:
            self._run.iterator.close()
        self._run.counts.lasting.ledger, self._run.counts.epochs = ledger, ledger.passes
        self._run.epochs_behind = 0
        if ledger.is_under_way:  # from now on, a later epoch is one that the program has set
            ledgers.restore(self, ledger)
            self._run.told = 0

    def __len__(self) -> int:
        if self._evens_ranks:
            raise TypeError(NO_LENGTH)
        if (division := self._division()) is None:
            return super().__len__()
        items, batcher = pipes.length_of(division, self.dataset), division.batcher_in(self)
        return batch_count(items, batcher.batch_size or 1, batcher.drop_last)

    def __iter__(self) -> Iterator[Any]:
        if self._is_torchs_pipe:  # only torch's iterator seeds and shards those
            return super().__iter__()  # type: ignore[misc,no-any-return]
        run = self._run
        if vars(self)["persistent_workers"] and run.iterator is not None:
            (iterator := run.iterator).close()
            iterator.iteration.resume(iterator)
        else:
            iterator = LoaderIterator(iterations.new_iteration(self), run.counts)
            run.iterator = iterator if vars(self)["persistent_workers"] else None
        run.latest = weakref.ref(iterator)
        iterations.begin_own_epoch(iterator.begin, self, iterator.iteration)
        return iterator
