"""A user's pipe with a state answers for its inputs, and is refused if it starts them again."""

from itertools import chain, islice

import pytest
from more_itertools import chunked
from resumed import assert_resumes, resumed

from datapipes import IterableWrapper, IterDataPipe, ResumeError


class Counts(IterDataPipe):
    def __init__(self, *sources, body=chain):
        self.sources, self.body, self.count = sources, body, 0

    def __iter__(self):
        for item in self.body(*self.sources):
            self.count += 1
            yield item

    def state_dict(self):
        return self.count

    def load_state_dict(self, state):
        self.count = state


class Skips(Counts):
    def __iter__(self):
        for item in islice(self.body(*self.sources), self.count, None):
            self.count += 1
            yield item
        self.count = 0


class Asks(Counts):
    """As in docs/resuming.md."""

    items = saved = None

    def __iter__(self):
        self.items, saved, self.saved = iter(self.sources[0]), self.saved, None
        if saved is not None:
            self.items.load_state_dict(saved)
        yield from self.items
        self.items = None

    def state_dict(self):
        return {"input": self.items and self.items.state_dict()}

    def load_state_dict(self, state):
        self.saved = state["input"]


def numbers(count=100):
    return IterableWrapper(range(count))


SHAPES = {
    "the last stage": lambda kind: kind(numbers()),
    "before a map": lambda kind: kind(numbers()).map(str),
    "before a shuffle": lambda kind: kind(numbers()).shuffle(buffer_size=8, seed=0),
    "batches": lambda kind: kind(numbers(), body=lambda items: chunked(items, 4)).map(sum),
    "two inputs": lambda kind: kind(numbers(5), numbers()).batch(2).map(sum),
    "several laps": lambda kind: kind(numbers(30), body=lambda one: chain(one, one)).map(str),
}


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("cut", [2, 7, 20])
def test_one_that_starts_its_input_again_is_refused(shape, cut):
    list(islice(iterator := iter(SHAPES[shape](Counts)), cut))
    again = resumed(SHAPES[shape](Counts), iterator.state_dict())
    if (shape, cut) == ("before a shuffle", 2):  # the buffer still holds the first item
        assert list(again) == list(iterator)
        return
    with pytest.raises(ResumeError, match="Counts reads its input from the start again"):
        list(again)


@pytest.mark.parametrize("shape", SHAPES)
def test_one_that_goes_on_where_it_was_resumes(shape):
    assert len(assert_resumes(lambda: SHAPES[shape](Skips))) >= 25


@pytest.mark.parametrize("shape", ["the last stage", "before a map", "before a shuffle"])
@pytest.mark.parametrize("epoch", [0, 1])
def test_one_that_keeps_its_inputs_state_resumes(shape, epoch):
    def kind(source):
        return Asks(source.shuffle(buffer_size=4, seed=1))

    assert len(assert_resumes(lambda: SHAPES[shape](kind), epoch=epoch)) == 100
