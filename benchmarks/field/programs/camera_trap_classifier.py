"""Classify animal species in camera-trap photos."""

import kit

# isort: split
import numpy as np
import torch
from PIL import Image, ImageOps
from torch import nn
from torch.utils.data import DataLoader, Dataset

TRUTH = {
    "cause": "stage",
    "where": ["CameraTrapPhotos", "load_photo"],
    "fix": "Let the JPEG decoder scale down with Image.draft instead of decoding at full size.",
}
SIZE = 96
EPOCHS = 2


def write(folder):
    rng = np.random.default_rng(0)
    for i in range(45):
        scene = Image.fromarray(rng.integers(0, 256, (24, 32, 3), dtype=np.uint8))
        scene.resize((1600, 1200), Image.Resampling.BICUBIC).save(folder / f"{i % 8}_{i}.jpg")


def load_photo(path):
    with Image.open(path) as image:
        if kit.FIXED:
            image.draft("RGB", (SIZE, SIZE))
        return ImageOps.fit(image.convert("RGB"), (SIZE, SIZE), Image.Resampling.LANCZOS)


class CameraTrapPhotos(Dataset):
    def __init__(self, root):
        self.paths = sorted(root.glob("*.jpg"))

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        path = self.paths[index]
        image = load_photo(path)
        if torch.rand(()) < 0.5:
            image = ImageOps.mirror(image)
        pixels = torch.from_numpy(np.array(image)).permute(2, 0, 1) / 255
        return pixels, int(path.stem.split("_")[0])


def main():
    torch.manual_seed(0)
    photos = CameraTrapPhotos(kit.data("camera_trap", write))
    loader = DataLoader(photos, batch_size=3, shuffle=True)
    model = nn.Sequential(
        nn.Conv2d(3, 16, 5, stride=2),
        nn.ReLU(),
        nn.Conv2d(16, 32, 3, stride=2),
        nn.ReLU(),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(32, 8),
    )
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    with kit.timed_loop():
        for epoch in range(EPOCHS):
            for images, labels in loader:
                loss = nn.functional.cross_entropy(model(images), labels)
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
            print(f"epoch {epoch}: loss {loss.item():.3f}")


if __name__ == "__main__":
    main()
