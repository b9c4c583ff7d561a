"""Pretrain an autoencoder on traffic signs with light OpenCV augmentation."""

import kit

# isort: split
import random

import cv2
import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

TRUTH = {"cause": None, "where": [], "fix": None}
SIZE = 48
EPOCHS = 1
cv2.setNumThreads(0)


def write(folder):
    rng = np.random.default_rng(0)
    for i in range(512):
        image = rng.integers(0, 120, (64, 64, 3), dtype=np.uint8)
        cv2.circle(image, (32, 32), 26, (0, 0, 255), 5)
        cv2.putText(image, str(i % 9 + 1), (22, 42), 0, 1, (255, 255, 255), 2)
        cv2.imwrite(str(folder / f"{i % 9}_{i}.jpg"), image)


def augment(image):
    matrix = cv2.getRotationMatrix2D((32, 32), random.uniform(-12, 12), random.uniform(0.9, 1.1))
    image = cv2.warpAffine(image, matrix, (64, 64), borderMode=cv2.BORDER_REFLECT)
    return cv2.convertScaleAbs(cv2.resize(image, (SIZE, SIZE)), alpha=random.uniform(0.7, 1.3))


class Signs(Dataset):
    def __init__(self, root):
        self.paths = sorted(root.glob("*.jpg"))

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        path = self.paths[index]
        image = augment(cv2.cvtColor(cv2.imread(str(path)), cv2.COLOR_BGR2RGB))
        return torch.from_numpy(image).permute(2, 0, 1) / 255


def main():
    torch.manual_seed(0)
    signs = Signs(kit.data("traffic_signs", write))
    loader = DataLoader(signs, batch_size=16, shuffle=True, num_workers=1, persistent_workers=True)
    with kit.timed_loop():
        for _ in range(EPOCHS):
            for _images in loader:
                kit.gpu_step(84)


if __name__ == "__main__":
    main()
