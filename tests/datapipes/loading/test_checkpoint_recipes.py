"""The recipes of docs/resuming.md with the real tools: two ranks are killed, and others go on."""

import json
import re
import shutil
from pathlib import Path

import torch  # noqa: F401 (the script needs it)
from launching import TRAINERS_IMPORTS, on_two_ranks

PAGE = (Path(__file__).parents[3] / "docs" / "resuming.md").read_text()
RECIPES = dict(re.findall(r"^### (.*?)\n.*?```py\n(.*?)```", PAGE, re.M | re.S))
COUNT = 48

JOB = """
    import re, signal, sys, accelerate, lightning, transformers, instrument
    import torch.distributed.checkpoint as dcp
    from torch.utils.data import DistributedSampler
    from torchdata.stateful_dataloader import StatefulDataLoader
    from datapipes import DataLoader, IterableWrapper, JobState

    RECIPES, COUNT, IS_FIRST = json.loads(sys.argv[1]), int(sys.argv[2]), sys.argv[3] == "first"
    SAME, found = RANKS == 2, {}

    def row(number):
        return {"x": torch.tensor([float(number)])}

    def pipe():
        files = IterableWrapper(range(0, COUNT, 6)).shuffle(seed=0).sharding_filter()
        return files.flatmap(lambda n: range(n, n + 6)).shuffle(buffer_size=4, seed=0).map(row)

    def sampled(size=2):
        rows = [row(number) for number in range(COUNT)]
        return DataLoader(rows, size, sampler=DistributedSampler(rows), num_workers=0)

    def note(name, batch, weight=1):
        found.setdefault(name, []).extend(batch["x"].flatten().int().tolist() * int(weight))

    def by_hand(name, recipe, **names):
        loader = DataLoader(pipe(), 2, uneven="pad", num_workers=2)
        names |= globals() | {"loader": loader, "path": name}
        first, save, resume = re.split("# To .*", recipe)
        exec(first + resume * (not IS_FIRST), names)
        for step, (batch, weight) in enumerate(loader, 1):
            note(name, batch, weight)
            if IS_FIRST and step == 3:
                exec(save, names)
                return names

    by_hand("save", RECIPES["torch.save"])
    by_hand("dcp", recipe := RECIPES["torch.distributed.checkpoint"])
    names = by_hand("async", recipe.replace("dcp.save", "saving = dcp.async_save"))
    if IS_FIRST:
        names["saving"].result()
    by_hand("accelerate", RECIPES["accelerate"], accelerator=accelerate.Accelerator(cpu=True))

    if IS_FIRST and RANK == 0:
        try:
            JobState(sampled(), timeout=0.1).state_dict()
        except TimeoutError as error:
            found["alone"] = str(error)
    torch.distributed.barrier()

    class Module(lightning.LightningModule):
        def __init__(self, name):
            super().__init__()
            self.name, self.layer = name, torch.nn.Linear(1, 1)
        def training_step(self, batch):
            batch, weight = batch if type(batch) in (tuple, list) else (batch, 1)
            note(f"{self.name} {self.current_epoch}", batch, weight)
            return self.layer(batch["x"]).sum()
        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.0)

    def fit(name, loader, steps):
        every = {"every_n_train_steps": steps} if steps else {"every_n_epochs": 1}
        saver = lightning.pytorch.callbacks.ModelCheckpoint(name, "at", **every)
        trainer = lightning.Trainer(
            accelerator="cpu", devices=RANKS, strategy="ddp", logger=False,
            max_epochs=1 if IS_FIRST else 2, max_steps=steps if IS_FIRST and steps else -1,
            callbacks=[saver] * IS_FIRST, enable_checkpointing=IS_FIRST,
            enable_progress_bar=False, enable_model_summary=False,
        )
        checkpoint = None if IS_FIRST else f"{name}/at.ckpt"
        exec(RECIPES["Lightning"], {"module": Module(name), **locals()})

    for steps, when in ((3, "mid"), (None, "end"), (12, "last")):
        fit(f"sized {when}", sampled(), steps)
        fit(f"unsized {when}", DataLoader(pipe(), 2, uneven="pad", num_workers=0), steps)
    if SAME:
        fit("stateful", StatefulDataLoader(pipe(), 2), 3)

    class Model(torch.nn.Linear):
        def forward(self, x):
            note("Trainer", {"x": x})
            return {"loss": super().forward(x).sum()}

    class Kill(transformers.TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            if IS_FIRST and state.global_step == 3:
                finish()
                os.kill(os.getpid(), signal.SIGKILL)

    def finish():
        with open(f"{sys.argv[3]}-{RANK}.json", "w") as file:
            json.dump(found, file)
        torch.distributed.barrier()

    arguments = transformers.TrainingArguments(
        "out", use_cpu=True, num_train_epochs=2, report_to=[], disable_tqdm=True,
        save_steps=3 if IS_FIRST else 99, ddp_backend="gloo", ignore_data_skip=True,
    )
    model, loader = Model(1, 1), sampled(6 // RANKS)
    checkpoint = None if IS_FIRST else "out/checkpoint-3"
    with instrument.profile() as prof:
        exec(RECIPES["The Hugging Face Trainer"].replace("[SaveLoader]", "[SaveLoader, Kill]"))
    found["wrong"] = [each.text for each in prof.diagnose().findings if each.affects == "data"]
    finish()
"""


def test_each_sample_comes_once_across_a_kill(python, tmp_path):
    def run(name, ranks):
        arguments = json.dumps(RECIPES), COUNT, name
        done = on_two_ranks(
            python, tmp_path, JOB, *arguments, ranks=ranks, imports=TRAINERS_IMPORTS, check=False
        )
        assert ("SIGKILL" in done.stderr) == (name == "first"), done.stderr
        assert name == "first" or not done.returncode, done.stderr
        return [json.loads(path.read_text()) for path in tmp_path.glob(f"{name}-*.json")]

    def samples(ranks, name):
        return [each for rank in ranks for each in rank.get(name, ())]

    before, every = run("first", 2), list(range(COUNT))
    assert "only 1 of 2 ranks" in "".join(each.get("alone", "") for each in before)
    for size in (2, 3):
        after = run(f"then{size}", size)
        for name in ("save", "dcp", "async", "accelerate"):
            assert len(samples(before, name)) == 12
            assert sorted(samples(before + after, name)) == every, name
        names = [f"{a}sized {b}" for a in ("", "un") for b in ("mid", "end", "last")]
        for name in names + ["stateful"] * (size == 2):
            first, second = (samples(before + after, f"{name} {epoch}") for epoch in range(2))
            assert sorted(first) == sorted(second) == every and first != second, (name, size)
        assert sorted(samples(before + after, "Trainer")) == sorted(2 * every)
        assert not samples(after, "wrong")
        shutil.rmtree(next(tmp_path.glob("out/checkpoint-16")))
