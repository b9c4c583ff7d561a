"""Route support tickets to teams, streaming JSON lines for a set number of steps."""

import itertools
import json
import random
import zlib

import kit
import torch
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

TRUTH = {
    "cause": None,
    "where": [],
    "fix": "Divide the files among the workers.",
    "finding": "duplicates",
}
BUCKETS, STEPS = 4096, 32


def write(folder):
    rng = random.Random(0)
    for number in range(8):
        with open(folder / f"export{number}.jsonl", "w") as file:
            for _ in range(400):
                body = " ".join(f"word{rng.randrange(9000)}" for _ in range(rng.randint(10, 60)))
                print(json.dumps({"body": body, "team": rng.randrange(6)}), file=file)


class Tickets(IterableDataset):
    def __init__(self, folder):
        self.paths = sorted(folder.glob("*.jsonl"))

    def __iter__(self):
        paths = self.paths
        if kit.FIXED and (worker := get_worker_info()):
            paths = paths[worker.id :: worker.num_workers]
        for path in paths:
            with open(path) as file:
                for line in file:
                    ticket = json.loads(line)
                    words = [zlib.crc32(word.encode()) % BUCKETS for word in ticket["body"].split()]
                    yield torch.tensor(words), ticket["team"]


def collate(samples):
    words, teams = zip(*samples, strict=True)
    return {
        "words": nn.utils.rnn.pad_sequence(words, batch_first=True),
        "team": torch.tensor(teams),
    }


def main():
    torch.manual_seed(0)
    dataset = Tickets(kit.data("inside_ticket_routing", write))
    loader = DataLoader(dataset, batch_size=32, num_workers=2, collate_fn=collate)
    model = nn.Sequential(nn.EmbeddingBag(BUCKETS, 16, padding_idx=0), nn.Linear(16, 6))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    with kit.timed_loop():
        for _ in range(1):
            for batch in itertools.islice(loader, STEPS):
                loss = nn.functional.cross_entropy(model(batch["words"]), batch["team"])
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                kit.gpu_step(82)


if __name__ == "__main__":
    main()
