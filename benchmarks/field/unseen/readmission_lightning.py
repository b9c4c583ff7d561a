"""Fits a Lightning model that predicts hospital readmission from each stay's lab results."""

import kit

# isort: split
import lightning as L
import numpy as np
import pandas as pd
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset

TRUTH = {
    "cause": "stage",
    "where": ["Stays", "labs_of"],
    "fix": "Finds each stay's rows once, instead of filtering the whole table for every sample.",
}
STAYS, ROWS, TESTS = 504, 240_000, 24


def write(folder):
    rng = np.random.default_rng(0)
    labs = {
        "stay": [f"S{n:06d}" for n in rng.integers(0, 8000, ROWS)],
        "test": rng.integers(0, TESTS, ROWS),
        "value": rng.lognormal(size=ROWS),
    }
    pd.DataFrame(labs).to_parquet(folder / "labs.parquet")


def summarise(rows):
    counts = np.bincount(rows["test"], minlength=TESTS)
    means = np.bincount(rows["test"], np.log(rows["value"]), TESTS) / counts.clip(1)
    return np.concatenate([means, counts > 0]).astype("float32")


class Stays(Dataset):
    def __init__(self, labs):
        self.labs = labs
        self.ids = labs["stay"].unique()[:STAYS].tolist()
        self.readmitted = torch.rand(STAYS).lt(0.2).float()
        self.rows = labs.groupby("stay").indices if kit.FIXED else None

    def __len__(self):
        return len(self.ids)

    def labs_of(self, stay):
        if self.rows is not None:
            return self.labs.iloc[self.rows[stay]]
        return self.labs[self.labs["stay"] == stay]

    def __getitem__(self, i):
        return summarise(self.labs_of(self.ids[i])), self.readmitted[i]


class Readmission(L.LightningModule):
    def __init__(self, stays):
        super().__init__()
        self.stays = stays
        self.net = nn.Sequential(nn.Linear(2 * TESTS, 256), nn.ReLU(), nn.Linear(256, 1))

    def train_dataloader(self):
        return DataLoader(self.stays, batch_size=24, shuffle=True, num_workers=0)

    def training_step(self, batch, batch_idx):
        x, y = batch
        return nn.functional.binary_cross_entropy_with_logits(self.net(x)[:, 0], y)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


if __name__ == "__main__":
    torch.manual_seed(0)
    model = Readmission(Stays(pd.read_parquet(kit.data("unseen-labs", write) / "labs.parquet")))
    trainer = L.Trainer(
        max_epochs=2,
        accelerator="cpu",
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    with kit.timed_loop():
        trainer.fit(model)
