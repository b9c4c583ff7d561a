"""Segment organs in CT slices. Each worker keeps the volumes that it has read."""

import kit
import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

TRUTH = {"cause": None, "where": [], "fix": None}
SCANS, SLICES, SIZE, PATCHES = 24, 28, 256, 4


def write(folder):
    rng = np.random.default_rng(0)
    for scan in range(SCANS):
        volume = rng.integers(-1000, 1000, (SLICES, SIZE, SIZE), np.int16)
        np.save(folder / f"scan{scan}.npy", volume)


class Slices(Dataset):
    def __init__(self, folder):
        self.folder = folder
        self.volumes = {}

    def __len__(self):
        return SCANS * PATCHES

    def volume(self, scan):
        if scan not in self.volumes:
            self.volumes[scan] = np.load(self.folder / f"scan{scan}.npy").astype(np.float32)
        return self.volumes[scan]

    def __getitem__(self, index):
        scan, depth = index // PATCHES, int(torch.randint(SLICES, ()))
        top, left = torch.randint(0, SIZE - 32, (2,)).tolist()
        patch = self.volume(scan)[None, depth, top : top + 32, left : left + 32]
        image = patch.clip(-200, 400) / 400
        return image, (image > 0.3).astype(np.float32)


def collate(samples):
    return [np.stack(field) for field in zip(*samples, strict=True)]


def main():
    torch.manual_seed(0)
    loader = DataLoader(
        Slices(kit.data("inside_organ_segmentation", write)),
        batch_size=12,
        num_workers=2,
        collate_fn=collate,
        persistent_workers=True,
    )
    model = nn.Sequential(nn.Conv2d(1, 4, 3, padding=1), nn.ReLU(), nn.Conv2d(4, 1, 1))
    criterion = nn.BCEWithLogitsLoss()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    with kit.timed_loop():
        for _ in range(4):
            for batch in loader:
                images, masks = map(torch.from_numpy, batch)
                loss = criterion(model(images), masks)
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                kit.gpu_step(85)


if __name__ == "__main__":
    main()
