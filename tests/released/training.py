"""The job whose profiles are stored, with a slow stage, sample, worker and rank planted in it."""

import contextlib
import os
import time

import torch
from torch.utils.data import DataLoader, get_worker_info

import instrument
from datapipes import IterableWrapper


def decode(number):
    seconds = 0.01 * (4 if get_worker_info().id else 1) * (4 if os.getenv("RANK") == "2" else 1)
    time.sleep(seconds * (12 if number == 6 else 1))
    return number


def train(samples, **options):
    pipe = IterableWrapper(range(samples)).with_key("sample-{}".format).sharding_filter()
    # Compiled functions, as torch's own collate would put its path in the files.
    batches = pipe.map(decode).batch(2).collate(torch.tensor)
    loader = DataLoader(
        batches, None, num_workers=2, collate_fn=torch.as_tensor, multiprocessing_context="fork"
    )
    with instrument.profile(**options) as prof, instrument.tags(split="train"):
        for batch in loader:
            with instrument.record_function("step", "arguments"):
                instrument.begin("upload", batch).end()
        with contextlib.suppress(KeyError), instrument.record_function("failed"):
            raise KeyError
    return prof
