import multiprocessing
import pickle
import random
from concurrent.futures import Executor, Future, ProcessPoolExecutor, ThreadPoolExecutor
from itertools import islice

import numpy
import pytest
from resumed import resumed

from datapipes import IterableWrapper


def draw(item):
    return item, random.random(), numpy.random.rand()


def pool(workers=2, seed=7, **options):
    return IterableWrapper(range(12)).parallel_map(draw, workers, "process", seed=seed, **options)


def test_draws_are_the_same_however_the_work_is_spread():
    expected = list(pool(1))
    assert len({number for _, *numbers in expected for number in numbers}) == 24
    assert list(pool(3)) == list(pool("auto")) == sorted(pool(ordered=False)) == expected
    with ProcessPoolExecutor(2, multiprocessing.get_context("fork")) as executor:
        assert list(pool(executor=executor)) == expected
    assert not set(expected) & set(pool(seed=8))
    assert not set(pool(seed=None)) & set(pool(seed=None))


def test_each_epoch_has_draws_of_its_own_in_every_run():
    pipe, again = pool(), pool(3)
    first, second = list(pipe), list(pipe)
    assert not set(first) & set(second)
    assert [list(again), list(again)] == [first, second]


@pytest.mark.parametrize("ordered", [True, False])
@pytest.mark.parametrize("cut", [1, 5])
def test_draws_go_on_after_a_resume(ordered, cut):
    """The shuffle asks for scattered items again."""
    iterator = iter(pool(ordered=ordered).shuffle(buffer_size=4, seed=0))
    first = list(islice(iterator, cut))
    again = pool(3, ordered=ordered).shuffle(buffer_size=4, seed=0)
    assert sorted([*first, *resumed(again, iterator.state_dict())]) == list(pool())


def test_a_library_is_seeded_whenever_it_is_loaded(python):
    python("""
        import sys
        from datapipes import IterableWrapper

        def draw(item):
            import numpy
            return numpy.random.rand()

        def run(workers, how):
            items = IterableWrapper(range(4))
            return list(items.parallel_map(draw, workers, "process", start_method=how, seed=0))

        if __name__ == "__main__":
            late = run(2, "fork")
            assert "numpy" not in sys.modules
            import numpy.random
            assert late == run(1, "spawn") == run(1, "fork") and len(set(late)) == 4
    """)


class Pickling(Executor):
    """Runs a copy of each call in this process."""

    def submit(self, function, work, *args):
        future = Future()
        future.set_result(function(pickle.loads(pickle.dumps(work)), *args))
        return future


def test_this_process_keeps_its_generators():
    def states():
        return random.getstate(), numpy.random.get_state()[1].tolist()

    before = states()
    with ThreadPoolExecutor(1) as threads:
        for options in {}, {"kind": "process"}, {"executor": threads}, {"executor": Pickling()}:
            assert list(IterableWrapper([-1]).parallel_map(abs, 1, seed=1, **options)) == [1]
    assert states() == before


def test_a_seed_is_an_integer():
    with pytest.raises(TypeError, match="seed must be an integer"):
        pool(seed="7")
