import io
import random
import tracemalloc
from itertools import islice

import numpy as np
import pytest

import export
import instrument
from datapipes import IterableWrapper, SequenceWrapper, StreamWrapper


def counted(source, calls):
    return source.map(lambda item: calls.append(item) or item)


def test_only_a_complete_pass_is_kept():
    calls = []
    pipe = counted(IterableWrapper("abc"), calls).in_memory_cache()
    assert list(islice(pipe, 2)) == ["a", "b"]
    assert list(pipe) == list(pipe) == list("abc")
    assert calls == list("ababc")


def test_an_empty_pass_is_kept_too():
    calls = []
    pipe = counted(IterableWrapper("a"), calls).filter(str.isdigit).in_memory_cache()
    assert (list(pipe), list(pipe), len(pipe), calls) == ([], [], 0, ["a"])


def test_the_length_is_known_once_loaded():
    pipe = IterableWrapper("a1").filter(str.isdigit).in_memory_cache()
    with pytest.raises(TypeError, match="until the cache is loaded"):
        len(pipe)
    assert len(list(pipe)) == len(pipe) == 1


@pytest.mark.parametrize(
    "make",
    [bytes, lambda n: {"x": [bytes(n)]}, lambda n: (0, np.zeros(n, np.uint8)[:])],
    ids=["bytes", "nested", "view"],
)
def test_size_bounds_the_memory_that_items_hold(make):
    calls = []
    numbers = counted(IterableWrapper(range(50)), calls)
    pipe = numbers.map(lambda number: (number, make(100_000))).in_memory_cache(size=1)
    tracemalloc.start()
    try:
        epochs = [[number for number, _ in pipe] for _ in range(2)]
        held = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert epochs == [list(range(50))] * 2
    assert calls == [*range(50), *range(40)]
    assert held < 2 * 2**20


def test_part_of_a_shuffled_epoch_is_not_mixed_with_another():
    pipe = IterableWrapper(range(100)).shuffle(seed=0).in_memory_cache(size=0.001)
    with pytest.warns(UserWarning, match="keeps nothing"):
        assert sorted(pipe) == sorted(pipe) == list(range(100))


def test_what_was_kept_for_another_share_is_not_served():
    sharded = IterableWrapper(range(4)).sharding_filter()
    pipe = sharded.in_memory_cache()
    assert list(pipe) == [0, 1, 2, 3]
    sharded.apply_sharding(2, 1)
    assert list(pipe) == [1, 3]


def test_spent_streams_are_not_served_again():
    source = IterableWrapper("a").map(lambda name: (name, StreamWrapper(io.BytesIO())))
    list(pipe := source.in_memory_cache())
    with pytest.raises(ValueError, match="open streams"):
        list(pipe)


def test_a_loop_that_stops_early_is_not_given_the_same_samples_for_ever():
    list(pipe := IterableWrapper(range(99)).shuffle().in_memory_cache())
    with pytest.raises(ValueError, match="Shuffle after the cache"):
        for _ in range(3):
            list(pipe.header(5))
    assert len({tuple(pipe.shuffle().header(5)) for _ in range(4)}) == 4


def test_a_loop_that_never_asks_for_the_end_fills_it():
    calls = []
    pipe = counted(IterableWrapper("abc"), calls).in_memory_cache()
    for _ in range(3):
        items = iter(pipe)
        assert [next(items) for _ in range(len(pipe))] == list("abc")
    assert calls == list("abc")


def test_a_cached_branch_is_never_paired_with_another_epoch():
    left, right = IterableWrapper(range(99)).map(lambda n: n + random.random()).fork(2)
    pairs = left.in_memory_cache().zip(right)
    assert all(a == b for a, b in pairs)
    with pytest.raises(ValueError, match="no longer fit the other branches"):
        next(iter(pairs))


def test_kept_items_do_not_take_the_key_of_another():
    source = IterableWrapper("abc").with_key(str).map(lambda name: bytes(400_000))
    list(pipe := source.in_memory_cache(size=1))
    with instrument.profile() as prof:
        list(pipe)
    rows = [r for r in export.to_arrow(prof).to_pylist() if r["name"] == "InMemoryCacheHolder"]
    assert [r["key"] for r in sorted(rows, key=lambda r: r["item"])][:3] == ["a", None, None]


@pytest.mark.parametrize(("size", "error"), [(-1, ValueError), ("1", TypeError)])
def test_a_bad_size_fails_when_the_pipe_is_built(size, error):
    with pytest.raises(error, match="size must be"):
        IterableWrapper([]).in_memory_cache(size)


def test_a_map_style_pipe_is_asked_once_for_each_index():
    calls = []
    pipe = counted(SequenceWrapper("abc"), calls).in_memory_cache()
    assert (pipe[2], list(pipe), len(pipe), calls) == ("c", list("abc"), 3, list("cab"))
    with pytest.raises(IndexError):
        pipe[3]
