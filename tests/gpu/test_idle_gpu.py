"""`check_gpu` on a real device."""

import time

import pytest
import torch

import instrument
from datapipes import IterableWrapper

pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device"),
    pytest.mark.usefixtures("no_profiling_warning"),
]


@pytest.mark.parametrize(("cycles", "starved"), [(10**8, False), (1, True)])
def test_a_wait_counts_only_while_the_gpu_is_idle(cycles, starved):
    torch.cuda._sleep(1)
    with instrument.profile(check_gpu=True) as prof:
        for _ in IterableWrapper([0.015] * 30).map(time.sleep):
            torch.cuda.synchronize()
            torch.cuda._sleep(cycles)
    assert prof.diagnose().starved is starved
