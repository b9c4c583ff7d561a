"""No stage changes an item that it is given: a cache, a branch or the user may hold it too."""

import collections
from collections.abc import MutableMapping

import numpy
import pytest
from every_case import CASES

from datapipes import IterableWrapper, IterDataPipe, MapDataPipe
from datapipes.core.graph import sources_first

Pair = collections.namedtuple("Pair", "x y")


class Wrapper(MutableMapping):
    __slots__ = ("inner",)

    def __init__(self, inner):
        self.inner = inner

    def __getitem__(self, key):
        return self.inner[key]

    def __setitem__(self, key, value):
        self.inner[key] = value

    def __delitem__(self, key):
        del self.inner[key]

    def __iter__(self):
        return iter(self.inner)

    def __len__(self):
        return len(self.inner)


class Attributes(dict):
    def __init__(self, *args):
        super().__init__(*args)
        self.__dict__ = self


class Subclass(list):
    pass


MAPPINGS = [
    dict,
    collections.OrderedDict,
    collections.UserDict,
    collections.ChainMap,
    lambda fields: collections.defaultdict(list, fields),
    Attributes,
    Wrapper,
    lambda fields: Wrapper(Wrapper(fields)),
]
SEQUENCES = [
    list,
    tuple,
    Pair._make,
    Subclass,
    collections.UserList,
    collections.deque,
    numpy.array,
]


async def negated(number):
    return -number


STAGES = {
    "map": lambda pipe, column: pipe.map(lambda number: -number, column),
    "threadpool_map": lambda pipe, column: pipe.threadpool_map(lambda number: -number, column),
    "async_map_batches": lambda pipe, column: pipe.async_map_batches(negated, 1, column),
}


def only(row):
    return IterableWrapper([row], deepcopy=False)


@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize("kind", MAPPINGS + SEQUENCES)
def test_a_column_is_stored_in_a_new_row_of_the_same_type(kind, stage):
    row = kind({0: 1, 1: 2} if kind in MAPPINGS else [1, 2])
    [new] = STAGES[stage](only(row), 0)
    assert type(new) is type(row)
    assert (row[0], row[1], new[0], new[1]) == (1, 2, -1, 2)


@pytest.mark.parametrize("kind", MAPPINGS)
def test_fields_are_added_and_removed_in_a_new_row_and_values_are_not_copied(kind):
    row = kind({"x": 1, "y": 2, "large": (large := [0])})
    [summed], [numbered] = only(row).map(max, ("x", "y")), only(row).add_index()
    assert dict(row) == {"x": 1, "y": 2, "large": [0]}
    assert dict(summed) == {"x": 2, "large": [0]} and dict(numbered) == {**row, "index": 0}
    assert type(numbered) is type(row) and numbered["large"] is summed["large"] is large


def test_keys_that_are_attributes_stay_so():
    [new] = only(Attributes({"x": 1})).map(str, "x")
    assert new.x == "1"


def test_a_tensor_is_a_row_too():
    row = pytest.importorskip("torch").ones(2)
    [new] = only(row).map(lambda value: -value, 0)
    assert (row.tolist(), new.tolist()) == ([1, 1], [-1, 1])


def test_a_view_that_cannot_be_copied_is_refused_and_its_table_stays():
    table = {"x": [1]}

    class View:
        def __getitem__(self, column):
            return table[column][0]

        def __setitem__(self, column, value):
            table[column][0] = value

    with pytest.raises(TypeError, match="__copy__"):
        list(only(View()).map(str, "x"))
    assert table == {"x": [1]}


def snapshot(item):
    if isinstance(item, dict):
        return {key: snapshot(value) for key, value in item.items()}
    return list(map(snapshot, item)) if isinstance(item, list | tuple) else id(item)


class Watched(IterDataPipe):
    def __init__(self, source, seen):
        self.source, self.note = source, seen.append

    def __iter__(self):
        for item in self.source:
            self.note((item, snapshot(item)))
            yield item

    def __len__(self):
        return len(self.source)


@pytest.mark.parametrize("name", sorted(CASES))
def test_no_pipe_changes_what_it_takes(name, tmp_path):
    pipe, seen = CASES[name](tmp_path, 14), []
    for each, _ in list(sources_first([pipe])):
        for attribute in ("datapipe", "source_datapipe"):
            if isinstance(source := vars(each).get(attribute), IterDataPipe):
                setattr(each, attribute, Watched(source, seen))
    is_map = isinstance(pipe, MapDataPipe)
    assert [pipe[index] for index in range(len(pipe))] if is_map else list(pipe)
    assert [snapshot(item) for item, _ in seen] == [before for _, before in seen]
