"""Learns product embeddings with a triplet loss over batches of P products by K listings."""

import kit

# isort: split
import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

TRUTH = {
    "cause": "sampler",
    "where": ["BalancedBatches", "listings_of"],
    "fix": "Groups the listings by product once, instead of searching all labels for each product.",
}
LISTINGS, PRODUCTS, P, K = 300_000, 20_000, 16, 4


def write(folder):
    rng = np.random.default_rng(0)
    np.save(folder / "features.npy", rng.normal(size=(LISTINGS, 48)).astype("float16"))
    skus = [f"SKU-{n % PRODUCTS:06d}" for n in rng.permutation(LISTINGS)]
    np.save(folder / "skus.npy", np.array(skus))


class Listings(Dataset):
    def __init__(self, root):
        self.features = np.load(root / "features.npy", mmap_mode="r")
        self.skus = np.load(root / "skus.npy")

    def __len__(self):
        return len(self.skus)

    def __getitem__(self, i):
        x = torch.tensor(self.features[i], dtype=torch.float32)
        return x + 0.05 * torch.randn_like(x), int(self.skus[i][4:])


class BalancedBatches:
    def __init__(self, skus, steps):
        self.skus, self.steps = skus, steps
        self.products = np.unique(skus)
        self.rng = np.random.default_rng(0)
        if kit.FIXED:
            groups = np.argsort(skus, kind="stable").reshape(PRODUCTS, -1)
            self.index = dict(zip(self.products, groups, strict=True))

    def __len__(self):
        return self.steps

    def listings_of(self, sku):
        return self.index[sku] if kit.FIXED else np.where(self.skus == sku)[0]

    def __iter__(self):
        for _ in range(self.steps):
            batch = []
            for sku in self.rng.choice(self.products, P, replace=False):
                batch += self.rng.choice(self.listings_of(sku), K, replace=False).tolist()
            yield batch


def batch_hard_loss(z, labels):
    distance = torch.cdist(z, z)
    same = labels[:, None] == labels
    return ((distance * same).amax(1) - (distance + 1e4 * same).amin(1) + 0.2).relu().mean()


if __name__ == "__main__":
    torch.manual_seed(0)
    data = Listings(kit.data("unseen-listings", write))
    loader = DataLoader(data, batch_sampler=BalancedBatches(data.skus, 35), num_workers=2)
    model = nn.Sequential(nn.Linear(48, 512), nn.ReLU(), nn.Linear(512, 512), nn.ReLU())
    model.append(nn.Linear(512, 64))
    opt = torch.optim.Adam(model.parameters())
    with kit.timed_loop():
        for x, labels in loader:
            opt.zero_grad()
            batch_hard_loss(model(x), labels).backward()
            opt.step()
