"""Train a fraud detector, drawing the rare class as often as the common one."""

import kit

# isort: split
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from torch.utils.data import DataLoader, Sampler, TensorDataset

TRUTH = {
    "cause": "sampler",
    "where": ["BalancedSampler"],
    "fix": "Draw the epoch's indices in one call instead of one weighted draw for each sample.",
}
ROWS = 100_000
DRAWS = 1408
EPOCHS = 2


def write(folder):
    rng = np.random.default_rng(0)
    columns = {f"v{i}": rng.normal(size=ROWS).astype(np.float32) for i in range(16)}
    columns["fraud"] = (rng.random(ROWS) < 0.01).astype(np.int64)
    pq.write_table(pa.table(columns), folder / "payments.parquet")


class BalancedSampler(Sampler):
    def __init__(self, labels, draws):
        weights = 1 / np.bincount(labels)[labels]
        self.p = weights / weights.sum()
        self.draws = draws
        self.rng = np.random.default_rng(0)

    def __len__(self):
        return self.draws

    def __iter__(self):
        if kit.FIXED:
            yield from self.rng.choice(len(self.p), self.draws, p=self.p).tolist()
            return
        for _ in range(self.draws):
            yield int(self.rng.choice(len(self.p), p=self.p))


def main():
    frame = pq.read_table(kit.data("fraud", write) / "payments.parquet").to_pandas()
    labels = frame.pop("fraud").to_numpy()
    payments = TensorDataset(torch.tensor(frame.to_numpy()), torch.tensor(labels))
    sampler = BalancedSampler(labels, DRAWS)
    loader = DataLoader(payments, batch_size=64, sampler=sampler, num_workers=2)
    with kit.timed_loop():
        for epoch in range(EPOCHS):
            positives = 0
            for _features, fraud in loader:
                kit.gpu_step(8)
                positives += fraud.sum().item()
            print(f"epoch {epoch}: {positives / DRAWS:.0%} fraud")


if __name__ == "__main__":
    main()
