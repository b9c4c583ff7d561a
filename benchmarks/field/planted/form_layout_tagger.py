"""Tag the words of scanned forms, with each page's OCR result carried along in the batch."""

import kit

# isort: split
import dataclasses
import gc
import json
import random

import torch
from torch.utils.data import DataLoader, Dataset

TRUTH = {
    "cause": "transfer",
    "where": [],
    "fix": "Send page numbers in the batch instead of each page's word objects, which are pickled.",
}
PAGES = 256
WORDS = 512
EPOCHS = 2


@dataclasses.dataclass
class Word:
    text: str
    token: int
    box: list
    confidence: float


def write(folder):
    rng = random.Random(0)
    with open(folder / "pages.jsonl", "w") as file:
        for _ in range(PAGES):
            tokens = rng.choices(range(5000), k=WORDS)
            words = [[f"w{t}", t, rng.choices(range(1000), k=4), rng.random()] for t in tokens]
            print(json.dumps(words), file=file)


class Forms(Dataset):
    def __init__(self, path):
        with open(path) as file:
            self.pages = [[Word(*word) for word in json.loads(line)] for line in file]
        self.tokens = torch.tensor([[word.token for word in page] for page in self.pages])
        self.boxes = torch.tensor([[word.box for word in page] for page in self.pages])

    def __len__(self):
        return len(self.pages)

    def __getitem__(self, index):
        return self.tokens[index], self.boxes[index], index if kit.FIXED else self.pages[index]


def collate(samples):
    tokens, boxes, pages = zip(*samples, strict=True)
    return {"input_ids": torch.stack(tokens), "bbox": torch.stack(boxes), "pages": pages}


def main():
    torch.manual_seed(0)
    forms = Forms(kit.data("forms", write) / "pages.jsonl")
    gc.freeze()  # keeps the workers from copying the pages
    loader = DataLoader(
        forms,
        batch_size=16,
        shuffle=True,
        num_workers=2,
        persistent_workers=True,
        collate_fn=collate,
    )
    with kit.timed_loop():
        for _ in range(EPOCHS):
            for _batch in loader:
                kit.gpu_step(12)


if __name__ == "__main__":
    main()
