"""Classify land cover from random crops of satellite tiles."""

import kit
import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

TRUTH = {
    "cause": None,
    "where": [],
    "fix": "Record a copy of the centre pixel, not a view that keeps its whole tile alive.",
    "finding": "memory_growth",
}


def write(folder):
    rng = np.random.default_rng(0)
    for index in range(256):
        np.save(folder / f"{index:03}.npy", rng.integers(0, 10_000, (4, 208, 208), np.uint16))


class Tiles(Dataset):
    def __init__(self, folder):
        self.paths = sorted(folder.glob("*.npy"))
        self.centre_pixels = []  # for checking the bands' ranges

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        tile = np.load(self.paths[index]).astype(np.float32)
        tile /= 10_000
        centre = tile[:, 104, 104]
        self.centre_pixels.append(centre.copy() if kit.FIXED else centre)
        top, left = torch.randint(0, 176, (2,)).tolist()
        crop = tile[:, top : top + 32, left : left + 32].copy()
        return crop, index % 10


def collate(samples):
    return [np.stack(field) for field in zip(*samples, strict=True)]


def main():
    torch.manual_seed(0)
    loader = DataLoader(
        Tiles(kit.data("inside_land_cover", write)),
        batch_size=16,
        shuffle=True,
        num_workers=2,
        collate_fn=collate,
        persistent_workers=True,
    )
    model = nn.Sequential(nn.Conv2d(4, 8, 4, 4), nn.ReLU(), nn.Flatten(), nn.Linear(512, 10))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    with kit.timed_loop():
        for _ in range(2):
            for batch in loader:
                crops, covers = map(torch.from_numpy, batch)
                loss = nn.functional.cross_entropy(model(crops), covers)
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                kit.gpu_step(85)


if __name__ == "__main__":
    main()
