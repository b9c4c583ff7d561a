"""Train a next-token model on shards of packed text, in a new order each epoch."""

import random

import kit
import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

TRUTH = {"cause": None, "where": [], "fix": None}
VOCABULARY, CONTEXT = 256, 32


def write(folder):
    rng = np.random.default_rng(0)
    for number in range(16):
        tokens = rng.integers(0, VOCABULARY, (32, CONTEXT + 1), np.uint16)
        np.save(folder / f"shard{number:02}.npy", tokens)


class PackedText(IterableDataset):
    def __init__(self, folder, seed):
        self.shards = sorted(folder.glob("*.npy"))
        self.seed = seed
        self.epoch = torch.zeros((), dtype=torch.long).share_memory_()

    def set_epoch(self, epoch):
        self.epoch.fill_(epoch)

    def __iter__(self):
        # All workers must agree on the order, or their shares would overlap.
        self.rng = random.Random(self.seed + int(self.epoch))
        shards = self.rng.sample(self.shards, len(self.shards))
        if worker := get_worker_info():
            shards = shards[worker.id :: worker.num_workers]
        for shard in shards:
            for row in torch.from_numpy(np.load(shard).astype(np.int64)):
                yield row[:-1], row[1:]


def main():
    torch.manual_seed(0)
    dataset = PackedText(kit.data("inside_next_token", write), seed=1234)
    loader = DataLoader(dataset, batch_size=32, num_workers=2, persistent_workers=True)
    model = nn.Sequential(nn.Embedding(VOCABULARY, 32), nn.Linear(32, VOCABULARY))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    with kit.timed_loop():
        for epoch in range(2):
            dataset.set_epoch(epoch)
            for tokens, targets in loader:
                loss = nn.functional.cross_entropy(model(tokens).flatten(0, 1), targets.flatten())
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                kit.gpu_step(80)


if __name__ == "__main__":
    main()
