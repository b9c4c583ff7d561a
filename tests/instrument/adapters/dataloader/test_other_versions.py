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
            time.sleep(0.01)
            return index

    with instrument.profile() as prof:
        for workers in (0, 2):
            assert [int(each) for each in DataLoader(Rows(), num_workers=workers)] == [*range(24)]
    loops = sorted(prof.diagnose().loops, key=lambda loop: loop.name)
    ms = [{site.definition.label: c.measured / 1e6 for site, c in e.costs.items()} for e in loops]
    print(json.dumps([[loop.steps for loop in loops], *ms]))
"""


@pytest.mark.parametrize(
    ("renamed", "left_out", "sees_rows"),
    [
        ("_BaseDataLoaderIter", "sampler", True),
        ("_task_info", "how full", True),
        ("_worker_result_queue", "the transfer", True),
        ("_MapDatasetFetcher", "dataset, transforms", False),
    ],
)
def test_what_is_left_out_is_said(python, renamed, left_out, sees_rows):
    result = python(SCRIPT, renamed)
    steps, alone, in_workers = json.loads(result.stdout)
    assert steps == [24, 24] and left_out in result.stderr
    assert alone["Rows" if sees_rows else "DataLoader"] > 9.8
    assert in_workers["Rows"] > 9.8 if sees_rows else "Rows" not in alone | in_workers
