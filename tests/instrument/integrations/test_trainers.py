"""The callbacks in the real frameworks, with what TensorBoard reads back."""

import json
import re
import time

import pytest
import torch
from launching import TRAINERS_IMPORTS, on_two_ranks
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import instrument

JOB = """
    import json, time
    import lightning, transformers
    from lightning.pytorch.loggers import TensorBoardLogger
    from torch.utils.data import DataLoader
    import instrument.integrations.training

    instrument.integrations.training.PATIENCE_S = 120

    class Photos(torch.utils.data.Dataset):
        def __len__(self):
            return 160

        def __getitem__(self, index):
            time.sleep(0.002)
            return {"x": float(index)}

    class Model(lightning.LightningModule):
        fails = False

        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.ones(1))

        def forward(self, x):
            assert not self.fails
            return {"loss": (self.weight * x).mean().float()}

        def training_step(self, batch):
            return self(**batch)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0)

    def fit(model):
        lightning.Trainer(
            accelerator="cpu", devices=2, strategy="ddp", max_epochs=1, log_every_n_steps=10,
            logger=TensorBoardLogger("lightning", "", ""), enable_checkpointing=False,
            enable_progress_bar=False, callbacks=[callback := instrument.LightningCallback()],
        ).fit(model, DataLoader(Photos(), 2))
        return callback

    os.environ["TENSORBOARD_LOGGING_DIR"] = "transformers"
    settings = transformers.TrainingArguments(
        "out", per_device_train_batch_size=2, num_train_epochs=1, use_cpu=True, logging_steps=10,
        report_to=["tensorboard"], save_strategy="no", ddp_backend="gloo", disable_tqdm=True,
    )
    trainer = transformers.Trainer(
        Model(), settings, train_dataset=Photos(), callbacks=[instrument.TrainerCallback()]
    )
    trainer.train()
    if not RANK:
        print("== Lightning", flush=True)
        with open("history.json", "w") as file:
            json.dump(trainer.state.log_history, file)
    assert fit(Model()).profile.diagnose().steps == 40

    torch.distributed.barrier()
    if not RANK:
        print("== failing", flush=True)
    Model.fails = True
    try:
        fit(Model())
    except AssertionError:
        assert not instrument.writing.registry.active()
    else:
        raise SystemExit("the error was lost")
"""


def test_each_logs_and_prints_one_verdict_on_all_ranks(python, tmp_path):
    output = on_two_ranks(python, tmp_path, JOB, imports=TRAINERS_IMPORTS).stdout
    for part, folder, prefix in zip(
        output.split("== ")[:2], ("transformers", "lightning"), ("train/", ""), strict=True
    ):
        assert part.count("STARVED:") == 1 and " on rank " in part, part
        assert re.search(r"Photos +160 ", part), part
        [file, *_] = sorted((tmp_path / folder).rglob("events.*"))
        events = EventAccumulator(str(file)).Reload()
        shares = events.Scalars(f"{prefix}pipespan/stage/Photos")
        first = 9 if folder == "lightning" else 10  # each as it counts its own steps
        assert [each.step for each in shares] == list(range(first, 41, 10))
        assert all(0 < each.value <= 1 for each in shares)
    history = json.loads((tmp_path / "history.json").read_text())
    assert all(0 < each["pipespan/wait_fraction"] <= 1 for each in history[:4])


class Slow(torch.utils.data.Dataset):
    def __len__(self):
        return 200

    def __getitem__(self, index):
        time.sleep(0.01)
        return index


@pytest.mark.parametrize("persistent", [False, True])
def test_metrics_reach_into_workers_in_every_epoch(persistent):
    loader = torch.utils.data.DataLoader(Slow(), 2, num_workers=2, persistent_workers=persistent)
    with instrument.profile(mode="summary") as prof:
        for _ in range(2):
            found = [prof.metrics() for step, _ in enumerate(loader) if step % 20 == 9]
            for each in found[1:]:
                assert each["pipespan/steps"] == 20 and each["pipespan/workers_memory_bytes"] > 1e7
            assert any("pipespan/stage/Slow" in each for each in found[1:])
