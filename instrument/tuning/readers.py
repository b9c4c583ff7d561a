"""One of torch's iterators with one setting, which can be measured and leaves no process behind."""

from __future__ import annotations

import contextlib
import functools
import multiprocessing
import sys
import threading
import warnings
import weakref
from collections.abc import Iterable
from time import monotonic
from typing import Any, NamedTuple

from instrument.base import machine
from instrument.tuning.settings import Setting

GRACE_S = 0.25  # for the workers of a failed trial to finish their batch
_ATTRIBUTES = ("dataset", "collate_fn", "worker_init_fn", "pin_memory", "generator", "drop_last")


class Usage(NamedTuple):
    cpu: float = 0.0  # of all workers, in seconds
    other_threads_cpu: float = 0.0  # the part of it that their main threads did not use
    worker_bytes: int = 0


class Reader:
    """`indices` stands for the loader's sampler. A trial gives up after `patience` seconds."""

    def __init__(
        self,
        loader: Any,
        setting: Setting,
        indices: Iterable[Any] | None,
        patience: float | None = None,
    ) -> None:
        self.setting, self.taken, self.began = setting, 0, monotonic()
        self.first_batch_s = 0.0
        self._loader = _plain(loader, setting, indices)
        module, before = (
            sys.modules["torch.utils.data.dataloader"],
            multiprocessing.active_children(),
        )
        if not setting.workers:
            self.iterator = module._SingleProcessDataLoaderIter(self._loader)
            self.opening_s = 0.0
            return
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", ".*pin_memory")  # said with each start
                self.iterator = module._MultiProcessingDataLoaderIter(self._loader)
        except BaseException:
            _end(set(multiprocessing.active_children()) - set(before))
            raise
        self.opening_s = monotonic() - self.began
        if patience is not None:
            self._keep_deaths_from_the_step()
            self.iterator._get_data = functools.partial(
                _get, weakref.proxy(self.iterator), patience
            )
            try:
                self._check()
            except RuntimeError:
                self.abort()
                raise

    @property
    def workers(self) -> list[Any]:
        return list(getattr(self.iterator, "_workers", ()))

    def _keep_deaths_from_the_step(self) -> None:
        """torch's SIGCHLD handler would raise a worker's death wherever the main thread is."""
        if getattr(self.iterator, "_worker_pids_set", False):
            self.iterator._worker_pids_set = False
            sys.modules["torch"]._C._remove_worker_pids(id(self.iterator))

    def _check(self) -> None:
        """A library may have patched torch's iterators to choose for themselves."""
        found = self.setting._replace(
            workers=len(self.workers),
            prefetch=self.iterator._prefetch_factor,
            persistent=self.iterator._persistent_workers,
        )
        if found != self.setting:
            raise RuntimeError(f"the setting took no effect, and the loader has {found}")

    def take(self) -> Any:
        batch = next(self.iterator)
        if not self.taken:
            self.first_batch_s = monotonic() - self.began
        self.taken += 1
        return batch

    def restart(self) -> None:
        """Begins another epoch with the same workers."""
        self.iterator._reset(self._loader)
        self.taken, self.began = 0, monotonic()

    def pinned(self, batch: Any) -> Any:
        if not self.iterator._pin_memory:
            return batch
        return sys.modules["torch.utils.data._utils.pin_memory"].pin_memory(batch)

    def usage(self) -> Usage:
        import psutil

        main = whole = 0.0
        for worker in (workers := self.workers):
            with contextlib.suppress(psutil.Error):
                threads = psutil.Process(worker.pid).threads()
                times = {each.id: each.user_time + each.system_time for each in threads}
                main, whole = main + times.get(worker.pid, 0.0), whole + sum(times.values())
        size = machine.dirty_bytes(workers[0].pid)[0] if workers else 0
        return Usage(whole, whole - main, size)

    def close(self) -> None:
        """Each worker finishes its batch, as it may be writing to a cache."""
        if self.workers:
            self.iterator._shutdown_workers()

    def abort(self) -> None:
        """torch waits five seconds for each busy worker, and takes SIGTERM for a clean exit."""
        if not (workers := self.workers):
            return
        self._keep_deaths_from_the_step()
        timer = threading.Timer(GRACE_S, lambda: [worker.terminate() for worker in workers])
        timer.start()
        try:
            self.close()
        finally:
            timer.cancel()
            timer.join()
            _end(workers)


def _plain(loader: Any, setting: Setting, indices: Iterable[Any] | None) -> Any:
    """Of torch's own class, as a subclass's copy might end the original's workers when freed."""
    plain = object.__new__(sys.modules["torch.utils.data"].DataLoader)
    values = vars(plain)
    values.update(
        {name: each for name, each in vars(loader).items() if not hasattr(type(each), "__next__")}
    )
    values.update({name: getattr(loader, name) for name in _ATTRIBUTES}, _iterator=None)
    values.update(setting.options(loader.worker_init_fn))
    if indices is not None:
        values.update(sampler=indices, batch_sampler=indices if loader._auto_collation else None)
    if not setting.workers:
        values.update(timeout=0)
    return plain


def _get(iterator: Any, patience: float) -> Any:
    """In place of torch's `_get_data`, which notices a dead worker only after its timeout."""
    until = monotonic() + patience
    while True:
        has_come, data = iterator._try_get_data(0.1)
        if has_come:
            return data
        if monotonic() > until:
            raise RuntimeError(f"the loader timed out after {patience:.1f} s")


def _end(workers: Iterable[Any]) -> None:
    for worker in workers:
        worker.terminate()
    for worker in workers:
        worker.join(1)
        worker.kill()
        worker.join()
