"""Train a product detector on shelf photos, with a dict of targets for each image."""

import kit

# isort: split
import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

TRUTH = {
    "cause": "transfer",
    "where": [],
    "fix": "Send a few concatenated tensors for each batch instead of six small ones per image.",
}
IMAGES = 832
EPOCHS = 1


def write(folder):
    rng = np.random.default_rng(0)
    corners = rng.uniform(0, 32, (IMAGES, 20, 2)).astype(np.float32)
    np.savez(
        folder / "shelves.npz",
        images=rng.integers(0, 256, (IMAGES, 3, 48, 48), dtype=np.uint8),
        boxes=np.concatenate([corners, corners + 12], axis=2),
        labels=rng.integers(1, 50, (IMAGES, 20)),
        counts=rng.integers(1, 21, IMAGES),
    )


class Shelves(Dataset):
    def __init__(self, path):
        self.arrays = dict(np.load(path))

    def __len__(self):
        return len(self.arrays["images"])

    def __getitem__(self, index):
        count = self.arrays["counts"][index]
        boxes = self.arrays["boxes"][index, :count]
        target = {
            "boxes": torch.tensor(boxes),
            "labels": torch.tensor(self.arrays["labels"][index, :count]),
            "area": torch.tensor((boxes[:, 2:] - boxes[:, :2]).prod(axis=1)),
            "iscrowd": torch.zeros(count, dtype=torch.uint8),
            "image_id": torch.tensor([index]),
        }
        return torch.tensor(self.arrays["images"][index]), target


def collate(samples):
    images, targets = zip(*samples, strict=True)
    if not kit.FIXED:
        return images, targets
    packed = {key: torch.cat([target[key] for target in targets]) for key in targets[0]}
    packed["counts"] = [len(target["boxes"]) for target in targets]
    return torch.stack(images), packed


def main():
    torch.manual_seed(0)
    shelves = Shelves(kit.data("shelves", write) / "shelves.npz")
    loader = DataLoader(shelves, batch_size=16, shuffle=True, num_workers=2, collate_fn=collate)
    with kit.timed_loop():
        for _ in range(EPOCHS):
            for _images, _targets in loader:
                kit.gpu_step(10)


if __name__ == "__main__":
    main()
