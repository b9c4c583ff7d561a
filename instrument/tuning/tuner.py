"""`instrument.tune`."""

from __future__ import annotations

import shutil
import sys
import warnings
from collections.abc import Callable
from time import monotonic
from typing import Any

from instrument.base import machine
from instrument.base.text import printable
from instrument.base.warning import describe
from instrument.tuning import isolation
from instrument.tuning.search import Limits, Outcome, Search
from instrument.tuning.settings import Setting, Trial, Tuning
from instrument.tuning.trials import GRACE_S, Run

SHARE_OF_MEMORY = 0.5
LONGEST_TRIAL_S = 3.0


def tune(
    loader: Any,
    step: Callable[[Any], object] | None = None,
    seconds: float = 30,
    *,
    progress: bool = True,
) -> Tuning:
    """Try other settings on copies of a DataLoader for at most `seconds`, and give the best.

    `step(batch)` stands for the training step, and really runs. Without it, the result is the
    fastest way to load, which may take more workers than the loop needs.
    """
    data = sys.modules.get("torch.utils.data")
    if data is None or not issubclass(type(loader), data.DataLoader):
        raise TypeError(f"loader must be a torch DataLoader, not {type(loader).__name__}")
    if step is not None and not callable(step):
        raise TypeError(f"step must be callable, not {type(step).__name__}")
    if not isinstance(seconds, int | float) or not 0 < seconds < float("inf"):
        raise ValueError(f"seconds must be above 0, not {seconds!r}")
    deadline = monotonic() + seconds - min(GRACE_S, seconds / 10)
    workers = int(loader.num_workers)
    first = Setting(workers, 0, loader.prefetch_factor or 2, bool(loader.persistent_workers))
    search, trials = Search(first, _limits(loader)), list[Trial]()
    each = min(LONGEST_TRIAL_S, seconds / 20)
    with isolation.random_state_kept(loader), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "This DataLoader will create")
        for setting in search.trials():
            if trials and monotonic() + 1.5 * min(t.seconds for t in trials) > deadline:
                break
            options, began, error = setting.options(loader.worker_init_fn), monotonic(), None
            try:
                outcome = Run(isolation.copy_of(loader, options), step, each, deadline).measure()
            except Exception as failure:
                if not trials:  # the loader fails as it is
                    raise
                outcome, error = Outcome(0), describe(failure).strip().rpartition("\n")[2]
            is_cut_short = error is not None and monotonic() > deadline
            if not is_cut_short:
                search.record(setting, outcome)
            trials.append(Trial(options, outcome.rate, monotonic() - began, error))
            if progress:
                result = f"failed: {error}" if error else f"{outcome.rate:,.1f} batches a second"
                print(
                    printable(f"pipespan: trial {len(trials)}, {setting}: {result}"),
                    file=sys.stderr,
                )
    best = search.best()
    return Tuning(
        best.options(loader.worker_init_fn), search.rate(best) / search.rate(first), trials
    )


def _limits(loader: Any) -> Limits:
    ranks, workers = machine.local_ranks() or 1, int(loader.num_workers)
    memory = round(SHARE_OF_MEMORY * machine.available_bytes() / ranks)
    try:
        shared = round(SHARE_OF_MEMORY * shutil.disk_usage("/dev/shm").free / ranks)
    except OSError:
        shared = memory
    cores = machine.cores() / (machine.ranks_on_these_cores() or 1)
    limits = Limits(cores, memory, min(shared, memory), may_persist=isolation.may_persist(loader))
    if isolation.has_same_samples_with_any_workers(loader):
        # A worker_init_fn does not run without workers, and the dataset may need it.
        return limits._replace(fewest_workers=int(bool(workers and loader.worker_init_fn)))
    return limits._replace(
        fewest_workers=workers if workers > 1 else 0, most_workers=max(1, workers)
    )
