"""Fine-tune on a small set of leaf photos, with workers started by spawn."""

import kit

# isort: split
import numpy as np
import torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset

TRUTH = {
    "cause": "startup",
    "where": [],
    "fix": "Fork the workers instead of spawning them, so that they need not import torch again.",
}
EPOCHS = 1


def write(folder):
    rng = np.random.default_rng(0)
    for i in range(160):
        leaf = Image.fromarray(rng.integers(0, 256, (8, 8, 3), dtype=np.uint8))
        leaf.resize((80, 80), Image.Resampling.BILINEAR).save(folder / f"{i % 4}_{i}.jpg")


class Leaves(Dataset):
    def __init__(self, root):
        self.paths = sorted(root.glob("*.jpg"))

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        path = self.paths[index]
        left, top = torch.randint(16, (2,)).tolist()
        with Image.open(path) as image:
            crop = np.array(image.crop((left, top, left + 64, top + 64)))
        return torch.from_numpy(crop).permute(2, 0, 1) / 255, int(path.stem.split("_")[0])


def main():
    torch.manual_seed(0)
    torch.multiprocessing.set_start_method("fork" if kit.FIXED else "spawn", force=True)
    leaves = Leaves(kit.data("leaves", write))
    loader = DataLoader(leaves, batch_size=4, shuffle=True, num_workers=2)
    with kit.timed_loop():
        for epoch in range(EPOCHS):
            for _images, _labels in loader:
                kit.gpu_step(10)
            print(f"epoch {epoch} done")


if __name__ == "__main__":
    main()
