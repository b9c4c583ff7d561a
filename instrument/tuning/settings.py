"""What a trial varies, and within which limits."""

from __future__ import annotations

import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

MOST_WORKERS = 64


class Setting(NamedTuple):
    """In the order of what they cost."""

    workers: int
    threads: int = 0  # in each worker; 0 leaves the libraries alone
    prefetch: int = 2
    persistent: bool = False
    is_ours: bool = False  # `datapipes.DataLoader` in place of torch's

    @classmethod
    def of(cls, loader: Any) -> Setting:
        if not (workers := int(loader.num_workers)):
            return cls(0)
        return cls(workers, 0, loader.prefetch_factor, bool(loader.persistent_workers))

    def with_workers(self, workers: int) -> Setting:
        return self._replace(workers=workers) if workers else Setting(0)

    def options(self, worker_init_fn: Callable[[int], object] | None) -> dict[str, Any]:
        found: dict[str, Any] = {
            "num_workers": self.workers,
            "prefetch_factor": self.prefetch if self.workers and not self.is_ours else None,
            "persistent_workers": self.persistent,
        }
        if self.threads:
            found["worker_init_fn"] = WorkerThreads(self.threads, worker_init_fn)
        return found

    def __str__(self) -> str:
        parts = [f"{self.workers} worker{'s' * (self.workers != 1)}"]
        parts = ["datapipes.DataLoader"] * self.is_ours + parts
        parts += [f"prefetch {self.prefetch}"] * bool(self.workers and not self.is_ours)
        parts += ["persistent"] * self.persistent
        parts += [f"{self.threads} thread{'s' * (self.threads > 1)} each"] * bool(self.threads)
        return ", ".join(parts)


class Limits(NamedTuple):
    """Which settings would give the same samples, and fit into the machine."""

    cores: float
    memory: int
    shared_memory: int
    batch_bytes: int = 0
    fewest_workers: int = 0
    most_workers: int = MOST_WORKERS
    may_persist: bool = True
    must_persist: bool = False
    may_load_ahead: bool = True
    may_be_replaced: bool = False
    reasons: tuple[str, ...] = ()  # for the user

    def and_also(self, other: Limits) -> Limits:
        upper = ("batch_bytes", "fewest_workers", "must_persist")
        both = {
            name: (max if name in upper else min)(getattr(self, name), getattr(other, name))
            for name in self._fields
        }
        return Limits(**both)._replace(reasons=tuple(dict.fromkeys(self.reasons + other.reasons)))


@dataclass(frozen=True)
class WorkerThreads:
    """A `worker_init_fn`: sets the threads of torch, OpenMP, BLAS and OpenCV, and calls `then`."""

    threads: int
    then: Callable[[int], object] | None = None

    def __call__(self, worker: int) -> None:
        import threadpoolctl

        threadpoolctl.threadpool_limits(self.threads)
        sys.modules["torch"].set_num_threads(self.threads)
        if (cv2 := sys.modules.get("cv2")) is not None:
            cv2.setNumThreads(self.threads if self.threads > 1 else 0)
        if self.then is not None:
            self.then(worker)
