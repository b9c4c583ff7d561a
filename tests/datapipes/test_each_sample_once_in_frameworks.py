"""The law of sharding under the real loaders, launcher and trainers."""

import json
import warnings

import pytest
import torch
from launching import on_two_ranks
from torch.utils.data import DataLoader, IterableDataset
from torchdata.stateful_dataloader import StatefulDataLoader

import instrument
from datapipes import FileLister, IterableWrapper

EVERY = list(range(48))
pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:.*set_vital")


def build():
    return IterableWrapper(EVERY).shuffle(seed=1).sharding_filter()


class Building(IterableDataset):
    def __iter__(self):
        yield from build()


@pytest.mark.parametrize("persistent", [False, True])
@pytest.mark.parametrize("dataset", [build, Building])
def test_a_stateful_loader_has_the_epochs_of_a_plain_one(dataset, persistent):
    def epochs(kind):
        loader = kind(dataset(), None, num_workers=2, persistent_workers=persistent)
        if kind is StatefulDataLoader:
            loader.state_dict()  # which starts the workers
        return [list(loader) for _ in range(3)]

    found = epochs(StatefulDataLoader)
    assert found == epochs(DataLoader) and len(set(map(tuple, found))) == 3


@pytest.mark.parametrize("kind", [DataLoader, StatefulDataLoader])
@pytest.mark.parametrize("persistent", [False, True])
def test_a_peek_is_loud_and_set_epoch_reaches_the_workers(kind, persistent, monkeypatch):
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "2")
    alone = build()
    expected = [list(alone) for _ in range(3)]
    loader = kind(pipe := build(), None, num_workers=2, persistent_workers=persistent)
    next(iter(loader))
    with pytest.warns(UserWarning, match="broke off its last pass after 1 step"):
        assert list(loader) == expected[1]
    next(iter(loader))
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "this rank")
        pipe.set_epoch(0)
        assert [list(loader) for _ in range(3)] == expected


def test_too_few_files_are_told_in_the_parent_and_in_the_report(tmp_path):
    (tmp_path / "only").write_text("a\n" * 30)
    lines = FileLister(tmp_path).shuffle().sharding_filter().open_files().readlines()
    with instrument.profile() as prof, pytest.warns(UserWarning, match=r"fewer items \(1\)"):
        assert len(list(DataLoader(lines, None, num_workers=2))) == 30
    assert "empty_shard" in [each.kind for each in prof.diagnose().findings]


def test_a_loader_that_is_sharded_again_is_a_warning(monkeypatch):
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.warns(UserWarning, match="DataLoader before it is sharded already"):
        list(IterableWrapper(DataLoader(build(), num_workers=1), deepcopy=False).sharding_filter())
    with pytest.warns(UserWarning, match="draws random numbers"):
        list(IterableWrapper(torch.utils.data.RandomSampler(EVERY)).sharding_filter())


TRAINERS = """
    import random, warnings
    import accelerate, lightning, transformers
    from torch.utils.data import DataLoader
    import datapipes
    from datapipes import IterableWrapper

    got = {}

    def build():
        return IterableWrapper(range(48)).shuffle().sharding_filter()

    for dispatch, workers in (False, 0), (False, 2), (True, 0), (True, 2):
        settings = accelerate.DataLoaderConfiguration(dispatch_batches=dispatch)
        accelerator = accelerate.Accelerator(cpu=True, dataloader_config=settings)
        loader = accelerator.prepare(DataLoader(build(), 4, num_workers=workers))
        assert len(loader) == 6
        got[f"accelerate {dispatch} {workers}"] = [torch.cat(list(loader)).tolist() for _ in "ab"]
    assert next(iter(loader)).tolist() != next(iter(loader)).tolist()
    assert len(build()) == 24

    class Model(lightning.LightningModule):
        def __init__(self, name):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.ones(1))
            self.seen = got.setdefault(name, [[], []])

        def forward(self, x):
            self.seen[len(self.seen[0]) >= 24] += x.tolist()
            return {"loss": (self.weight * x).mean()}

        def training_step(self, batch):
            return self(batch)

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0)

    settings = transformers.TrainingArguments(
        "out", per_device_train_batch_size=4, num_train_epochs=2, use_cpu=True, report_to=[],
        save_strategy="no", dataloader_num_workers=2, ddp_backend="gloo",
    )
    rows = build().map(lambda x: {"x": x})
    transformers.Trainer(Model("transformers"), settings, train_dataset=rows).train()

    trainer = lightning.Trainer(
        accelerator="cpu", devices=2, strategy="ddp", max_epochs=2, logger=False,
        enable_checkpointing=False, enable_progress_bar=False,
    )
    trainer.fit(Model("lightning"), DataLoader(build(), 4, num_workers=2))

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        list(IterableWrapper(random.Random(RANK).sample(range(48), 48)).sharding_filter())
        list(IterableWrapper(list("abcd")).sharding_filter())
    told = [str(each.message) for each in caught]

    groups = [torch.distributed.new_group([rank]) for rank in range(2)]
    datapipes.set_data_parallel(groups[RANK])
    assert len(list(DataLoader(build(), None, num_workers=2))) == 48
    with open(f"{RANK}.json", "w") as file:
        json.dump([got, told], file)
    torch.distributed.barrier()
"""


def test_accelerate_the_trainer_and_lightning_on_two_ranks(python, tmp_path):
    on_two_ranks(python, tmp_path, TRAINERS)
    (one, told), (other, also) = (json.loads((tmp_path / f"{n}.json").read_text()) for n in "01")
    assert len(one) == 6
    for name in one:
        epochs = [mine + theirs for mine, theirs in zip(one[name], other[name], strict=True)]
        assert [sorted(each) for each in epochs] == [EVERY] * 2 and epochs[0] != epochs[1], name
    [warning] = told + also
    assert "another rank has the 48 items of IterableWrapper in another order" in warning
