"""On one rank, Lightning goes on from each of its checkpoints as an unbroken run does."""

import lightning
import pytest
import torch
from samples import Draws, plain

from datapipes import DataLoader, IterableWrapper

pytestmark = pytest.mark.filterwarnings("ignore")


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer, self.seen = torch.nn.Linear(1, 1), []

    def training_step(self, batch):
        self.seen.append(plain(batch))
        return self.layer.bias.sum()

    def validation_step(self, batch):
        pass

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.0)


def sized():
    return DataLoader(Draws(), 6, True, seed=0)


def unsized():
    return DataLoader(
        IterableWrapper(range(24)).shuffle().filter(bool).map(Draws().__getitem__), 6, seed=0
    )


@pytest.mark.parametrize("build", [sized, unsized])
@pytest.mark.parametrize(
    "when", [{}, {"save_on_train_epoch_end": False}, {"every_n_train_steps": 2}], ids=list
)
def test_the_later_steps_are_the_same(tmp_path, build, when):
    def fit(callbacks, checkpoint=None):
        torch.manual_seed(0)
        lightning.Trainer(
            accelerator="cpu",
            max_epochs=3,
            callbacks=callbacks,
            enable_checkpointing=bool(callbacks),
            logger=False,
            enable_progress_bar=False,
            enable_model_summary=False,
        ).fit(module := Module(), build(), [torch.zeros(1)], ckpt_path=checkpoint)
        return module.seen

    saver = lightning.pytorch.callbacks.ModelCheckpoint(tmp_path, "{step}", save_top_k=-1, **when)
    whole = fit([saver])
    for step in (4, 6) if "every_n_train_steps" in when else (4, 8):
        assert fit([], tmp_path / f"step={step}.ckpt") == whole[step:]
