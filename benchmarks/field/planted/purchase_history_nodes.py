"""Train a next-purchase model on customer histories queried from SQLite."""

import kit

# isort: split
import contextlib
import sqlite3

import numpy as np
import torch
import torchdata.nodes as tn
from torch import nn
from torch.utils.data import RandomSampler, default_collate

TRUTH = {
    "cause": "stage",
    "where": ["HistoryLookup"],
    "fix": "Query a copy of the database that has an index on the customer column.",
}
CUSTOMERS = 800
PRODUCTS = 2000
HISTORY = 20


def write(folder):
    rng = np.random.default_rng(0)
    count = 80_000
    customers = rng.integers(CUSTOMERS, size=count).tolist()
    products = rng.integers(PRODUCTS, size=count).tolist()
    rows = list(zip(customers, products, range(count), strict=True))
    for name in ("shop.db", "indexed.db"):
        with contextlib.closing(sqlite3.connect(folder / name)) as db, db:
            db.execute("CREATE TABLE orders (customer INTEGER, product INTEGER, placed INTEGER)")
            db.executemany("INSERT INTO orders VALUES (?, ?, ?)", rows)
            if name == "indexed.db":
                db.execute("CREATE INDEX by_customer ON orders (customer, placed)")


class HistoryLookup:
    def __init__(self, path):
        self.db = sqlite3.connect(path)

    def __call__(self, customer):
        query = "SELECT product FROM orders WHERE customer = ? ORDER BY placed DESC LIMIT ?"
        return [product for (product,) in self.db.execute(query, (customer, HISTORY + 1))]


def to_example(products):
    return torch.tensor(products[1:]), products[0]


def main():
    torch.manual_seed(0)
    path = kit.data("purchases", write) / ("indexed.db" if kit.FIXED else "shop.db")
    node = tn.SamplerWrapper(RandomSampler(range(CUSTOMERS)))
    node = tn.Mapper(node, HistoryLookup(path))
    node = tn.Mapper(node, to_example)
    node = tn.Batcher(node, batch_size=16)
    loader = tn.Loader(tn.Mapper(node, default_collate))
    model = nn.Sequential(nn.EmbeddingBag(PRODUCTS, 128), nn.ReLU(), nn.Linear(128, PRODUCTS))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    with kit.timed_loop():
        for history, target in loader:
            loss = nn.functional.cross_entropy(model(history), target)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
    print(f"final loss {loss.item():.3f}")


if __name__ == "__main__":
    main()
