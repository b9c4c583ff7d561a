"""A progress bar for a long export."""

from __future__ import annotations

import threading
from collections.abc import Iterable, Iterator

import pyarrow as pa
from tqdm import tqdm

SECONDS_BEFORE_A_BAR = 1.0


class _Bar(tqdm):  # type: ignore[type-arg]
    monitor_interval = 0  # no thread that outlives the export


# tqdm's own lock is a semaphore of multiprocessing's, which fixes the program's start method.
_Bar.set_lock(threading.RLock())


def with_progress(batches: Iterable[pa.RecordBatch], total: int) -> Iterator[pa.RecordBatch]:
    """`batches`, with a bar if they take long and stderr is a terminal."""
    options = {"unit": " spans", "unit_scale": True, "leave": False, "disable": None}
    with _Bar(desc="exporting", total=total, delay=SECONDS_BEFORE_A_BAR, **options) as bar:  # type: ignore[call-overload]
        for batch in batches:
            yield batch
            bar.update(batch.num_rows)
