"""Sort product listings into categories by the words of their titles."""

import kit
import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

TRUTH = {
    "cause": None,
    "where": [],
    "fix": "Keep the listings in NumPy arrays, whose pages the workers only read.",
    "finding": "memory_growth",
}
LISTINGS, WORDS, VOCABULARY = 400_000, 12, 20_000


def write(folder):
    rng = np.random.default_rng(0)
    np.save(folder / "titles.npy", rng.integers(0, VOCABULARY, (LISTINGS, WORDS), np.int32))
    np.save(folder / "categories.npy", rng.integers(0, 30, LISTINGS))


class Listings(Dataset):
    def __init__(self, folder):
        titles = np.load(folder / "titles.npy")
        categories = np.load(folder / "categories.npy")
        if kit.FIXED:
            self.records = np.empty(LISTINGS, [("title", "i4", WORDS), ("category", "i8")])
            self.records["title"], self.records["category"] = titles, categories
        else:
            self.records = [
                {"title": title.tolist(), "category": int(category)}
                for title, category in zip(titles, categories, strict=True)
            ]

    def __len__(self):
        return len(self.records)

    def __getitem__(self, index):
        record = self.records[index]
        return np.array(record["title"], dtype=np.int64), int(record["category"])


def collate(samples):
    titles, categories = zip(*samples, strict=True)
    return np.stack(titles), np.array(categories)


def main():
    torch.manual_seed(0)
    dataset = Listings(kit.data("inside_product_categories", write))
    loader = DataLoader(
        dataset,
        batch_size=1024,
        sampler=torch.randperm(LISTINGS)[: 40 * 1024].tolist(),
        num_workers=2,
        persistent_workers=True,
        collate_fn=collate,
    )
    model = nn.Sequential(nn.EmbeddingBag(VOCABULARY, 16), nn.Linear(16, 30))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    with kit.timed_loop():
        for _ in range(1):
            for batch in loader:
                titles, categories = map(torch.from_numpy, batch)
                loss = nn.functional.cross_entropy(model(titles), categories)
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                kit.gpu_step(68)


if __name__ == "__main__":
    main()
