"""What `prof.metrics()` takes, early and late in a run."""

from __future__ import annotations

import statistics
import warnings

from harness import heading, target, timed
from torch.utils.data import DataLoader

import instrument
from datapipes import IterableWrapper

if __name__ == "__main__":
    warnings.simplefilter("ignore")
    heading("prof.metrics()")
    pipe = IterableWrapper(range(400_000)).sharding_filter().map(abs).map(abs).batch(200).map(sum)
    for workers in (0, 2, 8):
        costs = []
        with instrument.profile() as prof:
            for _ in range(5):
                for step, _ in enumerate(DataLoader(pipe, None, num_workers=workers)):
                    if step % 100 == 99:
                        costs.append(timed(prof.metrics) / 1e6)
        for when, some in (("first", costs[:20]), ("fifth", costs[-20:])):
            claim = f"median ms with {workers} workers, {when} epoch"
            target(claim, statistics.median(some), at_most=2)
