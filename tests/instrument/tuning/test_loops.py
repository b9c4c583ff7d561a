"""Tuning within a program's own loop, in this process and with a made-up clock."""

import itertools
import multiprocessing
import random

import pytest
import torch
from made_up_time import Slow, clock, spend  # noqa: F401
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from datapipes import IterableWrapper
from instrument.tuning import search
from instrument.tuning.inspection import Inspection
from instrument.tuning.loops import Loops
from instrument.tuning.settings import Setting
from instrument.tuning.sources import source_for

pytestmark = [
    pytest.mark.filterwarnings("ignore:This DataLoader will create"),
    pytest.mark.usefixtures("clock"),
]


class Stopped(BaseException):
    pass


@pytest.fixture
def tuned(monkeypatch):
    """Runs a function as the command runs a script, and gives the result. Two stretches suffice."""
    heard = []

    def send(subject, content=None):
        if subject == "stop":
            raise Stopped
        heard.append(content)

    def run(program, *args):
        monkeypatch.setattr(search, "FEWEST_STRETCHES", 2)
        monkeypatch.setattr(torch.autograd, "backward", torch.autograd.backward)
        loops = Loops(1000, send)
        monkeypatch.setattr(DataLoader, "_get_iterator", lambda loader: loops.iterator_for(loader))
        with pytest.raises(Stopped):
            program(*args)
        assert not multiprocessing.active_children()
        return heard[-1]

    return run


def step(seconds=1):
    spend(seconds)
    torch.ones(1, requires_grad=True).backward()


def train(loader, between_epochs=lambda: None):
    while True:
        for _ in loader:
            step()
        between_epochs()


def test_the_loop_gets_the_sampler_s_batches_in_their_order(tuned):
    class Reusing(Slow):
        buffer = torch.zeros(2, dtype=torch.long)

        def __getitems__(self, indices):
            spend(1)
            return (
                torch.tensor(indices)
                if get_worker_info()
                else self.buffer.copy_(torch.tensor(indices))
            )

    def program():
        loader = DataLoader(Reusing(30), 2, collate_fn=lambda batch: batch)
        while True:
            epochs.append([])
            for batch in loader:
                epochs[-1] += batch.tolist()
                step()

    epochs = []
    found = tuned(program)
    assert (found["speedup"], found["ceiling"]) == pytest.approx((2, 2), rel=0.01)
    assert epochs[1:] and all(each == list(range(30)) for each in epochs[:-1])


@pytest.mark.parametrize(("pause", "step"), [(0, spend), (4, step)])
def test_batches_that_are_taken_in_bursts(tuned, pause, step):
    """Either the gaps show a burst, or the backward passes do."""

    def program():
        batches = iter(DataLoader(Slow(4000), 2))
        while True:
            for _ in [(next(batches), spend(pause)) for _ in range(4)]:
                step(4)

    found = tuned(program)
    assert [found["speedup"], found["ceiling"]] == pytest.approx(
        [(5 + pause) / (4 + pause)] * 2, rel=0.01
    )
    assert (found["options"]["num_workers"], found["options"]["prefetch_factor"]) == (1, 4)


@pytest.fixture
def slow_starts(monkeypatch):
    start = multiprocessing.process.BaseProcess.start
    monkeypatch.setattr(
        multiprocessing.process.BaseProcess, "start", lambda p: (spend(5), start(p))
    )


@pytest.mark.usefixtures("slow_starts")
def test_a_gain_includes_each_epoch_s_start_and_validation(tuned):
    def validate():
        with torch.no_grad():
            list(DataLoader(Slow(20), 2))

    found = tuned(train, DataLoader(Slow(20), 2), validate)
    assert found["options"]["persistent_workers"]
    gains = [each["speedup"] for each in found["trials"]]
    assert gains == pytest.approx([1, 30 / 25, 30 / 20], rel=0.02)


@pytest.mark.usefixtures("slow_starts")
@pytest.mark.parametrize("why", ["changes from epoch to epoch", "new loader"])
def test_workers_do_not_persist_where_they_would_go_stale(tuned, why):
    def program():
        dataset, loader = Slow(20), None
        for epoch in itertools.count():
            if why == "new loader" or loader is None:
                loader = DataLoader(dataset, 2)
            if why != "new loader":
                vars(dataset)["epoch"] = epoch
            for _ in loader:
                step()

    found = tuned(program)
    assert found["options"]["num_workers"] and why in found["notes"][0]
    assert not any(each["options"]["persistent_workers"] for each in found["trials"])


def test_a_subclass_that_keeps_its_iterator(tuned):
    class Lasting(DataLoader):
        batches = None

        def __iter__(self):
            self.batches = self.batches or super().__iter__()
            return itertools.islice(self.batches, 10)

    assert tuned(train, Lasting(Slow(4000), 2))["speedup"] == pytest.approx(2, rel=0.01)


def test_an_evaluation_that_comes_first_is_passed_over(tuned):
    class Training(Slow):
        pass

    def program():
        with torch.no_grad():
            list(DataLoader(Slow(20), 2))
        train(DataLoader(Training(400), 2))

    assert tuned(program)["loader"] == "DataLoader(Training)"


class Stream(IterableDataset):
    def __iter__(self):
        for number in range(30):
            spend(1)
            yield number


class Divided(Stream):
    def __iter__(self):
        info = get_worker_info()
        for number in range(info.id, 30, info.num_workers) if info else range(30):
            spend(2)
            yield number


class Pretending(Stream):
    def __iter__(self):
        if (info := get_worker_info()) and not info.num_workers:
            return
        for number in range(30):
            spend(2)
            yield number


def test_an_undivided_stream_has_a_ceiling_and_gets_no_workers(tuned):
    def program():
        for batch in itertools.chain.from_iterable(itertools.repeat(DataLoader(Stream(), None))):
            seen.append(batch)
            step()

    seen = []
    found = tuned(program)
    assert len(found["trials"]) == 1 and found["ceiling"] == pytest.approx(2, rel=0.01)
    assert seen == [number % 30 for number in range(len(seen))]


def test_a_divided_stream_gets_workers(tuned):
    assert tuned(train, DataLoader(Divided(), None))["speedup"] == pytest.approx(3, rel=0.05)


def test_workers_that_give_the_same_batches_are_found_out(tuned):
    found = tuned(train, DataLoader(Pretending(), None))
    assert found["options"]["num_workers"] < 2 and "same batch" in found["trials"][1]["error"]


class Replay(Slow):
    def __init__(self, size):
        self.size, self.temperature = size, 0

    def __getitem__(self, index):
        return super().__getitem__(index) + self.temperature


def test_a_source_that_depends_on_the_step_is_left_alone(tuned):
    def program():
        dataset = Replay(400)
        for number, _ in enumerate(DataLoader(dataset, 2)):
            vars(dataset)["temperature"] = number
            step()

    found = tuned(program)
    assert found["ceiling"] is None and len(found["trials"]) == 1
    assert "Replay.temperature" in found["notes"][0]


def test_batches_are_held_within_their_room():
    source = source_for(DataLoader(torch.zeros(50, 250).unbind(), None))  # views of 50 kB
    source.hold(40, 120_000, Setting(0), 1)
    assert len(source.held) == 3 and len(list(iter(source.take, None))) == 50


class Holding(Slow):
    def __init__(self, held, use):
        self.size, self.held, self.use = 40, held, use

    def __getitem__(self, index):
        self.use(self.held)
        return index


class WithEpochs(Slow):
    def set_epoch(self, epoch):
        pass


class Counting(Divided):
    def __init__(self):
        self.epoch = 0

    def __iter__(self):
        self.epoch += 1
        return super().__iter__()


def limits_of(dataset, program=(), **options):
    loader = DataLoader(dataset, **options)
    found, batches = Inspection(loader, program), iter(loader)
    for _ in range(2):
        with found.watching_a_batch(follows_a_step=True):
            next(batches)
    return found.limits


@pytest.mark.parametrize(
    ("dataset", "divides"),
    [
        (IterableWrapper(range(200)), False),
        (IterableWrapper(range(200)).sharding_filter().header(150), False),
        (IterableWrapper(range(400)).sharding_filter(), True),
    ],
)
def test_workers_are_added_only_where_the_samples_stay_the_same(dataset, divides):
    limits = limits_of(dataset)
    assert bool(limits.most_workers) == divides and not limits.must_persist


def test_what_rules_out_workers():
    model = torch.nn.Linear(1, 1)
    with open(__file__) as file:
        assert "open file" in limits_of(Holding(file, id)).reasons[0]
    for limits in [
        limits_of(Holding(random.Random(0), random.Random.random)),
        limits_of(Holding(model, id)),
        limits_of(Divided(), drop_last=True),
        limits_of(Slow(), collate_fn=lambda _, models=(model,): models[0](torch.ones(1))),
    ]:
        assert not limits.most_workers and limits.reasons
    assert limits_of(Holding(random.Random(0), id)).most_workers


def test_what_decides_on_persistence():
    def callback(dataset):
        dataset.held = 2

    assert limits_of(Holding(1, id)).may_persist
    assert not limits_of(Holding(1, id), [callback.__code__]).may_persist
    assert not limits_of(torch.utils.data.Subset(WithEpochs(), [0, 1])).may_persist
    assert limits_of(Holding([], lambda cache: cache.append(1))).must_persist
    assert limits_of(Counting()).must_persist


def test_lightning(tuned, tmp_path):
    import lightning

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.ones(1))

        def training_step(self, batch):
            spend(1)
            return self.weight.sum()

        def validation_step(self, batch):
            pass

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    quiet = {"enable_progress_bar": False, "enable_checkpointing": False, "logger": False}
    trainer = lightning.Trainer(accelerator="cpu", max_epochs=-1, limit_train_batches=10, **quiet)
    found = tuned(trainer.fit, Model(), DataLoader(Slow(400), 2), DataLoader(Slow(20), 2))
    assert found["speedup"] == pytest.approx(30 / 20, rel=0.05)


def test_the_trainer_under_accumulation(tuned, tmp_path):
    import transformers

    class Model(torch.nn.Linear):
        def forward(self, x):
            spend(1)
            return {"loss": self.weight.sum()}

    arguments = transformers.TrainingArguments(
        tmp_path,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=8,
        save_strategy="no",
        report_to=[],
        use_cpu=True,
        disable_tqdm=True,
    )
    trainer = transformers.Trainer(
        Model(1, 1), arguments, lambda rows: {"x": torch.tensor(rows)}, Slow(4000)
    )
    found = tuned(trainer.train)
    assert found["speedup"] == pytest.approx(2, rel=0.02)
    assert "dataloader_num_workers=1, dataloader_prefetch_factor=8" in found["text"]
