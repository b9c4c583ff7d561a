"""Train an entity linker whose workers each load the alias table when they start."""

import kit

# isort: split
import functools
import json
import random

import torch
from torch.utils.data import DataLoader, Dataset

TRUTH = {
    "cause": "startup",
    "where": [],
    "fix": "Keep the workers between epochs, so that each loads the alias table only once.",
}
ALIASES = 85_000
EPOCHS = 5


def write(folder):
    rng = random.Random(0)
    aliases = {f"alias {i}": rng.choices(range(50_000), k=8) for i in range(ALIASES)}
    mentions = [
        {"alias": f"alias {rng.randrange(ALIASES)}", "context": rng.choices(range(8000), k=48)}
        for _ in range(320)
    ]
    (folder / "aliases.json").write_text(json.dumps(aliases))
    (folder / "mentions.json").write_text(json.dumps(mentions))


class Mentions(Dataset):
    def __init__(self, root):
        self.root = root
        self.mentions = json.loads((root / "mentions.json").read_text())

    @functools.cached_property
    def aliases(self):
        return json.loads((self.root / "aliases.json").read_text())

    def __len__(self):
        return len(self.mentions)

    def __getitem__(self, index):
        mention = self.mentions[index]
        return torch.tensor(mention["context"]), torch.tensor(self.aliases[mention["alias"]])


def load_aliases(worker_id):
    if not torch.utils.data.get_worker_info().dataset.aliases:
        raise ValueError("the alias table is empty")


def main():
    torch.manual_seed(0)
    loader = DataLoader(
        Mentions(kit.data("entity_linking", write)),
        batch_size=32,
        shuffle=True,
        num_workers=2,
        worker_init_fn=load_aliases,
        persistent_workers=kit.FIXED,
    )
    with kit.timed_loop():
        for _ in range(EPOCHS):
            for _contexts, _candidates in loader:
                kit.gpu_step(10)


if __name__ == "__main__":
    main()
