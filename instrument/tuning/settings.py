"""What a trial varies, and what it finds."""

from __future__ import annotations

import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, NamedTuple


class Setting(NamedTuple):
    """In the order of what they cost."""

    workers: int
    threads: int = 0  # in each worker; 0 leaves the libraries alone
    prefetch: int = 2
    persistent: bool = False

    def with_workers(self, workers: int) -> Setting:
        return self._replace(workers=workers) if workers else Setting(0)

    def options(self, worker_init_fn: Callable[[int], object] | None) -> dict[str, Any]:
        found: dict[str, Any] = {
            "num_workers": self.workers,
            "prefetch_factor": self.prefetch if self.workers else None,
            "persistent_workers": self.persistent,
        }
        if self.threads:
            found["worker_init_fn"] = WorkerThreads(self.threads, worker_init_fn)
        return found

    def __str__(self) -> str:
        parts = [f"{self.workers} worker{'s' * (self.workers != 1)}"]
        parts += [f"prefetch {self.prefetch}"] * bool(self.workers)
        parts += ["persistent"] * self.persistent
        parts += [f"{self.threads} thread{'s' * (self.threads > 1)} each"] * bool(self.threads)
        return ", ".join(parts)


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


@dataclass(frozen=True)
class Trial:
    options: dict[str, Any]  # DataLoader keywords
    batches_per_second: float  # over an epoch, with its start; 0 if the trial failed
    seconds: float  # that the trial took
    error: str | None = None


@dataclass(frozen=True)
class Tuning:
    """`speedup` is measured against the loader as it was."""

    options: dict[str, Any]
    speedup: float
    trials: list[Trial] = field(repr=False)

    def __str__(self) -> str:
        keywords = ", ".join(f"{name}={value!r}" for name, value in self.options.items())
        gain = f"{self.speedup:.2f}× as fast" if abs(self.speedup - 1) > 0.005 else "as fast as now"
        return f"DataLoader(..., {keywords}): {gain}, after {len(self.trials)} trials"

    def to_dict(self) -> dict[str, Any]:
        """Plain values, ready for JSON."""

        def plain(options: dict[str, Any]) -> dict[str, Any]:
            return {k: repr(v) if callable(v) else v for k, v in options.items()}

        trials = [vars(each) | {"options": plain(each.options)} for each in self.trials]
        return {"options": plain(self.options), "speedup": self.speedup, "trials": trials}
