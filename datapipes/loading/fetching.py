"""Makes a batch of its indices, alike in any process.

Each sample finds the global generators seeded for it alone. That costs more than a cheap sample
does, so a generator that the first samples left alone is only watched. If it moves after all, the
batch is made again with that one seeded too.
"""

from __future__ import annotations

import functools
import math
import operator
import os
import time
from collections.abc import Callable, Sequence
from typing import Any

from _native.system.errors import pass_on_interrupt
from datapipes.core import failures, peers
from datapipes.core.failures import Failed
from datapipes.loading import open_files, seeding
from datapipes.loading.recipe import Learnt, Made, Order, Recipe
from datapipes.loading.safety import Look
from datapipes.loading.seeding import Generator, Saved
from instrument.api.context import Handover

STUDIED, FEWEST_STUDIED, LONG_STUDY_S = 6, 2, 0.01
CHEAP_S = 1e-3  # beyond this, seeding everything is lost in a sample's time
BLOCKS, WORTH_A_THREAD_S, MOST_THREADS = 0.4, 2e-4, 64


class Study:
    """Of a dataset's first samples. The very first may also import and open things."""

    def __init__(self, subjects: list[Any]) -> None:
        self.calls, self.seconds, self.cpu = 0, 0.0, 0.0
        self.drawn: set[Generator] = set()
        self.obstacle: str | None = None
        self.depends_on_order = False  # so not even threads may read it
        self._has_keys = True  # and not items that a map may change or use up
        self._subjects, self._sockets = subjects, len(open_files.sockets())

    @property
    def is_over(self) -> bool:
        return self.calls >= (FEWEST_STUDIED if self.seconds > LONG_STUDY_S else STUDIED)

    def observe(self, function: Callable[[Any], Any], index: Any) -> Any:
        saved, began, cpu = Saved(), time.perf_counter(), time.process_time()
        sample = function(index)
        if self.calls:
            self.seconds += time.perf_counter() - began
            self.cpu += time.process_time() - cpu
        self.calls += 1
        self._has_keys &= isinstance(index, int | str | float) or hasattr(index, "__index__")
        self.drawn.update(saved.moved())
        if self.calls == 1:
            self._look, self._offsets = Look(*self._subjects), open_files.offsets()
        elif self.is_over:
            look = Look(*self._subjects)
            self.obstacle = look.against_workers(self._look)
            self.depends_on_order = look.has_iterators() or bool(look.changed_since(self._look))
            if self.obstacle is None and len(open_files.sockets()) > self._sockets:
                self.obstacle = "the dataset keeps a connection open"
            if self.obstacle is None and open_files.offsets().items() - self._offsets.items():
                self.obstacle = "the dataset reads from a file that it keeps open"
                self.depends_on_order = True
            del self._look
        return sample

    def learnt(self, may_use_threads: bool) -> Learnt:
        each, every = self.seconds / (self.calls - 1), seeding.every()
        blocks = each > WORTH_A_THREAD_S and self.cpu < BLOCKS * self.seconds
        threads = 1
        if may_use_threads and blocks and not (self.drawn or self.depends_on_order):
            threads = min(MOST_THREADS, math.ceil(self.seconds / max(self.cpu, 1e-9)))
        may_repeat = threads > 1 or (each < CHEAP_S and self.obstacle is None and self._has_keys)
        seeded = (at for at, its in enumerate(every) if its in self.drawn or not may_repeat)
        return Learnt(tuple(seeded), threads)


class Fetcher:
    """Its first three attributes are those of torch's fetchers, which the adapters look at."""

    _executor: tuple[int, Any] | None = None
    obstacle: str | None = None  # to workers, as its first collating has shown
    others_cpu = 0.0  # that its threads have used

    def __init__(self, recipe: Recipe, progress: Callable[[int], None] | None = None) -> None:
        self.dataset, self.collate_fn = recipe.dataset, recipe.collate_fn
        self.auto_collation = recipe.is_batched
        self.recipe, self._progress = recipe, progress  # a worker tells which sample it is at
        self.takes_batches = recipe.is_batched and not recipe.step and _takes_batches(self.dataset)
        self.subjects = [recipe.step or self.dataset, *[self.collate_fn] * recipe.collate_may_draw]
        self.study = Study(self.subjects) if recipe.learnt is None else None
        self._studies_collating = bool(self.study and recipe.is_auto and recipe.collate_may_draw)
        self._get = recipe.step or functools.partial(operator.getitem, self.dataset)

    def make(self, order: Order) -> Made:
        every, is_the_loops, learnt = seeding.every(), self._progress is None, self.recipe.learnt
        if seeding.is_beside_the_loop():
            return self._finish(
                order, self._samples(order, (), learnt.threads if learnt else 1), ()
            )
        seeded = (
            every if learnt is None or self.takes_batches else [every[at] for at in learnt.seeded]
        )
        watched = [each for each in every if each not in seeded]
        saved = Saved(every if is_the_loops else watched)
        touched = every
        try:
            try:
                samples = self._samples(order, seeded, learnt.threads if learnt else 1)
            except Exception as error:
                pass_on_interrupt(error)
                if not (moved := saved.moved(watched)):
                    raise
            else:
                moved = saved.moved(watched)
            if moved:
                self.recipe.learnt = Learnt(tuple(map(every.index, [*seeded, *moved])), 1)
                return self.make(order)
            if not self.recipe.collate_may_draw:
                touched = tuple(seeded)
            return self._finish(order, samples, every * self.recipe.collate_may_draw)
        finally:
            if is_the_loops:
                saved.restore(touched)

    def _samples(self, order: Order, seeded: Sequence[Generator], threads: int) -> Any:
        if self.takes_batches:
            seeding.seed_all(order.seed, seeded)
            return self._studied(self._whole_batch, order.indices)
        indices = order.indices if self.auto_collation else [order.indices]
        get = failures.catching(self._get, (Exception,) * self.recipe.skips_errors)
        if threads > 1 and len(indices) > 1:
            return self._on_threads(get, indices, threads)
        progress = self._progress
        if not (seeded or progress or self.recipe.learnt is None):
            return [get(index) for index in indices]
        samples = []
        for position, index in enumerate(indices, order.start):
            if progress:
                progress(position)
            if seeded:
                seed = hash((order.seed, position))
                for each in seeded:
                    each.seed(seed)
            samples.append(get(index) if self.recipe.learnt else self._studied(get, index))
        return samples

    def _studied(self, function: Callable[[Any], Any], index: Any) -> Any:
        if self.study is None or self.study.is_over:
            return function(index)
        sample = self.study.observe(function, index)
        if self.study.is_over:
            self.recipe.learnt = self.study.learnt(
                self.recipe.may_use_threads and not self.takes_batches
            )
        return sample

    def _whole_batch(self, indices: Any) -> Any:
        """Only a call that has failed is divided, to find out for which samples."""
        try:
            return self.dataset.__getitems__(indices)
        except Exception as error:
            pass_on_interrupt(error)
            if not self.recipe.skips_errors:
                raise
        failed, whole = [], []
        for index in indices:
            try:
                self.dataset.__getitems__([index])
                whole.append(index)
            except Exception as error:
                pass_on_interrupt(error)
                failed.append(Failed(failures.key_of(index), error))
        return _Sorted(self.dataset.__getitems__(whole) if whole else [], failed)

    def _on_threads(self, get: Callable[[Any], Any], indices: Any, threads: int) -> list[Any]:
        from concurrent.futures import ThreadPoolExecutor, wait

        if self._executor is None or self._executor[0] != os.getpid():
            self._executor = os.getpid(), ThreadPoolExecutor(threads, "DataLoader")
        handover = Handover()
        futures = [self._executor[1].submit(handover.run, _timed, get, index) for index in indices]
        wait(futures)
        self.others_cpu += sum(each.result()[1] for each in futures)
        return [each.result()[0] for each in futures]

    def _finish(self, order: Order, samples: Any, seeded: Sequence[Generator]) -> Made:
        if order.is_a_part:
            return Made(samples)
        if order.made:
            samples = order.made + samples
        failed: list[Failed] = []
        if type(samples) is _Sorted:
            samples, failed = samples.whole, samples.failed
        elif self.recipe.skips_errors and not self.takes_batches:
            failed = [each for each in samples if type(each) is Failed]
            samples = [each for each in samples if type(each) is not Failed]
        if failed and not len(samples):
            return Made(None, tuple(failed), is_empty=True)
        if self._progress:
            self._progress(-1)
        seeding.seed_all(hash((order.seed, -2)), seeded)
        look = Look(self.collate_fn) if self._studies_collating else None
        batch = self.collate_fn(samples if self.auto_collation else samples[0])
        if look is not None:
            now, self._studies_collating = Look(self.collate_fn), False
            if path := now.changed_since(look) or now.counted_since(look):
                self.obstacle = f"{path} changes as batches are collated"
        return Made(batch, tuple(failed))

    def close(self) -> None:
        if self._executor is not None and self._executor[0] == os.getpid():
            self._executor[1].shutdown(wait=False, cancel_futures=True)
        self._executor = None


def _timed(get: Callable[[Any], Any], index: Any) -> tuple[Any, float]:
    cpu = time.thread_time()
    return get(index), time.thread_time() - cpu


class _Sorted:
    def __init__(self, whole: Any, failed: list[Failed]) -> None:
        self.whole, self.failed = whole, failed


def _takes_batches(dataset: Any) -> bool:
    """A `Subset` has the method whether or not its dataset has."""
    while peers.is_instance(dataset, "torch.utils.data", "Subset") and _is_torchs(type(dataset)):
        dataset = dataset.dataset
    return bool(getattr(dataset, "__getitems__", None))


def _is_torchs(kind: type) -> bool:
    return kind.__module__.startswith("torch.")
