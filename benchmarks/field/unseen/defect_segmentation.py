"""Trains a surface-defect segmenter for a fixed number of steps, with a device prefetcher."""

import kit

# isort: split
import cv2
import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

TRUTH = {
    "cause": "wrapped",
    "where": ["Prefetcher", "preload", "stretch"],
    "fix": "Takes the contrast limits from a grid of pixels, instead of sorting whole images.",
}
TILES, SIZE, STEPS = 480, 160, 56
cv2.setNumThreads(0)


def write(folder):
    rng = np.random.default_rng(0)
    for i in range(TILES):
        tile = rng.normal(120, 15, (SIZE, SIZE)).clip(0, 255).astype("uint8")
        mask = np.zeros_like(tile)
        cv2.line(mask, rng.integers(0, SIZE, 2).tolist(), rng.integers(0, SIZE, 2).tolist(), 1, 3)
        cv2.imwrite(str(folder / f"{i}.png"), tile // (1 + mask))
        cv2.imwrite(str(folder / f"{i}_mask.png"), mask)


class Tiles(Dataset):
    def __init__(self, root):
        self.root = root

    def __len__(self):
        return TILES

    def __getitem__(self, i):
        tile = cv2.imread(str(self.root / f"{i}.png"), cv2.IMREAD_GRAYSCALE)
        mask = cv2.imread(str(self.root / f"{i}_mask.png"), cv2.IMREAD_GRAYSCALE)
        turns = np.random.randint(4)
        return np.rot90(tile, turns).copy(), np.rot90(mask, turns).copy()


def stretch(tiles):
    pixels = (tiles[:, ::4, ::4] if kit.FIXED else tiles).flatten(1)
    low = pixels.quantile(0.01, dim=1)[:, None, None]
    high = pixels.quantile(0.99, dim=1)[:, None, None]
    return ((tiles - low) / (high - low)).clamp(0, 1)


class Prefetcher:
    def __init__(self, loader, device):
        self.loader, self.device = loader, device
        self.batches = iter(loader)
        self.preload()

    def preload(self):
        try:
            tiles, masks = next(self.batches)
        except StopIteration:
            self.batches = iter(self.loader)
            tiles, masks = next(self.batches)
        tiles = tiles.to(self.device, non_blocking=True).float()
        self.ready = stretch(tiles)[:, None], masks.to(self.device, non_blocking=True)

    def __iter__(self):
        return self

    def __next__(self):
        batch = self.ready
        self.preload()
        return batch


if __name__ == "__main__":
    torch.manual_seed(0)
    tiles = Tiles(kit.data("unseen-defects", write))
    loader = DataLoader(tiles, batch_size=8, shuffle=True, num_workers=2, drop_last=True)
    with kit.timed_loop():
        for step, (_images, masks) in enumerate(Prefetcher(loader, "cpu"), 1):
            kit.gpu_step(18)
            if step == STEPS:
                print(f"defect share {masks.float().mean():.3f}")
                break
