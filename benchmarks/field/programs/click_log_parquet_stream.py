"""Train a click-through model on record batches streamed from Parquet files."""

import kit

# isort: split
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from torch.utils.data import IterableDataset, get_worker_info
from torchdata.stateful_dataloader import StatefulDataLoader

TRUTH = {"cause": None, "where": [], "fix": None}
DENSE = [f"count_{i}" for i in range(8)]
SPARSE = [f"id_{i}" for i in range(8)]
BATCH = 1024
BUCKETS = 100_003


def write(folder):
    rng = np.random.default_rng(0)
    rows = 4 * BATCH
    for hour in range(8):
        columns = {name: rng.poisson(5, rows) for name in DENSE}
        columns |= {name: rng.integers(1 << 40, size=rows) for name in SPARSE}
        columns["clicked"] = (rng.random(rows) < 0.03).astype(np.int8)
        pq.write_table(pa.table(columns), folder / f"hour={hour}.parquet")


def stack(records, names):
    return torch.from_numpy(np.stack([np.from_dlpack(records[name]) for name in names], axis=1))


class ClickLog(IterableDataset):
    def __init__(self, root):
        self.paths = sorted(root.glob("*.parquet"))

    def __iter__(self):
        worker = get_worker_info()
        paths = self.paths[worker.id :: worker.num_workers] if worker else self.paths
        for path in paths:
            with pq.ParquetFile(path) as file:
                for records in file.iter_batches(BATCH, use_threads=False):
                    counts = stack(records, DENSE).log1p()
                    buckets = stack(records, SPARSE) % BUCKETS
                    yield torch.cat([counts, buckets, stack(records, ["clicked"])], dim=1)


def main():
    loader = StatefulDataLoader(ClickLog(kit.data("clicks", write)), batch_size=None)
    rows = 0
    with kit.timed_loop():
        for batch in loader:
            _features, clicked = batch[:, :-1], batch[:, -1]
            kit.gpu_step(84)
            rows += len(clicked)
    print(f"trained on {rows} impressions")


if __name__ == "__main__":
    main()
