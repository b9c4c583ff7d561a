"""Trains matrix factorisation with a pairwise ranking loss on ratings kept in SQLite."""

import kit

# isort: split
import sqlite3

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

TRUTH = {
    "cause": "wrapped",
    "where": ["with_negatives", "watched_by"],
    "fix": "Indexes the ratings by user, so that finding a user's films does not scan the table.",
}
USERS, FILMS, RATINGS, BATCH, STEPS = 1500, 2000, 30_000, 32, 60


def write(folder):
    rows = np.random.default_rng(0).integers(0, (USERS, FILMS), (RATINGS, 2)).tolist()
    for name in ("ratings.db", "ratings_indexed.db"):
        db = sqlite3.connect(folder / name)
        db.execute("CREATE TABLE ratings (user INTEGER, film INTEGER)")
        db.executemany("INSERT INTO ratings VALUES (?, ?)", rows)
        if "indexed" in name:
            db.execute("CREATE INDEX by_user ON ratings (user, film)")
        db.commit()
        db.close()


def watched_by(db, user):
    return {film for (film,) in db.execute("SELECT film FROM ratings WHERE user = ?", (user,))}


def with_negatives(batches, db):
    rng = np.random.default_rng(0)
    for users, liked in batches:
        negatives = []
        for user in users.tolist():
            watched = watched_by(db, user)
            while (film := int(rng.integers(FILMS))) in watched:
                pass
            negatives.append(film)
        yield users, liked, torch.tensor(negatives)


def on_device(batches, device):
    for batch in batches:
        yield [t.to(device) for t in batch]


class Factors(nn.Module):
    def __init__(self):
        super().__init__()
        self.users, self.films = nn.Embedding(USERS, 64), nn.Embedding(FILMS, 64)

    def forward(self, users, liked, other):
        margin = (self.users(users) * (self.films(liked) - self.films(other))).sum(1)
        return -nn.functional.logsigmoid(margin).mean()


def main():
    torch.manual_seed(0)
    root = kit.data("unseen-ratings", write)
    db = sqlite3.connect(root / ("ratings_indexed.db" if kit.FIXED else "ratings.db"))
    latest = db.execute("SELECT * FROM ratings ORDER BY rowid DESC LIMIT ?", (BATCH * STEPS,))
    pairs = TensorDataset(*torch.tensor(latest.fetchall()).T)
    loader = DataLoader(pairs, batch_size=BATCH, shuffle=True)
    model = Factors()
    opt = torch.optim.Adam(model.parameters(), lr=0.01)
    with kit.timed_loop():
        for batch in on_device(with_negatives(loader, db), "cpu"):
            opt.zero_grad()
            model(*batch).backward()
            opt.step()


if __name__ == "__main__":
    main()
