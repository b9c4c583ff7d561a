"""What a DataLoader's workers cost, beside the prices that the diagnosis sets on them."""

from __future__ import annotations

import functools
import resource
import time
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from harness import Results, heading, table, timed
from torch.utils.data import DataLoader

from instrument.adapters.dataloader import pricing
from instrument.adapters.weighing import weigh
from instrument.base import machine
from instrument.diagnosis.prices import Batch, Prices

BATCHES = 60
KINDS: dict[str, Any] = {
    "a number": 1,
    "1 small tensor": torch.ones(4),
    "30 small tensors": [torch.ones(4)] * 30,
    "a tensor of 16 MB": torch.ones(4 << 20),
    "an array of 16 MB": np.ones(2 << 20),
    "100,000 numbers": list(range(100_000)),
}


def fresh(batch: Any, _: object) -> Any:
    """A tensor that has been sent once is in shared memory already."""
    if isinstance(batch, list) and torch.is_tensor(batch[0]):
        return [each.clone() for each in batch]
    return batch.clone() if torch.is_tensor(batch) else batch


def cpu_ns(work: Callable[[], object]) -> float:
    """Of this process and its workers."""

    def used() -> float:
        return time.process_time() + sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])

    start = used()
    work()
    return (used() - start) * 1e9


def epoch(batch: Any, batches: int, workers: int) -> None:
    make = functools.partial(fresh, batch)
    for _ in DataLoader(range(batches), num_workers=workers, collate_fn=make):
        pass


def sending_ns(batch: Any) -> float:
    long, short, local = (
        cpu_ns(functools.partial(epoch, batch, *size))
        for size in ((BATCHES + 1, 1), (1, 1), (BATCHES, 0))
    )
    return (long - short - local) / BATCHES


def main() -> None:
    torch.set_num_threads(1)
    trials = {name: functools.partial(sending_ns, batch) for name, batch in KINDS.items()}
    priced, prices = {}, Prices(pricing.speeds())
    for name, batch in KINDS.items():
        found = weigh(batch)
        contents = Batch(found.tensors, found.tensor_bytes, found.pickled_bytes, found.objects)
        priced[name] = sum(prices.transfer(contents))
    for workers in (1, 2):
        name = f"starting and stopping {workers}"
        trials[name] = functools.partial(timed, functools.partial(epoch, 1, 1, workers))
        priced[name] = workers * prices.fork() + prices.boot(machine.resident_bytes(), forks=True)
    results = Results(trials, rounds=5)
    heading("CPU time to pass a batch from a worker, and the time of an empty epoch, in ms")
    rows = [[n, f"{results.median(n) / 1e6:.2f}", f"{priced[n] / 1e6:.2f}"] for n in trials]
    table(["", "measured", "priced"], rows)


if __name__ == "__main__":
    main()
