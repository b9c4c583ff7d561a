"""Learn product embeddings with a triplet loss on batches of P products by K views."""

import kit

# isort: split
import numpy as np
import pandas as pd
import torch
from torch import nn
from torch.utils.data import DataLoader, Sampler, TensorDataset

TRUTH = {
    "cause": "sampler",
    "where": ["PKBatchSampler"],
    "fix": "Group the rows by product once instead of filtering the table for each product drawn.",
}
VIEWS = 60_000
P, K = 16, 4
STEPS = 50


def write(folder):
    rng = np.random.default_rng(0)
    skus = [f"SKU-{i % 3000:05}" for i in rng.permutation(VIEWS)]
    pd.DataFrame({"sku": skus}).to_csv(folder / "views.csv", index=False)
    np.save(folder / "features.npy", rng.normal(size=(VIEWS, 64)).astype(np.float32))


class PKBatchSampler(Sampler):
    def __init__(self, views):
        self.views = views
        self.skus = views["sku"].unique()
        self.groups = views.groupby("sku").indices if kit.FIXED else None
        self.rng = np.random.default_rng(0)

    def __len__(self):
        return STEPS

    def __iter__(self):
        for _ in range(STEPS):
            batch = []
            for sku in self.rng.choice(self.skus, P, replace=False):
                rows = self.groups[sku] if kit.FIXED else self.views[self.views.sku == sku].index
                batch += self.rng.choice(rows, K, replace=False).tolist()
            yield batch


def main():
    torch.manual_seed(0)
    root = kit.data("product_views", write)
    views = pd.read_csv(root / "views.csv", dtype=object)
    features = TensorDataset(torch.from_numpy(np.load(root / "features.npy")))
    loader = DataLoader(features, batch_sampler=PKBatchSampler(views))
    model = nn.Sequential(
        nn.Linear(64, 512), nn.ReLU(), nn.Linear(512, 512), nn.ReLU(), nn.Linear(512, 64)
    )
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-4)
    with kit.timed_loop():
        for (batch,) in loader:
            z = nn.functional.normalize(model(batch)).view(P, K, -1)
            loss = nn.functional.triplet_margin_loss(z, z.roll(1, 1), z.roll(1, 0), margin=0.2)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
    print(f"final loss {loss.item():.3f}")


if __name__ == "__main__":
    main()
