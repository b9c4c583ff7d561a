"""`pipespan run` on a torch program that knows nothing of pipespan, alone and under torchrun."""

import sys

import pytest
import torch.distributed.run
from command import PIPESPAN, items

import export
import instrument

RUN = (*PIPESPAN, "run", "-o", "out")

TRAIN = """
import sys
from torch.utils.data import DataLoader, Dataset

class Squares(Dataset):
    def __len__(self):
        return 24

    def __getitem__(self, index):
        return index * index

if __name__ == "__main__":
    for method in sys.argv[1:]:
        loader = DataLoader(Squares(), 4, num_workers=1, multiprocessing_context=method)
        print(sum(int(batch.sum()) for batch in loader))
"""


def test_workers_are_recorded_forked_and_spawned(python, tmp_path):
    result = python(TRAIN, "fork", "spawn", launcher=RUN)
    assert result.stdout == "4324\n4324\n" and result.stderr.count("Profiler overhead") == 1
    (path,) = tmp_path.glob("out/*.parquet")
    spans = export.to_arrow(export.read_parquet(path)).to_pylist()
    collated = [span for span in spans if span["name"].startswith("Collate")]
    assert len(collated) == 12 and {span["worker"] for span in collated} == {0}
    assert len({span["pid"] for span in collated}) == 2


@pytest.mark.parametrize("inside", [False, True], ids=["around torchrun", "inside torchrun"])
def test_ranks_share_a_directory(python, tmp_path, inside):
    # The ranks meet in a file, as torchrun's own store would listen on every interface.
    options = ["--nproc-per-node=2", "--local-addr=127.0.0.1", "--rdzv-backend=c10d"]
    options += [f"--rdzv-endpoint={tmp_path}/store", "--rdzv-conf=store_type=file"]
    if inside:
        torchrun = (sys.executable, "-m", torch.distributed.run.__name__)
        launcher = (*torchrun, *options, "--no-python", *RUN)
    else:
        launcher = (*RUN, "torchrun", *options)
    source = "from datapipes import IterableWrapper; list(IterableWrapper(range(9)).named('rows'))"
    result = python(source, launcher=launcher, env={"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"})
    assert result.stderr.count("Profiler overhead") == (2 if inside else 1)
    for prof in (instrument.load(tmp_path / "out"), export.read_parquet(tmp_path / "out")):
        assert items(prof) == {"rows": 18}
        assert set(export.to_arrow(prof)["rank"].to_pylist()) == {0, 1}
