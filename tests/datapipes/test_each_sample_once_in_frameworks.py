"""The law of sharding under the real loaders, launcher and trainers."""

import json

import datasets
import pytest
from hypothesis import given, settings
from launching import TRAINERS_IMPORTS, on_two_ranks
from resumed import assert_resumes
from the_law import as_rank, assert_the_law_holds, trials
from torch.utils.data import DataLoader, IterableDataset
from torch.utils.data.datapipes import iter as torchs
from torchdata.stateful_dataloader import StatefulDataLoader
from workloads import with_pid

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


@pytest.mark.parametrize(
    "options", [{}, {"num_workers": 2}, {"num_workers": 2, "persistent_workers": True}], ids=str
)
@settings(max_examples=10)
@given(trial=trials())
def test_the_law_holds_for_ranks_of_workers(trial, options):
    assert_the_law_holds(trial, lambda pipe: StatefulDataLoader(pipe, None, **options))


@pytest.mark.parametrize("kind", [DataLoader, StatefulDataLoader])
@pytest.mark.parametrize("persistent", [False, True])
def test_set_epoch_reaches_the_workers(kind, persistent):
    with as_rank(0, 2):
        alone = build()
        expected = [list(alone) for _ in range(3)]
        loader = kind(pipe := build(), None, num_workers=2, persistent_workers=persistent)
        next(iter(loader))
        assert list(loader) == expected[1]
        pipe.set_epoch(0)
        assert [list(loader) for _ in range(3)] == expected


def test_workers_divide_the_lines_of_a_single_file(tmp_path):
    (tmp_path / "only").write_text("".join(f"{n}\n" for n in EVERY))
    lines = FileLister(tmp_path).shuffle().sharding_filter().open_files().readlines()
    rows = list(DataLoader(lines.map(with_pid), None, num_workers=2))
    assert sorted(int(line) for (_, line), _ in rows) == EVERY
    assert len({pid for _, pid in rows}) == 2


def test_a_loader_is_not_sharded_again():
    with as_rank(0, 2):
        pipe = IterableWrapper(DataLoader(build(), None, num_workers=1)).sharding_filter()
        assert list(iter(pipe)) == list(build())


def test_a_wrapped_stream_of_hugging_face_divides_itself():
    stream = datasets.Dataset.from_dict({"n": EVERY}).to_iterable_dataset(4)
    rows = DataLoader(IterableWrapper(stream), None, num_workers=2)
    assert sorted(row["n"] for row in rows) == EVERY
    shares = []
    for rank in range(2):
        with as_rank(rank, 2):
            shares += DataLoader(IterableWrapper(stream).sharding_filter(), None, num_workers=2)
    assert sorted(row["n"] for row in shares) == EVERY


@pytest.mark.parametrize("shuffled", [False, True])
def test_such_a_stream_resumes_and_has_whole_epochs_after_that(shuffled):
    def make():
        stream = datasets.Dataset.from_dict({"n": EVERY}).to_iterable_dataset(4)
        stream = stream.shuffle(seed=0, buffer_size=9) if shuffled else stream
        return IterableWrapper(stream, deepcopy=False).map(lambda row: row["n"])

    assert sorted(assert_resumes(make, {20})) == EVERY


@pytest.mark.parametrize("group", [None, 10, 11])
@pytest.mark.parametrize("calls", [[(3, 1, 10)], [(2, 1, 10), (3, 2, 11)], [(2, 1, 2), (3, 1, 10)]])
def test_groups_of_the_users_own_work_as_in_torch(group, calls):
    def share(wrap):
        pipe = wrap(EVERY).sharding_filter(group)
        for call in calls:
            pipe.apply_sharding(*call)
        return list(iter(pipe)), pipe.num_of_instances, pipe.instance_id

    assert share(IterableWrapper) == share(torchs.IterableWrapper)


TRAINERS = """
    import random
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
    for workers, persistent in (0, False), (2, False), (2, True):
        settings = accelerate.DataLoaderConfiguration(
            dispatch_batches=False, use_stateful_dataloader=True
        )
        accelerator = accelerate.Accelerator(cpu=True, dataloader_config=settings)
        loader = DataLoader(build(), 4, num_workers=workers, persistent_workers=persistent)
        loader = accelerator.prepare(loader)
        got[f"stateful {workers} {persistent}"] = [torch.cat(list(loader)).tolist() for _ in "ab"]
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
    Model.validation_step = lambda self, batch: None
    checked = IterableWrapper(range(48)).shuffle().header(16).sharding_filter()
    trainer.fit(Model("lightning"), DataLoader(build(), 4, num_workers=2), DataLoader(checked, 4))

    reseeded = IterableWrapper(range(48)).shuffle()
    pipe = reseeded.header(48).sharding_filter()
    for epoch in range(3):
        reseeded.set_seed(epoch)
        for _ in pipe:
            torch.distributed.barrier()

    told = []
    for workers in 0, 2:
        differing = IterableWrapper(random.Random(RANK).sample(range(48), 48)).sharding_filter()
        items = iter(DataLoader(differing, None, num_workers=workers))
        for _ in range(24):
            try:
                next(items)
            except datapipes.ShardingError as error:
                told.append(str(error))
            torch.distributed.barrier()  # as a training step would

    groups = [torch.distributed.new_group([rank]) for rank in range(2)]
    datapipes.set_data_parallel(groups[RANK])
    assert len(list(DataLoader(build(), None, num_workers=2))) == 48
    with open(f"{RANK}.json", "w") as file:
        json.dump([got, told], file)
    torch.distributed.barrier()
"""


def test_accelerate_the_trainer_and_lightning_on_two_ranks(python, tmp_path):
    on_two_ranks(python, tmp_path, TRAINERS, imports=TRAINERS_IMPORTS)
    (one, told), (other, also) = (json.loads((tmp_path / f"{n}.json").read_text()) for n in "01")
    assert len(one) == 9
    for name in one:
        epochs = [mine + theirs for mine, theirs in zip(one[name], other[name], strict=True)]
        assert [sorted(each) for each in epochs] == [EVERY] * 2 and epochs[0] != epochs[1], name
    assert told and also
    assert all("IterableWrapper yields other items on another rank" in e for e in told + also)
