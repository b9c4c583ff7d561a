import multiprocessing
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import pytest
from workloads import eventually, nap

import export
import instrument
from datapipes import IterableWrapper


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


@pytest.mark.parametrize("kind", ["thread", "process"])
@pytest.mark.parametrize("ordered", [True, False])
def test_it_grows_for_blocking_work_and_shrinks_for_a_fed_loop(kind, ordered):
    def alive():
        return len(
            multiprocessing.active_children() if kind == "process" else threading.enumerate()
        )

    before, seen = alive(), []
    source = IterableWrapper(range(10**6))
    items = iter(source.parallel_map(where, "auto", kind, ordered=ordered, buffer_size=20))
    eventually(lambda: seen.extend(islice(items, 50)) or alive() >= before + 8)
    eventually(lambda: seen.append(next(items)) or time.sleep(0.01) or alive() <= before + 4, 60)
    seen += islice(items, 20)
    items.close()
    numbers = [each[0] for each in seen]
    assert len(set(numbers)) == len(numbers) and (numbers == sorted(numbers) or not ordered)
    eventually(lambda: alive() <= before)


def test_the_report_says_what_was_chosen_and_why(tmp_path):
    pipe = IterableWrapper(range(600)).parallel_map(where, "auto", buffer_size=6).prefetch("auto")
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
