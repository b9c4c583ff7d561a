"""Detect arrhythmia in ECG strips with Lightning, validating on a hospital's CSV exports."""

import kit

# isort: split
import lightning as L
import numpy as np
import pandas as pd
import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, TensorDataset

TRUTH = {
    "cause": "stage",
    "where": ["HospitalExports"],
    "fix": "Parse only the rows and the lead that validation uses from each CSV file.",
}
LENGTH = 500


def write(folder):
    rng = np.random.default_rng(0)
    np.save(folder / "train.npy", rng.normal(size=(512, 1, LENGTH)).astype(np.float32))
    for i in range(64):
        leads = pd.DataFrame(rng.normal(size=(10_000, 12))).add_prefix("lead_")
        leads.to_csv(folder / f"{i:03}.csv", index=False, float_format="%.3f")


class HospitalExports(Dataset):
    def __init__(self, root):
        self.paths = sorted(root.glob("*.csv"))

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        options = {"usecols": ["lead_1"], "nrows": LENGTH} if kit.FIXED else {}
        strip = pd.read_csv(self.paths[index], **options)["lead_1"].to_numpy(np.float32)
        return torch.tensor(strip[:LENGTH])[None], index % 2


class RhythmNet(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.features = nn.Sequential(
            nn.Conv1d(1, 32, 9, stride=2), nn.ReLU(), nn.Conv1d(32, 64, 9, stride=2), nn.ReLU()
        )
        self.head = nn.Linear(64, 2)

    def forward(self, strips):
        return self.head(self.features(strips).mean(-1))

    def training_step(self, batch, batch_idx):
        strips, labels = batch
        return nn.functional.cross_entropy(self(strips), labels)

    def validation_step(self, batch, batch_idx):
        strips, labels = batch
        self.log("val_acc", (self(strips).argmax(1) == labels).float().mean())

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), lr=1e-3)


def main():
    torch.manual_seed(0)
    root = kit.data("ecg", write)
    strips = torch.from_numpy(np.load(root / "train.npy"))
    train = TensorDataset(strips, torch.arange(len(strips)) % 2)
    train_loader = DataLoader(train, batch_size=16, shuffle=True)
    val_loader = DataLoader(HospitalExports(root), batch_size=4)
    trainer = L.Trainer(
        max_epochs=5,
        accelerator="cpu",
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        num_sanity_val_steps=0,
    )
    with kit.timed_loop():
        trainer.fit(RhythmNet(), train_loader, val_loader)


if __name__ == "__main__":
    main()
