import multiprocessing
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from types import SimpleNamespace

import pytest
from workloads import eventually, nap

import export
import instrument
from datapipes import IterableWrapper
from datapipes.pools.sizing import PoolSizer
from instrument.base.sizes import Why


def build(size, kind="thread", items=400):
    source = IterableWrapper(range(items)).shuffle(buffer_size=20, seed=3)
    return source.parallel_map(nap, size, kind).shuffle(buffer_size=5, seed=4).prefetch(size)


@pytest.mark.parametrize("kind", ["thread", "process"])
def test_items_epochs_and_states_are_those_of_a_fixed_size(kind):
    fixed, auto = build(8), build("auto", kind)
    assert [list(auto), list(auto)] == [list(fixed), list(fixed)]
    head = list(islice(items := iter(auto), 250))
    (again := iter(build(3))).load_state_dict(items.state_dict())
    items.close()
    assert head + list(again) == list(fixed)


def where(item):
    time.sleep(0.01)
    return item, os.getpid(), threading.get_ident()


def test_it_tries_more_threads_for_a_loop_that_waits():
    items, workers = iter(IterableWrapper(range(10**6)).parallel_map(where, "auto")), set()
    eventually(lambda: workers.update(e[1:] for e in islice(items, 50)) or len(workers) > 1)
    items.close()


@pytest.fixture
def sizer(monkeypatch):
    """Pools take its `size` whatever they measure. test_sizing.py has the real choices."""

    def update(own, window, room):
        told.windows.append(window)
        own.size, own.why = told.size, Why.MOST
        return own.size

    told = SimpleNamespace(size=1, windows=[])
    monkeypatch.setattr(PoolSizer, "update", update)
    return told


@pytest.mark.parametrize("kind", ["thread", "process"])
def test_the_sizer_is_told_the_calls_the_wait_and_the_loops_own_time(kind, sizer):
    items = iter(IterableWrapper(range(10**6)).parallel_map(where, "auto", kind))
    eventually(lambda: nap(next(items)) and len(sizer.windows) > 1)
    items.close()
    for window in sizer.windows:
        assert window.cpu < window.busy >= 0.01 * window.items > 0
        assert window.seconds - window.waited >= 0.002
    assert any(window.waited for window in sizer.windows)


@pytest.mark.parametrize("kind", ["thread", "process"])
@pytest.mark.parametrize("ordered", [True, False])
def test_it_grows_and_shrinks_as_the_sizer_says(kind, ordered, sizer):
    def alive():
        return len(
            multiprocessing.active_children() if kind == "process" else threading.enumerate()
        )

    before, seen = alive(), []
    source = IterableWrapper(range(10**6))
    items = iter(source.parallel_map(where, "auto", kind, ordered=ordered, buffer_size=20))
    sizer.size = 8
    eventually(lambda: seen.append(next(items)) or alive() >= before + 8)
    sizer.size = 2
    eventually(lambda: seen.append(next(items)) or alive() <= before + 4)
    seen += islice(items, 20)
    items.close()
    numbers = [each[0] for each in seen]
    assert len(set(numbers)) == len(numbers) and (numbers == sorted(numbers) or not ordered)
    eventually(lambda: alive() <= before)


def test_the_report_says_what_was_chosen_and_why(tmp_path, sizer):
    sizer.size = 6
    pipe = IterableWrapper(range(100)).parallel_map(where, "auto", buffer_size=6).prefetch("auto")
    with instrument.profile() as prof:
        list(pipe)
    for each in prof, export.read_parquet(export.to_parquet(prof, tmp_path / "run.parquet")):
        report = " ".join(each.report().split())
        assert "ParallelMapper(where) chose 6 threads: that is the most that it takes" in report
        assert "Prefetcher chose a buffer of" in report


def test_an_error_comes_in_its_place():
    items = iter(IterableWrapper(range(-300, 9)).parallel_map(lambda n: nap(1 / n), "auto"))
    assert len(list(islice(items, 300))) == 300
    with pytest.raises(ZeroDivisionError):
        next(items)


def test_bad_sizes():
    source = IterableWrapper([])
    with pytest.raises(TypeError, match='"auto"'):
        source.prefetch("many")
    with ThreadPoolExecutor() as executor, pytest.raises(ValueError, match="executor"):
        source.parallel_map(abs, "auto", executor=executor)
