"""Predict customer churn from a table of account features."""

import kit

# isort: split
import numpy as np
import pandas as pd
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

TRUTH = {
    "cause": "stage",
    "where": ["ChurnTable"],
    "fix": "Convert the columns to arrays once instead of calling iloc for every row.",
}
FEATURES = [f"usage_{i}" for i in range(24)]
EPOCHS = 2


def write(folder):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(3200, len(FEATURES))), columns=FEATURES)
    frame["plan"] = rng.choice(["basic", "family", "business"], len(frame))
    frame["churned"] = (frame["usage_0"] + rng.normal(size=len(frame)) < -1).astype(int)
    frame.to_csv(folder / "accounts.csv", index=False)


class ChurnTable(Dataset):
    def __init__(self, frame):
        self.frame = frame
        if kit.FIXED:
            self.features = frame[FEATURES].to_numpy(np.float32)
            self.labels = frame["churned"].to_numpy(np.float32)

    def __len__(self):
        return len(self.frame)

    def __getitem__(self, index):
        if kit.FIXED:
            return torch.tensor(self.features[index]), self.labels[index]
        row = self.frame.iloc[index]
        return torch.tensor(row[FEATURES].to_numpy(np.float32)), np.float32(row["churned"])


def main():
    torch.manual_seed(0)
    frame = pd.read_csv(kit.data("churn", write) / "accounts.csv")
    loader = DataLoader(ChurnTable(frame), batch_size=128, shuffle=True, num_workers=1)
    model = nn.Sequential(
        nn.Linear(len(FEATURES), 512), nn.ReLU(), nn.Linear(512, 512), nn.ReLU(), nn.Linear(512, 1)
    )
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
    criterion = nn.BCEWithLogitsLoss()
    with kit.timed_loop():
        for epoch in range(EPOCHS):
            total = 0.0
            for features, labels in loader:
                loss = criterion(model(features).squeeze(1), labels)
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                total += loss.item()
            print(f"epoch {epoch}: loss {total / len(loader):.3f}")


if __name__ == "__main__":
    main()
