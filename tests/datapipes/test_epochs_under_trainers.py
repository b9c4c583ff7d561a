"""Lightning and the Trainer count and resume epochs in their own ways."""

import lightning
import pytest
import torch
import transformers
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

from datapipes import IterableWrapper

pytestmark = pytest.mark.filterwarnings("ignore")


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight, self.seen = torch.nn.Parameter(torch.ones(1)), []

    def forward(self, x):
        self.seen += map(int, x)
        return {"loss": self.weight.sum()}

    def training_step(self, batch):
        return self(batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0)


def fit(loader, folder, epochs, checkpoint=None, **saving):
    saver = lightning.pytorch.callbacks.ModelCheckpoint(folder, "{step}", save_top_k=-1, **saving)
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = lightning.Trainer(accelerator="cpu", max_epochs=epochs, callbacks=saver, **quiet)
    trainer.fit(model := Model(), loader, ckpt_path=checkpoint)
    return model.seen


def test_lightning_gets_the_last_batch_of_every_worker(tmp_path):
    batches = IterableWrapper(range(100)).sharding_filter().batch(8)
    assert sorted(fit(DataLoader(batches, None, num_workers=4), tmp_path, 1)) == list(range(100))


def test_a_cache_fills_under_lightning(tmp_path):
    calls = []
    pipe = IterableWrapper(range(64)).map(lambda n: calls.append(n) or n).in_memory_cache()
    assert fit(DataLoader(pipe, 8), tmp_path, 3) == 3 * calls == 3 * list(range(64))


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(
    ("kind", "step", "saving"),
    [
        (DataLoader, 4, {}),
        (StatefulDataLoader, 4, {}),
        (StatefulDataLoader, 6, {"every_n_train_steps": 2}),
    ],
)
def test_lightning_goes_on_from_a_checkpoint(kind, step, saving, workers, tmp_path):
    def loader():
        pipe = IterableWrapper(range(16)).shuffle(seed=0).sharding_filter()
        return kind(pipe, 4, num_workers=workers)

    unbroken = fit(loader(), tmp_path, 3, **saving)
    assert unbroken[:16] != unbroken[16:32]
    assert fit(loader(), tmp_path / "on", 3, tmp_path / f"step={step}.ckpt") == unbroken[4 * step :]


@pytest.mark.parametrize("workers", [0, 2])
def test_the_trainer_resumes_an_unseeded_shuffle(workers, tmp_path):
    def train(checkpoint=None):
        settings = transformers.TrainingArguments(
            tmp_path,
            per_device_train_batch_size=4,
            max_steps=14,
            save_steps=8,
            dataloader_num_workers=workers,
            use_cpu=True,
            report_to=[],
            disable_tqdm=True,
        )
        rows = IterableWrapper(range(24)).shuffle().sharding_filter().map(lambda n: {"x": n})
        transformers.Trainer(model := Model(), settings, train_dataset=rows).train(checkpoint)
        return model.seen

    unbroken = train()
    assert sorted(unbroken[24:48]) == list(range(24)) and unbroken[:24] != unbroken[24:48]
    assert train(str(tmp_path / "checkpoint-8")) == unbroken[32:]
