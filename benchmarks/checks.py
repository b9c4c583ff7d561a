"""What the checks for wrong data and kept batches add to loading JPEGs, in CPU time.

Each way into their code is timed with the thread's CPU clock, in workers too. That counts cold
caches and a part of the clock's own cost. Some milliseconds in each worker come only in the first
epochs, so a shorter run has a larger share.
"""

from __future__ import annotations

import functools
import io
import multiprocessing
import os
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from harness import heading, table, target
from PIL import Image
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset

import instrument
from instrument.adapters.dataloader import wrong_data
from instrument.adapters.loop import stalls
from instrument.adapters.process import kept_batches

SAMPLES, BATCH, EPOCHS, WORKERS = 4096, 32, 3, 2
checking, loading = multiprocessing.Value("q"), multiprocessing.Value("q")


def counted(function: Callable[..., Any], total: Any) -> Callable[..., Any]:
    @functools.wraps(function)
    def timed(*args: Any) -> Any:
        began = time.thread_time_ns()
        try:
            return function(*args)
        finally:
            ns = time.thread_time_ns() - began
            with total.get_lock():
                total.value += ns

    return timed


def photo() -> bytes:
    """Of ImageNet's usual size, and about its 110 kB."""
    noise = np.random.default_rng(0).integers(0, 256, (188, 250, 3), np.uint8)
    Image.fromarray(noise).resize((500, 375)).save(file := io.BytesIO(), "JPEG", quality=85)
    return file.getvalue()


def decode(data: bytes, index: int) -> tuple[torch.Tensor, int]:
    image = Image.open(io.BytesIO(data)).resize((224, 224), Image.BILINEAR)
    return torch.from_numpy(np.array(image)), index


load = counted(functools.partial(decode, photo()), loading)


class Photos(Dataset):
    def __len__(self) -> int:
        return SAMPLES

    def __getitem__(self, index: int) -> Any:
        return load(index)


class Stream(IterableDataset):
    def __iter__(self) -> Iterator[Any]:
        return map(load, range(torch.utils.data.get_worker_info().id, SAMPLES, WORKERS))


def share(loader: DataLoader, ranks: int) -> float:
    os.environ |= {"RANK": "0", "WORLD_SIZE": str(ranks)}
    checking.value = loading.value = 0
    with instrument.profile(mode="summary"):
        for _ in range(EPOCHS):
            for _ in loader:
                pass
    return 100 * checking.value / loading.value


if __name__ == "__main__":
    for owner, names in (
        (wrong_data, "before_epoch after_start before_profile_ends took_indices"),
        (wrong_data.FetchWatch, "begin before_batch note_samples after_batch"),
        (kept_batches.KeptBatches, "is_due add"),
        (stalls, "watch"),
    ):
        for name in names.split():
            setattr(owner, name, counted(getattr(owner, name), checking))
    heading("The checks of the data")
    forked = {"num_workers": WORKERS, "multiprocessing_context": "fork"}
    half = DistributedSampler(range(2 * SAMPLES), 2, 0)
    shares = {
        "no workers": share(DataLoader(Photos(), BATCH, True), 1),
        "workers": share(DataLoader(Photos(), BATCH, True, **forked), 1),
        "persistent workers, on one of two ranks": share(
            DataLoader(Photos(), BATCH, sampler=half, persistent_workers=True, **forked), 2
        ),
        "a stream with workers": share(DataLoader(Stream(), BATCH, **forked), 1),
    }
    table(["loader", "% of loading"], [[name, f"{each:.3f}"] for name, each in shares.items()])
    target("% added to loading JPEGs, at worst", max(shares.values()), at_most=0.3)
