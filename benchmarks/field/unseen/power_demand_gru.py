"""Forecasts hourly power demand with a GRU, saving a resumable checkpoint as it goes."""

import kit

# isort: split
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from torch import nn
from torch.utils.data import Dataset
from torchdata.stateful_dataloader import StatefulDataLoader

TRUTH = {"cause": None, "where": [], "fix": None}
HOURS, PAST, AHEAD = 2800, 96, 24


def write(folder):
    rng = np.random.default_rng(0)
    angle = np.arange(HOURS) * 2 * np.pi / 24
    table = {
        "demand": 50 + 10 * np.sin(angle) + rng.normal(size=HOURS),
        "temperature": 12 + 5 * np.cos(angle) + rng.normal(size=HOURS),
        "wind": rng.gamma(2, 2, HOURS),
    }
    pd.DataFrame(table).to_csv(folder / "grid.csv", index=False)


class Windows(Dataset):
    def __init__(self, table, stride=4):
        self.values = torch.tensor(((table - table.mean()) / table.std()).to_numpy("float32"))
        self.starts = range(0, len(table) - PAST - AHEAD, stride)

    def __len__(self):
        return len(self.starts)

    def __getitem__(self, i):
        now = self.starts[i] + PAST
        return self.values[now - PAST : now], self.values[now : now + AHEAD, 0]


class Forecaster(nn.Module):
    def __init__(self):
        super().__init__()
        self.gru = nn.GRU(3, 128, num_layers=2, batch_first=True)
        self.head = nn.Linear(128, AHEAD)

    def forward(self, x):
        return self.head(self.gru(x)[0][:, -1])


if __name__ == "__main__":
    torch.manual_seed(0)
    windows = Windows(pd.read_csv(kit.data("unseen-demand", write) / "grid.csv"))
    loader = StatefulDataLoader(windows, batch_size=16, shuffle=True, num_workers=0)
    model = Forecaster()
    opt = torch.optim.AdamW(model.parameters())
    with tempfile.TemporaryDirectory() as out, kit.timed_loop():
        for step, (past, future) in enumerate(loader, 1):
            opt.zero_grad()
            nn.functional.huber_loss(model(past), future).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            opt.step()
            if step % 10 == 0:
                state = {"model": model.state_dict(), "loader": loader.state_dict()}
                torch.save(state, Path(out, "last.pt"))
