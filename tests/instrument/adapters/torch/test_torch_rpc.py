"""Calls between two RPC workers have a span, and one worker can profile the other."""

import os
import pickle
import subprocess
import sys
import time

import pytest
import torch
from torch.distributed import rpc
from torch.distributed.rpc import rpc_async

import instrument

LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
profiles = {}


def slow():
    time.sleep(0.2)
    return 7


def fail(kind):
    raise kind("missing")


def errors():
    found = []
    for kind in (KeyError, ValueError):
        with pytest.raises(Exception, match="missing") as caught:
            rpc_async("worker1", fail, args=(kind,)).wait()
        found.append((caught.type, str(caught.value).partition("At:")[0]))
    return found


@instrument.record_function("early")
def early():
    pass


@instrument.record_function("late")
def late():
    pass


def open_profile(name):
    profiles[name] = instrument.profile().enable()


def close_profile(name):
    prof = profiles[name].disable()
    return prof, prof.key_averages(), prof.events()


def calls():
    seen = {"plain errors": errors()}
    with instrument.profile() as seen["calls"], instrument.record_function("caller"):
        future = rpc_async("worker1", slow)
        seen["results"] = [
            rpc.rpc_sync(1, torch.add, args=(torch.ones(1), 1)).item(),
            rpc.remote("worker1", slow).to_here(),
            rpc.remote("worker0", abs, args=(-3,)).to_here(),
            future.wait(),
        ]
        seen["errors"] = errors()
        with pytest.raises(ValueError, match="missing"):
            rpc.remote("worker1", fail, args=(ValueError,)).to_here()
        with pytest.raises(RuntimeError, match="nobody"):
            rpc_async("nobody", slow)
    seen["undone"] = not hasattr(rpc.api._invoke_rpc, "__wrapped__")

    with instrument.profile(with_torch=True) as seen["with_torch"]:
        assert rpc_async("worker1", torch.neg, args=(torch.ones(1),)).wait().item() == -1

    rpc.rpc_sync("worker1", open_profile, args=("outer",))
    rpc.rpc_sync("worker1", early)
    rpc.rpc_sync("worker1", open_profile, args=("inner",))
    rpc.rpc_sync("worker1", late)
    for name in ("inner", "outer"):
        seen[name] = rpc.rpc_sync("worker1", close_profile, args=(name,))
    return seen


def worker(rank):
    options = rpc.TensorPipeRpcBackendOptions(
        init_method=f"file://{os.getcwd()}/store", _transports=["uv"], _channels=["basic"]
    )
    rpc.init_rpc(f"worker{rank}", rank=rank, world_size=2, rpc_backend_options=options)
    if rank == 0:
        with open("seen.pickle", "wb") as file:
            pickle.dump(calls(), file)
    rpc.shutdown()


@pytest.fixture(scope="module")
def seen(tmp_path_factory):
    folder = tmp_path_factory.mktemp("rpc")
    env = {**os.environ, "TP_SOCKET_IFNAME": LOOPBACK, "GLOO_SOCKET_IFNAME": LOOPBACK}
    workers = [subprocess.Popen([sys.executable, __file__, r], cwd=folder, env=env) for r in "01"]
    try:
        for each in workers:
            assert each.wait(150) == 0
    finally:
        for each in workers:
            each.kill()
    return pickle.loads((folder / "seen.pickle").read_bytes())


def test_each_call_has_a_span_under_its_caller(seen):
    assert seen["results"] == [2, 7, 3, 7]
    caller, *spans = seen["calls"].events()
    assert [(span.name, span.outcome) for span in spans] == [
        ("rpc_async#slow(worker0 -> worker1)", "ok"),
        ("rpc_sync#aten::add(worker0 -> worker1)", "ok"),
        ("rpc_remote#slow(worker0 -> worker1)", "ok"),
        ("rpc_remote#abs(worker0 -> worker0)", "ok"),
        *[("rpc_async#fail(worker0 -> worker1)", "error")] * 2,
        ("rpc_remote#fail(worker0 -> worker1)", "ok"),
        ("rpc_async#slow(?)", "error"),
    ]
    assert all(span.cpu_parent is caller for span in spans)
    assert seen["undone"]


def test_errors_are_unchanged(seen):
    assert seen["errors"] == seen["plain errors"]


def test_a_span_lasts_until_the_answer(seen):
    spans = [span for span in seen["calls"].events() if "#slow(worker0" in span.name]
    assert [(span.duration_ns > 0.19e9, span.is_async) for span in spans] == [(True, True)] * 2


def test_with_torch_does_not_repeat_a_call(seen):
    names = [event.name for event in seen["with_torch"].events() if "rpc_" in event.name]
    assert names == ["rpc_async#aten::neg(worker0 -> worker1)"]


@pytest.mark.parametrize(("name", "expected"), [("inner", ["late"]), ("outer", ["early", "late"])])
def test_nested_profiles_on_the_server_come_back(seen, name, expected):
    prof, averages, events = seen[name]
    assert [(row.key, row.count) for row in averages] == [(key, 1) for key in expected]
    assert prof.key_averages() == averages
    assert [event.name for event in events] == expected


if __name__ == "__main__":
    worker(int(sys.argv[1]))
