"""A torch whose private names have changed still runs, and is recorded as far as it can be."""

import json

import pytest
import torch  # noqa: F401 (the script needs it)

SCRIPT = """
    import importlib.machinery, json, sys, time, warnings

    renamed = sys.argv[1]
    compile_source = importlib.machinery.SourceFileLoader.source_to_code

    def get_code(loader, name):
        source = loader.get_source(name).replace(renamed, f"{renamed}2")
        return compile_source(loader, source, loader.path)

    plain = importlib.machinery.SourceFileLoader.get_code
    importlib.machinery.SourceFileLoader.get_code = lambda loader, name: (
        get_code if name.startswith("torch.utils.data") else plain
    )(loader, name)

    import instrument
    from torch.utils.data import DataLoader

    class Rows:
        def __len__(self):
            return 24

        def __getitem__(self, index):
            time.sleep(0.05)
            return index

    with instrument.profile() as prof:
        for workers in (0, 2):
            assert [int(each) for each in DataLoader(Rows(), num_workers=workers)] == [*range(24)]
    loops = prof.diagnose().loops
    # A busy machine can make start-up the largest cause of so short a run.
    steady = [[cause for cause in loop.causes if cause.kind != "startup"] for loop in loops]
    print(json.dumps([[loop.starved, causes[0].stage] for loop, causes in zip(loops, steady)]))
"""


@pytest.mark.parametrize(
    ("renamed", "left_out", "blamed"),
    [
        ("_BaseDataLoaderIter", "sampler", {"Rows"}),
        ("_task_info", "how full", {"Rows"}),
        ("_worker_result_queue", "the transfer", {"Rows"}),
        ("_MapDatasetFetcher", "dataset, transforms", {"DataLoader", None}),
    ],
)
def test_what_is_left_out_is_said(python, renamed, left_out, blamed):
    result = python(SCRIPT, renamed)
    loops = json.loads(result.stdout)
    assert [starved for starved, _ in loops] == [True, True] and left_out in result.stderr
    assert {stage and stage.partition("#")[0] for _, stage in loops} == blamed
