"""Train a cell segmenter on microscopy tiles with elastic augmentation."""

import kit

# isort: split
import cv2
import numpy as np
import torch
from scipy import ndimage
from torch.utils.data import DataLoader, Dataset

TRUTH = {
    "cause": "stage",
    "where": ["ElasticDeform"],
    "fix": "Enlarge a coarse displacement field instead of blurring full-size noise.",
}
SIZE = 192
TILES = 224
cv2.setNumThreads(0)


def write(folder):
    rng = np.random.default_rng(0)
    masks = np.zeros((TILES, SIZE, SIZE), np.uint8)
    for mask in masks:
        for x, y in rng.integers(SIZE, size=(12, 2)).tolist():
            cv2.circle(mask, (x, y), 10, 1, -1)
    np.save(folder / "masks.npy", masks)
    np.save(folder / "images.npy", masks * 120 + rng.integers(0, 90, masks.shape, dtype=np.uint8))


class ElasticDeform:
    def __init__(self, alpha=300, sigma=20):
        self.alpha, self.sigma = alpha, sigma
        self.y, self.x = np.mgrid[:SIZE, :SIZE].astype(np.float32)

    def field(self):
        if kit.FIXED:
            coarse = torch.randn(5, 5).numpy() * 4
            return cv2.resize(coarse, (SIZE, SIZE), interpolation=cv2.INTER_CUBIC)
        return ndimage.gaussian_filter(torch.randn(SIZE, SIZE).numpy(), self.sigma) * self.alpha

    def __call__(self, image, mask):
        x, y = self.x + self.field(), self.y + self.field()
        return cv2.remap(image, x, y, cv2.INTER_LINEAR), cv2.remap(mask, x, y, cv2.INTER_NEAREST)


class CellTiles(Dataset):
    def __init__(self, root, transform):
        self.images = np.load(root / "images.npy")
        self.masks = np.load(root / "masks.npy")
        self.transform = transform

    def __len__(self):
        return len(self.images)

    def __getitem__(self, index):
        image, mask = self.transform(self.images[index], self.masks[index])
        return torch.from_numpy(image)[None], torch.from_numpy(mask)


def main():
    torch.manual_seed(0)
    tiles = CellTiles(kit.data("cells", write), ElasticDeform())
    loader = DataLoader(tiles, batch_size=8, shuffle=True, num_workers=8, persistent_workers=True)
    with kit.timed_loop():
        for _ in range(2):
            for _images, _masks in loader:
                kit.gpu_step(8)


if __name__ == "__main__":
    main()
