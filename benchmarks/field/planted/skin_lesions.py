"""Classify skin lesions, drawing the rare classes as often as the common one."""

import kit
import numpy as np
import torch
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, Dataset, WeightedRandomSampler

TRUTH = {"cause": None, "where": [], "fix": None}
COUNTS = (280, 12, 5, 3)


def write(folder):
    rng = np.random.default_rng(0)
    for label, count in enumerate(COUNTS):
        for number in range(count):
            pixels = rng.integers(0, 256, (96, 96, 3), np.uint8)
            Image.fromarray(pixels).save(folder / f"{label}_{number}.jpg")


class Lesions(Dataset):
    def __init__(self, folder):
        self.paths = sorted(folder.glob("*.jpg"))
        self.labels = [int(path.name.split("_")[0]) for path in self.paths]

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        with Image.open(self.paths[index]) as image:
            pixels = np.array(image.convert("RGB").resize((48, 48)))
        return torch.from_numpy(pixels).permute(2, 0, 1) / 255, self.labels[index]


def main():
    torch.manual_seed(0)
    dataset = Lesions(kit.data("inside_skin_lesions", write))
    weights = [1 / COUNTS[label] for label in dataset.labels]
    loader = DataLoader(
        dataset,
        batch_size=16,
        sampler=WeightedRandomSampler(weights, num_samples=256, replacement=True),
        num_workers=2,
        persistent_workers=True,
    )
    model = nn.Sequential(nn.Conv2d(3, 8, 6, 6), nn.ReLU(), nn.Flatten(), nn.Linear(512, 4))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    with kit.timed_loop():
        for _ in range(2):
            for images, labels in loader:
                loss = nn.functional.cross_entropy(model(images), labels)
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                kit.gpu_step(82)


if __name__ == "__main__":
    main()
