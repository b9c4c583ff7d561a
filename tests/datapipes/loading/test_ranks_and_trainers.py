"""Our loader on two real ranks, and the recipes of docs/loader.md under the real trainers."""

import json

import torch  # noqa: F401 (the scripts need it)
from launching import TRAINERS_IMPORTS, on_two_ranks

UNEVEN = """
    import time, warnings, instrument
    from datapipes import DataLoader, IterableWrapper

    class Stream(torch.utils.data.IterableDataset):
        def __init__(self, count):
            self.count = count
        def __iter__(self):
            return iter(range(100 * RANK, 100 * RANK + self.count))

    def run(name, loader):
        with instrument.profile() as prof, warnings.catch_warnings(record=True) as said:
            warnings.simplefilter("always")
            steps = []
            for step, batch in enumerate(loader):
                if RANK and name.startswith("default") and step == 3:
                    torch.distributed.barrier()  # the other one has ended
                    while name == "default, stuck" and not said:
                        time.sleep(0.01)
                steps.append([batch[0].tolist(), batch[1]] if name[:3] == "pad" else batch.tolist())
            if name.startswith("default") and not RANK:
                torch.distributed.barrier()
        texts = [each.text for each in prof.diagnose().findings if each.kind == "evened_ranks"]
        said = [str(each.message) for each in said]
        found[name] = steps, texts, [each for each in said if "uneven" in each]

    found, count = {}, [5, 12][RANK]
    run("stop", DataLoader(Stream(count), 2, uneven="stop", num_workers=1))
    run("stop, sized", DataLoader(range(count), 2, uneven="stop"))
    run("pad", DataLoader(Stream(count), 2, uneven="pad"))
    run("pad, empty", DataLoader(Stream(3 * RANK), 2, uneven="pad"))
    run("default, stuck", DataLoader(Stream(count), 2))
    run("default, sized", DataLoader(range(count), 2))
    run("even", DataLoader(Stream(6), 2))
    run("fullsync", IterableWrapper(DataLoader(range(count), 2), False).fullsync())
    files = IterableWrapper(range(12)).shuffle().sharding_filter().flatmap(lambda n: [n, n + 12])
    run("shares", DataLoader(files, 4, num_workers=2))
    with instrument.profile() as prof:
        for _ in DataLoader(range(40), 2, uneven="stop", num_workers=0):
            time.sleep(0.05 * RANK)
    found["waits"] = [e.text for e in prof.diagnose().findings if e.kind == "collective"]
    json.dump(found, open(f"{RANK}.json", "w"))
"""


def test_ranks_with_different_numbers_of_batches(python, tmp_path):
    on_two_ranks(python, tmp_path, UNEVEN)
    short, long = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2))
    for name in ("stop", "stop, sized", "fullsync"):
        assert len(short[name][0]) == len(long[name][0]) == 3
        assert (
            f"dropped {'at least 1 batch' if name == 'fullsync' else '3 batches'}"
            in long[name][1][0]
        )
    assert short["pad"][0] == [[[0, 1], 1], [[2, 3], 1], [[4], 1], *[[[0, 1], 0]] * 3]
    assert [weight for _, weight in long["pad"][0]] == [1] * 6
    assert "padded with 3 batches" in short["pad"][1][0]
    assert short["pad, empty"][0] == [[[100, 101], 0]] * 2
    for name in ("default, stuck", "default, sized"):
        [said] = long[name][2]
        assert "rank 0's DataLoader ends after 3 batches" in said and not short[name][2]
    assert "of the time in the DataLoader" in short["waits"][0]
    assert not short["even"][2] + long["even"][2]
    assert sorted(n for rank in (short, long) for b in rank["shares"][0] for n in b) == list(
        range(24)
    )


TRAINERS = """
    import accelerate, lightning, transformers
    from torch.utils.data import DistributedSampler
    from datapipes import DataLoader, IterableWrapper

    class Rows:
        def __len__(self):
            return 24
        def __getitem__(self, index):
            import multiprocessing
            is_ours = multiprocessing.current_process().name.startswith("DataLoader ")
            return {"x": torch.tensor([float(index)]), "is_ours": is_ours}

    found = {}
    def note(name, x, is_ours):
        assert is_ours.all()
        found.setdefault(name, []).extend(x.flatten().int().tolist())

    class Module(lightning.LightningModule):
        def __init__(self, name):
            super().__init__()
            self.name, self.layer = name, torch.nn.Linear(1, 1)
        def training_step(self, batch):
            note(self.name, **batch)
            return self.layer(batch["x"]).sum()
        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.0)

    accelerator = accelerate.Accelerator(cpu=True)
    model = accelerator.prepare(torch.nn.Linear(1, 1))
    sampler = DistributedSampler(Rows(), accelerator.num_processes, accelerator.process_index)
    loader = DataLoader(Rows(), 4, sampler=sampler, device=accelerator.device, num_workers=2)
    for epoch in range(2):
        loader.set_epoch(epoch)
        for batch in loader:
            note("accelerate", **batch)
            accelerator.backward(model(batch["x"]).sum())

    class Model(torch.nn.Linear):
        def forward(self, x, is_ours):
            note("Trainer", x, is_ours)
            return {"loss": super().forward(x).sum()}

    class Trainer(transformers.Trainer):
        def get_train_dataloader(self):
            args, dataset = self.args, self.train_dataset
            sampler = DistributedSampler(dataset, args.world_size, args.process_index)
            options = {"sampler": sampler, "collate_fn": self.data_collator, "num_workers": 2}
            return DataLoader(dataset, args.train_batch_size, **options)

    arguments = transformers.TrainingArguments(
        "out", use_cpu=True, num_train_epochs=2, per_device_train_batch_size=4, report_to=[],
        save_strategy="no", disable_tqdm=True, ddp_backend="gloo",
    )
    Trainer(Model(1, 1), arguments, train_dataset=Rows()).train()

    class Padded(Module):
        def training_step(self, batch):
            rows, weight = batch
            found.setdefault("padded", []).append(weight)
            return weight * self.layer(rows["x"]).sum()

    class Some(torch.utils.data.IterableDataset):
        def __iter__(self):
            return map(Rows().__getitem__, range(len(self)))
        def __len__(self):
            return 2 + 3 * RANK

    def fit(module, loader):
        lightning.Trainer(
            accelerator="cpu", devices=2, strategy="ddp", max_epochs=2, logger=False,
            enable_checkpointing=False, enable_progress_bar=False, enable_model_summary=False,
        ).fit(module, loader)

    fit(Padded("padded"), DataLoader(Some(), uneven="pad"))
    pipe = IterableWrapper(range(24)).shuffle().sharding_filter().map(Rows().__getitem__)
    fit(Module("Lightning"), DataLoader(Rows(), 4, True, num_workers=2))
    fit(Module("pipe"), DataLoader(pipe, 4, num_workers=2))
    json.dump(found, open(f"{RANK}.json", "w"))
"""


def test_our_workers_load_and_samples_are_divided_once(python, tmp_path):
    on_two_ranks(python, tmp_path, TRAINERS, imports=TRAINERS_IMPORTS)
    ranks = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2)]
    for name in ("accelerate", "Trainer", "Lightning", "pipe"):
        first, second = ([n for rank in ranks for n in rank[name][at : at + 12]] for at in (0, 12))
        assert sorted(first) == sorted(second) == list(range(24)) and first != second, name
    assert [rank["padded"] for rank in ranks] == [[1, 1, 0, 0, 0] * 2, [1] * 10]
