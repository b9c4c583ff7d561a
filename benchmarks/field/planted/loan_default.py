"""Predict loan defaults from a table that fits in memory."""

import kit
import numpy as np
import pandas as pd
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, default_collate

TRUTH = {
    "cause": "stage",
    "where": ["Loans"],
    "fix": "Fetch each batch with one indexing operation, through __getitems__.",
}
COLUMNS = [f"feature{number}" for number in range(16)]


def write(folder):
    rng = np.random.default_rng(0)
    table = pd.DataFrame(rng.normal(size=(60_000, 16)).round(3), columns=COLUMNS)
    table["defaulted"] = (table["feature0"] + rng.normal(size=len(table)) > 1).astype(int)
    table["weight"] = rng.uniform(0.5, 2, len(table)).round(2)
    table.to_csv(folder / "loans.csv", index=False)


class Loans(Dataset):
    def __init__(self, table):
        self.features = torch.tensor(table[COLUMNS].to_numpy(), dtype=torch.float32)
        self.labels = torch.tensor(table["defaulted"].to_numpy(), dtype=torch.float32)
        self.weights = torch.tensor(table["weight"].to_numpy(), dtype=torch.float32)

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        return self.features[index], self.labels[index], self.weights[index]


class BatchedLoans(Loans):
    def __getitems__(self, indices):
        return self[torch.tensor(indices)]


def main():
    torch.manual_seed(0)
    table = pd.read_csv(kit.data("inside_loan_default", write) / "loans.csv")
    dataset = BatchedLoans(table) if kit.FIXED else Loans(table)
    collate = tuple if kit.FIXED else default_collate
    loader = DataLoader(dataset, batch_size=1024, shuffle=True, collate_fn=collate)
    model = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 1), nn.Flatten(0))
    criterion = nn.functional.binary_cross_entropy_with_logits
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    with kit.timed_loop():
        for _ in range(4):
            for features, labels, weights in loader:
                loss = criterion(model(features), labels, weights)
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()


if __name__ == "__main__":
    main()
