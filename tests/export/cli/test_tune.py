"""`pipespan tune` as a process. tests/instrument/tuning has what it does within a loop."""

import json
import os
import sys

import launching
import pytest
import torch.distributed.run
from command import PIPESPAN, pipespan, refused

TESTS = {"PYTHONPATH": os.pathsep.join([os.path.dirname(launching.__file__), *sys.path])}
PROGRAM = """
from made_up_time import Clock, Slow, spend
from instrument.tuning import search
search.FEWEST_STRETCHES = 2
Clock().install()

class Tagged(Slow):
    def __getitem__(self, index):
        return super().__getitem__(index), bool(torch.utils.data.get_worker_info())

print("the program's own output")
try:
    for indices, in_a_worker in torch.utils.data.DataLoader(Tagged(4000), 2):
        spend(1)
        torch.ones(1, requires_grad=True).backward()
        torch.distributed.barrier()
        with open(f"rank{RANK}.log", "a") as log:
            print(indices.tolist(), bool(in_a_worker[0]), file=log)
finally:
    open("last.pt", "w").close()
"""


def test_all_ranks_switch_at_one_step(python, tmp_path):
    options = ["--nproc-per-node=2", "--local-addr=127.0.0.1", "--rdzv-backend=c10d"]
    options += [f"--rdzv-endpoint={tmp_path}/store", "--rdzv-conf=store_type=file"]
    launcher = (*PIPESPAN, "tune", "--seconds=1000", "--json", "-m", torch.distributed.run.__name__)
    result = python(
        launching.JOINED + PROGRAM, launcher=(*launcher, *options), env=launching.ENV | TESTS
    )
    found = json.loads(result.stdout)
    assert (found["speedup"], found["ceiling"]) == pytest.approx((2, 2), rel=0.01)
    assert found["options"]["num_workers"] == 1 and found["noise"] < 0.01
    first, second = ((tmp_path / f"rank{rank}.log").read_text() for rank in (0, 1))
    assert first == second and "True" in first and "False" in first
    assert str(tmp_path / "rank0.log") in found["new_files"] and not (tmp_path / "last.pt").exists()
    assert result.stderr.index("throwaway") < result.stderr.index("the program's own output")


SAVING = """
import os, tempfile
print(tempfile.mkdtemp(), file=open("temporary", "w"), end="", flush=True)
try:
    open("best.pt", "w").close()
except BaseException:
    open("went_on", "w").close()
"""


def test_it_stops_before_a_checkpoint_is_overwritten(tmp_path):
    (tmp_path / "train.py").write_text(SAVING)
    (tmp_path / "best.pt").write_text("precious")
    result = pipespan("tune", "train.py", cwd=tmp_path)
    assert result.returncode == 2 and f"about to write to {tmp_path}/best.pt" in result.stderr
    assert (tmp_path / "best.pt").read_text() == "precious" and not (tmp_path / "went_on").exists()
    assert not os.path.exists((tmp_path / "temporary").read_text())
    result = pipespan("tune", "--may-change", ".", "train.py", cwd=tmp_path)
    assert "without iterating over a DataLoader" in result.stderr
    assert not (tmp_path / "best.pt").read_text()


def test_bad_input_and_a_script_that_fails(tmp_path):
    refused(pipespan("tune", "missing.py", cwd=tmp_path), "missing.py")
    (tmp_path / "train.py").write_text("import sys; sys.exit(int(sys.argv[2]))")
    assert pipespan("tune", "train.py", "--json", "7", cwd=tmp_path).returncode == 7
