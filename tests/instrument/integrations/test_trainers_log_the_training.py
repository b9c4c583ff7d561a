"""The callbacks log at the trainer's own steps, and never for the validation loader."""

import logging
import time

import lightning
import pytest
import torch
import transformers
from torch.utils.data import DataLoader

import instrument

pytestmark = pytest.mark.filterwarnings("ignore")


class Training(torch.utils.data.Dataset):
    def __init__(self, size):
        self.size = size

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return {"x": float(index)}


class Validation(Training):
    def __getitem__(self, index):
        time.sleep(0.005)
        return {"x": float(index)}


class Model(lightning.LightningModule):
    def __init__(self, optimizers=1):
        super().__init__()
        self.weights = torch.nn.ParameterList(torch.ones(1) for _ in range(optimizers))
        self.automatic_optimization = optimizers == 1

    def forward(self, x):
        return {"loss": (self.weights[0] * x).mean().float()}

    def training_step(self, batch):
        for optimizer in () if self.automatic_optimization else self.optimizers():
            optimizer.step()
        self.log("loss", 1.0)
        return self(**batch)

    def validation_step(self, batch):
        return None

    def configure_optimizers(self):
        return [torch.optim.SGD([each], 0) for each in self.weights]


class Points(lightning.pytorch.loggers.Logger):
    name, version = "points", 0

    def __init__(self):
        super().__init__()
        self.theirs, self.ours = [], []

    def log_hyperparams(self, *args, **kwargs):
        pass

    def log_metrics(self, metrics, step=None):
        if "loss" in metrics:
            self.theirs.append(step)
        elif "pipespan/steps" in metrics:
            self.ours.append((step, metrics["pipespan/steps"]))


@pytest.mark.parametrize(
    ("optimizers", "options", "points"),
    [
        (1, {}, [(3, 4), (7, 4), (11, 4), (15, 4)]),
        (2, {}, [(3, 4), (7, 4), (11, 4), (15, 4)]),
        (1, {"accumulate_grad_batches": 2}, [(3, 8), (7, 8)]),
        (1, {"val_check_interval": 3, "limit_train_batches": 5}, [(3, 4), (7, 4), (9, 2)]),
        (1, {"reload_dataloaders_every_n_epochs": 1}, [(3, 4), (7, 4), (11, 4), (15, 4)]),
    ],
)
def test_lightning(tmp_path, optimizers, options, points):
    model = Model(optimizers)
    model.train_dataloader = lambda: DataLoader(Training(8))
    model.val_dataloader = lambda: DataLoader(Validation(11))
    lightning.Trainer(
        accelerator="cpu",
        max_epochs=2,
        log_every_n_steps=4,
        logger=(logger := Points()),
        callbacks=[instrument.LightningCallback()],
        default_root_dir=tmp_path,
        **dict.fromkeys(["enable_checkpointing", "enable_progress_bar"], False),
        **options,
    ).fit(model)
    assert logger.ours == points
    assert logger.theirs == [step for step, _ in points if step % 4 == 3]


def test_transformers(tmp_path):
    settings = transformers.TrainingArguments(
        str(tmp_path),
        per_device_train_batch_size=1,
        per_device_eval_batch_size=1,
        num_train_epochs=2,
        use_cpu=True,
        logging_steps=4,
        eval_strategy="epoch",
        report_to=[],
        save_strategy="no",
        disable_tqdm=True,
    )
    trainer = transformers.Trainer(
        Model(),
        settings,
        train_dataset=Training(8),
        eval_dataset=Validation(11),
        callbacks=[instrument.TrainerCallback()],
    )
    trainer.train()
    ours = [each for each in trainer.state.log_history if "pipespan/steps" in each]
    assert [each["step"] for each in ours] == [4, 8, 12, 16]
    assert sum(each["pipespan/steps"] for each in ours) == 16
    assert not any("pipespan/stage/Validation" in each for each in ours)


def test_wrong_data_is_logged_once_while_the_job_runs(monkeypatch):
    class Reseeding(Model):
        def on_train_epoch_end(self):
            generator.manual_seed(0)

    def note(text, *args):
        logged.append((trainer.current_epoch, text % args))

    logged, callback = [], instrument.LightningCallback()
    monkeypatch.setattr(logging.getLogger("lightning.pytorch"), "warning", note)
    quiet = {"enable_checkpointing": False, "enable_progress_bar": False, "logger": False}
    trainer = lightning.Trainer(accelerator="cpu", max_epochs=5, callbacks=[callback], **quiet)
    generator = torch.Generator()
    sampler = torch.utils.data.RandomSampler(range(24), generator=generator.manual_seed(0))
    trainer.fit(Reseeding(), DataLoader(Training(24), 2, sampler=sampler))
    ((epoch, text),) = logged
    assert epoch == 1 and text.startswith("pipespan found wrong data (same_order): Sampler(")
