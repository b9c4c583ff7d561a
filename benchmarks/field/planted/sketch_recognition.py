"""Recognise sketches from their pen strokes, streamed from pickled shards."""

import gc
import pickle
import random

import kit
import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset

TRUTH = {
    "cause": "gc",
    "where": [],
    "fix": "Freeze what exists after set-up, and raise the collector's threshold.",
}


def write(folder):
    rng = random.Random(0)
    for number in range(4):
        drawings = []
        for _ in range(512):
            points = [[rng.randrange(256), rng.randrange(256)] for _ in range(400)]
            drawings.append({"points": points, "word": rng.randrange(20)})
        (folder / f"shard{number}.pkl").write_bytes(pickle.dumps(drawings))


class Sketches(IterableDataset):
    def __init__(self, folder):
        self.shards = sorted(folder.glob("*.pkl"))

    def __iter__(self):
        worker = torch.utils.data.get_worker_info()
        shards = self.shards[worker.id :: worker.num_workers] if worker else self.shards
        for shard in shards:
            for drawing in pickle.loads(shard.read_bytes()):
                points = drawing["points"][::25]
                yield torch.tensor(points, dtype=torch.float32) / 255, drawing["word"]


def main():
    torch.manual_seed(0)
    dataset = Sketches(kit.data("inside_sketch_recognition", write))
    loader = DataLoader(dataset, batch_size=128)
    model = nn.Sequential(nn.Flatten(), nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 20))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    if kit.FIXED:
        gc.freeze()
        gc.set_threshold(1_000_000)
    with kit.timed_loop():
        for _ in range(2):
            for points, words in loader:
                loss = nn.functional.cross_entropy(model(points), words)
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                kit.gpu_step(3)


if __name__ == "__main__":
    main()
