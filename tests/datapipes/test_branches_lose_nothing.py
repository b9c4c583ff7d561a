from concurrent.futures import ThreadPoolExecutor

import pytest

from datapipes import IterableWrapper


def test_overflow_names_the_lagging_branch_and_keeps_every_item():
    ahead, _, behind = map(iter, IterableWrapper(range(9)).fork(3, buffer_size=4))
    del _
    taken = [next(ahead) for _ in range(4)]
    with pytest.raises(BufferError, match=r"branch 2 lags behind branch 0.*raise buffer_size"):
        next(ahead)
    assert [next(behind) for _ in range(5)] == [0, 1, 2, 3, 4]
    assert taken + list(ahead) == list(range(9))
    assert list(behind) == [5, 6, 7, 8]


def test_demux_overflow():
    even, odd = IterableWrapper(range(20)).demux(2, lambda item: item % 2, buffer_size=3)
    with pytest.raises(BufferError, match="demux: branch 1 lags"):
        list(even)
    assert list(odd) == list(range(1, 20, 2))


@pytest.mark.parametrize("buffer_size", [10, -1])
def test_threads_may_read_a_branch_each(buffer_size):
    source = IterableWrapper(range(6000)).map(abs)
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(list, source.fork(3, buffer_size))) == [list(range(6000))] * 3
        thirds = source.demux(3, lambda item: item % 3, buffer_size=buffer_size)
        assert list(pool.map(list, thirds)) == [list(range(n, 6000, 3)) for n in range(3)]


def test_both_branches_may_be_prefetched_for_several_epochs():
    left, right = IterableWrapper(range(2000)).shuffle().fork(2)
    pipe = left.prefetch(7).zip(right.prefetch(3))
    for _ in range(3):
        pairs = list(pipe)
        assert len(pairs) == 2000 and all(a == b for a, b in pairs)


def test_a_failed_source_fails_every_branch_at_its_place():
    for branch in IterableWrapper([1, 0]).map(lambda item: 1 // item).fork(2):
        iterator = iter(branch)
        assert next(iterator) == 1
        with pytest.raises(ZeroDivisionError):
            next(iterator)


def test_copies():
    left, right = IterableWrapper([[[1]]]).fork(2, copy="deep")
    next(iter(left))[0].clear()
    assert list(right) == [[[1]]]


@pytest.mark.parametrize("look", ["peek", "peek and keep", "read one branch"])
def test_a_look_at_one_branch_does_not_mispair_later_epochs(look):
    left, right = IterableWrapper(range(30)).shuffle().fork(2)
    iterator = iter(right)
    list(iterator) if look == "read one branch" else next(iterator)
    pipe = left.zip(right)
    if look == "peek":
        del iterator
        pipe = left.map(abs).zip(right.map(abs))  # each opens its branch only when it is read
    for _ in range(3):
        assert sorted(pipe) == [(n, n) for n in range(30)]


def test_a_branch_that_was_read_alone_does_not_mispair_the_next_epoch():
    left, right = IterableWrapper(range(30)).shuffle().fork(2)
    list(right)
    pipe = left.map(abs).zip(right.map(abs))
    assert sorted(pipe) == sorted(pipe) == [(n, n) for n in range(30)]


def test_loops_over_branches_that_fall_out_of_step_are_an_error():
    left, right = IterableWrapper(range(30)).shuffle().fork(2)
    next(lefts := iter(left))
    list(right)
    rights = iter(right)
    next(rights)
    with pytest.raises(RuntimeError, match="no longer correspond"):
        next(lefts)


def test_a_header_on_one_branch_does_not_give_its_sibling_another_pass():
    for _ in range(5):
        few, rest = IterableWrapper(range(20)).shuffle().round_robin_demux(2)
        pipe = few.header(10).concat(rest)
        assert sorted(pipe) == sorted(pipe) == list(range(20))
