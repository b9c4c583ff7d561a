"""A state goes on exactly, or is refused. It has the same keys at every moment, and no samples."""

import functools
import io
import json
import random
from itertools import islice

import numpy as np
import pytest
from resumed import assert_resumes, resumed

from datapipes import IterableWrapper, IterDataPipe, ResumeError, SampleMultiplexer


def state_after(pipe, items):
    list(islice(iterator := iter(pipe), items))
    return iterator.state_dict()


def numbers(count=400):
    return IterableWrapper(range(count))


def scaled(number, by=1):
    return number * by


def table(**options):
    return numbers(1).map(lambda n: ("a.csv", io.StringIO("a;b\n1;2\n"))).parse_csv(**options)


OTHERS = {
    "records": lambda n: IterableWrapper([{"text": "a"}, {"text": f"b{n}"}]),
    "pairs": lambda n: IterableWrapper([["a.jpg", 0], ["b.jpg", n]]),
    "paths in an array": lambda n: IterableWrapper(np.array(["a.jpg", f"{n}.jpg"])),
    "numbers in an array": lambda n: IterableWrapper(np.arange(9) * n),
    "a partial's keyword": lambda n: numbers().map(functools.partial(scaled, by=n)),
    "a partial's argument": lambda n: numbers().map(functools.partial(scaled, n)),
    "a parser's option": lambda n: table(delimiter=";,"[n - 1]),
}


@pytest.mark.parametrize("name", OTHERS)
def test_a_state_is_refused_for_other_data_and_arguments(name):
    state = state_after(OTHERS[name](1), 1)
    assert len(list(resumed(OTHERS[name](1), state))) == len(list(iter(OTHERS[name](1)))) - 1
    with pytest.raises(ResumeError, match=r"stage \d"):
        resumed(OTHERS[name](2), state)


@pytest.mark.parametrize("items", [["a diagnosis", "a name"], [{"note": "a diagnosis"}] * 2])
def test_a_state_holds_no_samples_text(items):
    pipe = IterableWrapper(items).shuffle().map(functools.partial(max, key=len, default="a name"))
    text = json.dumps(state_after(pipe, 1))
    assert "diagnosis" not in text and "a name" not in text


@pytest.mark.parametrize(
    "name", ["https://h/a b?key=hunter2", "pipe:curl -u me:hunter2 https://h/a"]
)
def test_a_state_holds_no_secret_and_loads_with_a_new_one(name):
    def build(name):
        files = IterableWrapper([name]).map(lambda name: (name, io.StringIO("a\nb\n")))
        return files.readlines(return_path=False)

    assert "hunter2" not in json.dumps(state := state_after(build(name), 1))
    assert list(resumed(build(name.replace("hunter2", "renewed")), state)) == ["b"]


def keys_of(value):
    return {key: keys_of(each) for key, each in value.items()} if type(value) is dict else None


def test_the_keys_of_a_state_never_vary():
    left, right = numbers(30).shuffle().fork(2)
    items = iter(SampleMultiplexer({left.zip(right): 1, numbers(5).cycle(2): 1}).batch(2))
    states = [items.state_dict(), *(items.state_dict() for _ in items), items.state_dict()]
    shapes = [(keys_of(state), [keys_of(share) for share in state["shares"]]) for state in states]
    assert shapes == shapes[:1] * 22


@pytest.mark.parametrize(
    "build",
    [
        lambda: numbers(9).shuffle(seed=0).cycle().header(12),
        lambda: SampleMultiplexer({numbers(5).shuffle(seed=1): 1, numbers(4): 1}, seed=0),
        lambda: (lambda a, b: a.zip(b).cycle(2).map(list))(*numbers(5).shuffle(seed=0).fork(2)),
    ],
)
@pytest.mark.parametrize("epoch", [0, 1])
def test_later_epochs_are_right_after_a_state_near_the_end(build, epoch):
    assert_resumes(build, epoch=epoch)


class Schedule(IterDataPipe):
    def __init__(self, stop_epoch):
        self.stop_epoch, self.epoch = stop_epoch, 0

    def __iter__(self):
        self.epoch += 1
        yield from range(9)


def test_loading_restores_a_count_of_epochs_but_no_setting():
    list(pipe := Schedule(10))
    list(resumed(longer := Schedule(20), state_after(pipe, 3)))
    assert (longer.stop_epoch, longer.epoch) == (20, 2)


def mixed_up(items):
    return random.sample(items := list(items), len(items))


class MixedUp(IterDataPipe):
    def __iter__(self):
        return iter(mixed_up(range(400)))


def coin(item):
    return random.random() < 0.5


def lines_of(number):
    yield from np.random.permutation(100).tolist()


RANDOM = {
    "a pipe": MixedUp,
    "apply": lambda: numbers().apply(mixed_up),
    "a filter": lambda: numbers().filter(coin).shuffle(buffer_size=20),
    "a list": lambda: numbers(4).flatmap(lambda n: mixed_up(range(100))),
    "a generator": lambda: numbers(4).flatmap(lines_of),
    "interleaved": lambda: numbers(4).shuffled_flatmap(lines_of, buffer_size=2),
    "a classifier": lambda: (lambda a, b: a.concat(b))(*numbers().demux(2, coin)),
}


@pytest.mark.parametrize("name", RANDOM)
def test_draws_that_decide_which_items_come_are_refused(name):
    state = state_after(RANDOM[name](), 30)
    with pytest.raises(ResumeError, match=r"lose some.* and repeat others"):
        next(resumed(RANDOM[name](), state))


@pytest.mark.parametrize(
    "build",
    [
        lambda: numbers().map(lambda n: (n, random.random())).shuffle(buffer_size=20),
        lambda: numbers(100).flatmap(lambda n: [(4 * n + at, random.random()) for at in range(4)]),
    ],
)
def test_draws_that_only_augment_are_not(build):
    given = list(islice(items := iter(build()), 30))
    rest = list(resumed(build(), items.state_dict()))
    assert sorted(number for number, _ in given + rest) == list(range(400))


@pytest.mark.parametrize(
    "after",
    [
        lambda rows: rows.filter(lambda row: len(row) < 5).shuffle(buffer_size=100),
        lambda rows: rows.bucketbatch(2, sort_key=functools.partial(sorted, key=len)),
        lambda rows: rows.pack(16).shuffle(buffer_size=50),
    ],
)
def test_a_random_map_that_changes_what_a_later_stage_decides_is_refused(after):
    def build(longest):
        return after(numbers(2000).map(lambda n: [n] * random.randint(4, longest)))

    random.seed(0)
    with pytest.raises(ResumeError, match="changes items at random"):
        next(resumed(build(9), state_after(build(9), 30)))
    list(islice(items := iter(build(4)), 30))
    assert list(resumed(build(4), items.state_dict())) == list(items)


def test_the_splits_of_a_source_that_shuffles_itself_never_overlap():
    train, test = MixedUp().random_split({"train": 3, "test": 1}, seed=0, total_length=400)
    list(train)
    with pytest.raises(ValueError, match="splits would overlap"):
        next(iter(test))
