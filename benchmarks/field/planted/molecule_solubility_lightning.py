"""Fit a solubility model to a few hundred molecular fingerprints for many short epochs."""

import kit

# isort: split
import lightning as L
import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

TRUTH = {
    "cause": "startup",
    "where": [],
    "fix": "Keep the workers between epochs with persistent_workers=True.",
}
BITS = 1024
EPOCHS = 19


def write(folder):
    rng = np.random.default_rng(0)
    bits = (rng.random((256, BITS)) < 0.05).astype(np.float32)
    np.savez(folder / "assay.npz", bits=bits, log_s=bits @ rng.normal(0, 0.2, BITS))


class Assay(L.LightningDataModule):
    def __init__(self, path):
        super().__init__()
        with np.load(path) as file:
            bits, log_s = torch.tensor(file["bits"]), torch.tensor(file["log_s"]).float()
        self.molecules = TensorDataset(bits, log_s)

    def train_dataloader(self):
        return DataLoader(
            self.molecules, batch_size=64, shuffle=True, num_workers=4, persistent_workers=kit.FIXED
        )


class SolubilityNet(L.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(BITS, 64), nn.ReLU(), nn.Dropout(0.2), nn.Linear(64, 1))

    def training_step(self, batch, batch_idx):
        bits, log_s = batch
        return nn.functional.mse_loss(self.net(bits).squeeze(1), log_s)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=1e-3)


def main():
    torch.manual_seed(0)
    assay = Assay(kit.data("solubility", write) / "assay.npz")
    trainer = L.Trainer(
        max_epochs=EPOCHS,
        accelerator="cpu",
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    with kit.timed_loop():
        trainer.fit(SolubilityNet(), datamodule=assay)


if __name__ == "__main__":
    main()
