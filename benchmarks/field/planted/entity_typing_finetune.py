"""Fine-tunes an entity typer on a small labelled set, validating after every epoch."""

import kit

# isort: split
import functools
import json
import random

import torch
from torch.utils.data import DataLoader, Dataset, random_split

TRUTH = {
    "cause": "startup",
    "where": [],
    "fix": "Keeps the workers between epochs, so that each loads the alias table only once.",
}
ALIASES, MENTIONS, EPOCHS = 150_000, 192, 5


def write(folder):
    rng = random.Random(0)
    table = {f"alias {i}": rng.randrange(50_000) for i in range(ALIASES)}
    (folder / "aliases.json").write_text(json.dumps(table))
    mentions = [
        {
            "surface": f"Alias {rng.randrange(ALIASES)}",
            "context": rng.choices(range(30_000), k=64),
            "type": rng.randrange(9),
        }
        for _ in range(MENTIONS)
    ]
    (folder / "mentions.json").write_text(json.dumps(mentions))


@functools.cache
def alias_table(root):
    return json.loads((root / "aliases.json").read_text())


def init_worker(root, worker_id):
    random.seed(torch.initial_seed())
    alias_table(root)


class Mentions(Dataset):
    def __init__(self, root):
        self.root = root
        self.rows = json.loads((root / "mentions.json").read_text())

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, i):
        row = self.rows[i]
        entity = alias_table(self.root)[row["surface"].lower()]
        return torch.tensor(row["context"]), entity, row["type"]


def make_loader(split, root, shuffle):
    return DataLoader(
        split,
        batch_size=16,
        shuffle=shuffle,
        num_workers=2,
        worker_init_fn=functools.partial(init_worker, root),
        persistent_workers=kit.FIXED,
    )


if __name__ == "__main__":
    torch.manual_seed(0)
    root = kit.data("unseen-mentions", write)
    train, val = random_split(Mentions(root), [160, 32])
    train_loader, val_loader = make_loader(train, root, True), make_loader(val, root, False)
    with kit.timed_loop():
        for _epoch in range(EPOCHS):
            for _batch in train_loader:
                kit.gpu_step(14)
            for _batch in val_loader:
                kit.gpu_step(5)
