"""Grade diabetic retinopathy from fundus photographs."""

import kit

# isort: split
import cv2
import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

TRUTH = {
    "cause": "stage",
    "where": ["EvenLighting"],
    "fix": "Estimate the background with a stack blur, not a wide Gaussian kernel.",
    "line": "cv2.GaussianBlur(",
}
cv2.setNumThreads(1)


class RandomFlip:
    def __call__(self, image):
        return cv2.flip(image, 1) if torch.rand(()) < 0.5 else image


class EvenLighting:
    def __call__(self, image):
        if kit.FIXED:
            background = cv2.stackBlur(image, (97, 97))
        else:
            background = cv2.GaussianBlur(image, (0, 0), 20)
        return cv2.addWeighted(image, 4, background, -4, 128)


class ToTensor:
    def __call__(self, image):
        small = cv2.resize(image, (64, 64), interpolation=cv2.INTER_AREA)
        return torch.from_numpy(small).permute(2, 0, 1) / 255


class Compose:
    def __init__(self, transforms):
        self.transforms = transforms

    def __call__(self, image):
        for transform in self.transforms:
            image = transform(image)
        return image


class Fundus(Dataset):
    def __init__(self, transform):
        self.images = np.random.default_rng(0).integers(0, 256, (120, 256, 256, 3), np.uint8)
        self.transform = transform

    def __len__(self):
        return len(self.images)

    def __getitem__(self, index):
        return self.transform(self.images[index]), index % 5


def main():
    dataset = Fundus(Compose([RandomFlip(), EvenLighting(), ToTensor()]))
    loader = DataLoader(dataset, batch_size=8, shuffle=True, num_workers=2, persistent_workers=True)
    model = nn.Sequential(nn.Conv2d(3, 8, 8, 8), nn.ReLU(), nn.Flatten(), nn.Linear(512, 5))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    with kit.timed_loop():
        for _ in range(2):
            for images, grades in loader:
                loss = nn.functional.cross_entropy(model(images), grades)
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                kit.gpu_step(6)


if __name__ == "__main__":
    main()
