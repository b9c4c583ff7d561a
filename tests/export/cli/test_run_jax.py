"""JAX dispatches asynchronously on the CPU too, so this is a real device."""

import json

from booking import assert_sleeps
from command import pipespan

import export

JAX = """
import time
import jax, jax.numpy as jnp, numpy as np

def batches():
    while True:
        time.sleep(0.004)
        yield jnp.stack([np.ones(4, np.float32)] * 2)

@jax.jit
def step(weights, x):
    return weights + x.mean(), x.sum()

weights, items = jnp.zeros(4), batches()
for _ in range(24):
    weights, loss = step(weights, next(items))
    float(loss)
print(weights)
"""


def test_a_jax_loop_is_found_under_the_command_and_its_device_is_asked(tmp_path):
    (tmp_path / "train.py").write_text(JAX)
    assert "[24. 24. 24. 24.]" in pipespan("run", "-o", "run", "train.py", cwd=tmp_path).stdout
    assert json.loads(pipespan("report", "--json", "run", cwd=tmp_path).stdout)["name"] == "batches"
    [file] = (tmp_path / "run").glob("*.parquet")
    found = export.read_parquet(file).diagnose()
    assert_sleeps(found, "batches", 0.004)
    sums = found.root.totals.sums
    assert sums.gpu_idle_ns == sums.gpu_checked_ns > 0  # `float` has waited for it
