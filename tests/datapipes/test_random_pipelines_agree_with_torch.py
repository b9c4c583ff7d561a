import operator

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import datapipes as theirs
from workloads import assert_spans_nest, rows

import datapipes as ours
import instrument

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


def weight(item):
    return sum(map(weight, item)) if isinstance(item, list | tuple) else item


def is_even(item):
    return weight(item) % 2 == 0


def parity(item):
    return weight(item) % 2


def sharded(pipe, n):
    pipe = pipe.sharding_filter()
    pipe.apply_sharding(n + 1, n // 2)
    return pipe


def joined(how, branches):
    return getattr(branches[0], how)(*branches[1:])


STAGES = {
    "map": lambda pipe, n, source: pipe.map(weight),
    "columns": lambda pipe, n, source: (
        pipe.map(weight).zip(source(9), source(7)).map(operator.add, (0, 2), [None, -1, 1][n % 3])
    ),
    "filter": lambda pipe, n, source: pipe.filter(is_even),
    "batch": lambda pipe, n, source: pipe.batch(n, drop_last=n % 2 == 0),
    "unbatch": lambda pipe, n, source: pipe.unbatch(n % 3 - 1),
    "shuffle": lambda pipe, n, source: pipe.shuffle(buffer_size=n * 2).set_seed(n),
    "concat": lambda pipe, n, source: pipe.concat(source(n)),
    "mux": lambda pipe, n, source: pipe.mux(source(3 * n)),
    "zip": lambda pipe, n, source: source(4 * n).zip(pipe),
    "fork": lambda pipe, n, source: joined(["zip", "mux", "concat"][n % 3], pipe.fork(2 + n % 2)),
    "demux": lambda pipe, n, source: joined("concat", pipe.demux(2, parity)),
    "shard": lambda pipe, n, source: sharded(pipe, n),
}
MAP_STAGES = {
    "map": lambda pipe, n, source: pipe.map(weight),
    "batch": lambda pipe, n, source: pipe.batch(n, drop_last=n % 2 == 0),
    "concat": lambda pipe, n, source: pipe.concat(source(n)),
    "zip": lambda pipe, n, source: pipe.zip(source(4 * n)),
}


def recipes(stages):
    step = st.tuples(st.sampled_from(sorted(stages)), st.integers(1, 4))
    return st.tuples(st.integers(0, 20), st.lists(step, max_size=6))


def build(wrapper, stages, recipe):
    def source(length):
        return wrapper(list(range(length)))

    pipe = source(recipe[0])
    for name, n in recipe[1]:
        pipe = stages[name](pipe, n, source)
    return pipe


def outcome(function, pipe):
    try:
        return function(pipe)
    except (TypeError, IndexError) as error:
        return type(error)


def everything(pipe):
    return [item for item in pipe]  # noqa: C416 (list() would ask for the length)


@given(recipes(STAGES), st.booleans())
def test_iterable_pipelines(recipe, recording):
    oracle = build(theirs.iter.IterableWrapper, STAGES, recipe)
    pipe = build(ours.IterableWrapper, STAGES, recipe)
    assert outcome(len, pipe) == outcome(len, oracle)
    with instrument.profile(recording) as prof:
        assert outcome(everything, pipe) == outcome(everything, oracle)
    assert_spans_nest(prof)
    for stage in prof.stages():
        spans = rows(prof, stage_id=stage.stage_id)
        assert stage.items == sum(span["outcome"] == "ok" for span in spans)
        assert stage.self_ns == sum(span["self_ns"] for span in spans)


@given(recipes(MAP_STAGES), st.integers(0, 99))
def test_map_style_pipelines(recipe, seed):
    oracle = build(theirs.map.SequenceWrapper, MAP_STAGES, recipe)
    pipe = build(ours.SequenceWrapper, MAP_STAGES, recipe)
    assert len(pipe) == len(oracle)
    with instrument.profile() as prof:
        assert list(pipe) == [oracle[index] for index in range(len(oracle))]
        assert list(pipe.shuffle().set_seed(seed)) == list(oracle.shuffle().set_seed(seed))
    assert_spans_nest(prof)


def test_torchs_seed_gives_torchs_order():
    orders = []
    for wrapper in (ours.IterableWrapper, theirs.iter.IterableWrapper):
        torch.manual_seed(3)
        pipe = wrapper(range(30)).shuffle()
        orders.append([list(pipe), list(pipe)])
    assert orders[0] == orders[1] and orders[0][0] != orders[0][1]
