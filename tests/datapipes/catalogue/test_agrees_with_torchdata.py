"""Each pipeline is built twice, from our pipes and from torchdata 0.9's, and compared."""

import asyncio
import collections
import copy
import inspect
import warnings

import numpy
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from oracle import torchdata_iter, torchdata_map
from torch.utils.data.graph_settings import apply_shuffle_settings

import datapipes

pytestmark = pytest.mark.filterwarnings("ignore")

small, flags, seeds = st.integers(1, 5), st.booleans(), st.integers(0, 2**32)
numbers = st.lists(st.integers(0, 20), max_size=30)
distinct_numbers = st.lists(st.integers(0, 20), unique=True)
nested = st.lists(st.lists(st.integers(0, 20), max_size=5), max_size=10)
keys = st.sampled_from("abcd")


class Library:
    """Called, it wraps data. Each call gets its own copy, as pipes may change rows in place."""

    def __init__(self, iter_pipes, map_pipes):
        self.iter, self.map = iter_pipes, map_pipes

    def __call__(self, data):
        return self.iter.IterableWrapper(copy.deepcopy(data))

    def table(self, data):
        return self.map.SequenceWrapper(data)


OURS, THEIRS = Library(datapipes.iter, datapipes.map), Library(torchdata_iter, torchdata_map)


def typed(item):
    """`item` with the name of each container's type, as a DataChunk equals a list."""
    if isinstance(item, torch.Tensor):
        return item.dtype, item.tolist()
    if isinstance(item, dict):
        return type(item).__name__, [(key, typed(value)) for key, value in item.items()]
    if isinstance(item, list | tuple):
        return type(item).__name__, [typed(part) for part in item]
    return item


def outcome(pipe):
    """The items, then the type of the error that ended them, if one did."""
    items = []
    torch.manual_seed(0)  # where both libraries take the seed that they are not given
    try:
        for item in pipe:
            items.append(typed(item))
    except Exception as error:
        return items, type(error)
    return items, None


def length(pipe):
    try:
        return len(pipe)
    except TypeError:
        return None


def agree(build, extra_length=False):
    ours, theirs = build(OURS), build(THEIRS)
    assert isinstance(ours, list) == isinstance(theirs, list)
    pairs = zip(ours, theirs, strict=True) if isinstance(ours, list) else [(ours, theirs)]
    for our, their in pairs:
        if length(their) is not None or not extra_length:
            assert length(our) == length(their)
        assert outcome(our) == outcome(their)


def residue(number):
    return number % 3


def first(row):
    return row[0]


async def total(*values):
    await asyncio.sleep(0)
    return repr(values)


SAME_NAMES = """
    BatchAsyncMapper BatchMapper BucketBatcher Collator Cycler Dropper Enumerator Flattener FullSync
    Grouper Header InBatchShuffler IndexAdder IterKeyZipper LengthSetter MapKeyZipper
    MapToIterConverter MaxTokenBucketizer MultiplexerLongest ParagraphAggregator PinMemory
    RandomSplitter Repeater RoundRobinDemultiplexer Rows2Columnar SampleMultiplexer Sampler
    ShardExpander ShuffledFlatMapper Slicer UnZipper map.IterToMapConverter map.UnZipper
"""


def parameters(cls):
    constructor = cls.__new__ if "__new__" in vars(cls) else cls.__init__
    return [
        (each.name, each.kind, "a function" if inspect.isroutine(each.default) else each.default)
        for each in list(inspect.signature(constructor).parameters.values())[1:]
        if not (each.name in ("seed", "size") and each.kind is each.KEYWORD_ONLY)  # ours alone
        and each.name != "sampler"
    ]


@pytest.mark.parametrize("name", SAME_NAMES.split())
def test_arguments_and_method_names(name):
    package, _, name = name.rpartition(".")
    our, their = (getattr(getattr(each, package or "iter"), name) for each in (OURS, THEIRS))
    assert parameters(our) == parameters(their)
    for their_base, our_base in [
        (torchdata_iter.IterDataPipe, datapipes.IterDataPipe),
        (torchdata_map.MapDataPipe, datapipes.MapDataPipe),
    ]:
        expected = {key for key, made in their_base.functions.items() if their in made.args}
        assert {key for key, cls in our_base.functions.items() if cls is our} == expected


@given(numbers, st.none() | small, st.integers(0, 4), st.integers(0, 4), flags)
def test_groupby(data, size, spare, slack, drop_remaining):
    options = {
        "group_size": size,
        "buffer_size": (size or 1) + spare,
        "guaranteed_group_size": max(1, size - slack) if size and slack else None,
        "drop_remaining": drop_remaining,
    }
    agree(lambda wrap: wrap(data).groupby(residue, **options))
    agree(lambda wrap: wrap(data).groupby(residue, keep_key=True, group_size=size))


Point = collections.namedtuple("Point", "x y")


@pytest.mark.parametrize(
    "row",
    [1, 0.5, "a", (1, "a"), Point(1, 2.0), {"x": [1, 2]}, numpy.ones(2), torch.ones(2), object],
)
def test_collate(row):
    agree(lambda wrap: wrap([row] * 5).batch(2).collate())
    agree(lambda wrap: wrap([row] * 5).batch(2).collate(len))
    agree(lambda wrap: wrap([row] * 5).batch(2).collate(collate_fn=len))


@pytest.mark.parametrize("row", [True, 0.5, (1, "a"), Point(1, 2.0), {"x": [1, 2]}, numpy.ones(2)])
def test_collation_without_torch_has_the_same_form(row):
    def as_tensors(item):
        if isinstance(item, numpy.ndarray):
            return torch.as_tensor(item)
        if isinstance(item, dict):
            return {key: as_tensors(value) for key, value in item.items()}
        if isinstance(item, list | tuple):
            return getattr(item, "_make", type(item))(map(as_tensors, item))
        return item

    ours = datapipes.iter.collating.collate_arrays([row] * 3)
    assert typed(as_tensors(ours)) == typed(torch.utils.data.default_collate([row] * 3))


@given(numbers.filter(len))
def test_sampler(data):
    agree(lambda wrap: wrap.iter.Sampler(wrap(data)))
    random = torch.utils.data.RandomSampler
    agree(lambda wrap: wrap.iter.Sampler(wrap(data), random, (), {"replacement": True}))


@given(numbers, small, st.sampled_from([None, 0, (1, 0), [1]]), small, flags)
def test_batch_maps(data, size, columns, concurrency, flatten):
    rows = [(number, -number) for number in data]
    agree(lambda wrap: wrap(rows).map_batches(lambda batch: batch[::-2], size, columns))
    for output in [None] if columns is None else [None, -1, 1]:
        options = (total, size, columns, output, concurrency, flatten)
        agree(lambda wrap, options=options: wrap(rows).async_map_batches(*options))


@given(nested, small, seeds)
def test_shuffled_flatmap(data, size, seed):
    rows = [(each, each[:1]) for each in data]
    agree(lambda wrap: wrap(data).shuffled_flatmap(buffer_size=size))
    agree(lambda wrap: wrap(data).shuffled_flatmap(reversed, None, size).set_seed(seed))
    agree(lambda wrap: wrap(rows).shuffled_flatmap(zip, (0, 1), size).set_seed(seed))
    agree(lambda wrap: wrap(data).shuffled_flatmap().set_shuffle(False))


sequences = st.lists(st.integers() | st.tuples(small, small) | st.lists(small), max_size=5)
positions = st.integers(1, 5) | st.lists(st.integers(0, 5), max_size=3)


def agree_or_refuse(row, method, *args):
    """Where torchdata warns that it has passed over a field, we raise."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        list(getattr(THEIRS([row]), method)(*args))
    if caught:
        with pytest.raises((LookupError, TypeError), match="use map"):
            list(getattr(OURS([row]), method)(*args))
    else:
        agree(lambda wrap: getattr(wrap([row, row]), method)(*args))


@given(sequences | sequences.map(tuple), positions)
def test_fields_of_sequences(row, indices):
    for method in ("drop", "slice", "flatten"):
        agree_or_refuse(row, method, indices)
    agree(lambda wrap: wrap([row]).flatten())
    agree(lambda wrap: wrap([row]).slice(-4, 5, 2))


@given(
    st.dictionaries(keys, small | st.dictionaries(keys, small)), keys | st.lists(keys, max_size=3)
)
def test_fields_of_dicts(row, indices):
    row = {  # keys that clash have a test of their own
        key: {key + inner: each for inner, each in value.items()} if type(value) is dict else value
        for key, value in row.items()
    }
    for method in ("drop", "slice", "flatten"):
        agree_or_refuse(row, method, indices)
    agree(lambda wrap: wrap([row]).flatten())


@pytest.mark.parametrize("method", ["drop", "slice", "flatten"])
@pytest.mark.parametrize("row", [(1, 2), (1,), {1: 2}, {"a": 2}, "ab"])
def test_fields_are_refused_where_torchdata_warns(method, row):
    agree_or_refuse(row, method, [1])


@given(numbers, st.integers(0, 40), small)
def test_counting_and_repeating(data, number, times):
    agree(lambda wrap: wrap(data).enumerate(number))
    agree(lambda wrap: wrap([{"x": each} for each in data]).add_index("at"))
    agree(lambda wrap: wrap(data).add_index())
    agree(lambda wrap: wrap(data).header(number))
    agree(lambda wrap: wrap(data).header(None))
    agree(lambda wrap: wrap(data).filter(bool).header())
    agree(lambda wrap: wrap(data).filter(bool).header(None))
    agree(lambda wrap: wrap(data).cycle(times - 1))
    agree(lambda wrap: wrap([*data, 0]).cycle().header(number))
    agree(lambda wrap: wrap(data).repeat(times + 1))
    agree(lambda wrap: wrap(data).set_length(number))


@given(
    st.lists(st.lists(st.dictionaries(keys, small) | st.lists(small, max_size=3), max_size=3)),
    st.none() | st.lists(keys, max_size=3),
)
def test_rows2columnar(batches, names):
    for batch in batches:
        columns, _ = outcome(THEIRS([batch]).rows2columnar(names))
        if any(len(values) != len(batch) for _, each in columns for _, (_, values) in each):
            assert outcome(OURS([batch]).rows2columnar(names)) == ([], ValueError)
        else:
            agree(lambda wrap, batch=batch: wrap([batch, batch]).rows2columnar(names))


@given(st.lists(st.tuples(st.sampled_from("ffg"), st.sampled_from(["", "a", "b", " "]))))
def test_lines_to_paragraphs(lines):
    agree(lambda wrap: wrap(lines).lines_to_paragraphs())
    agree(lambda wrap: wrap(lines).lines_to_paragraphs(tuple))


bounds = st.sampled_from(["0", "3", "00", "08", "11", "007", "012"])
spans = st.builds("{{{}..{}}}".format, bounds, bounds) | st.sampled_from(["{a..b}", "{", "x-"])


@given(st.lists(st.lists(spans, max_size=3).map("".join), max_size=3))
def test_shard_expand(patterns):
    agree(lambda wrap: wrap(patterns).shard_expand())


@given(distinct_numbers, st.lists(st.integers(0, 30), min_size=1, max_size=5))
def test_conversions(data, indices):
    agree(lambda wrap: wrap.table(data).to_iter_datapipe())
    agree(lambda wrap: wrap.table(data).to_iter_datapipe(indices))
    agree(lambda wrap: wrap(data).enumerate().to_map_datapipe().to_iter_datapipe())
    agree(lambda wrap: wrap(data).to_map_datapipe(lambda n: (n, -n)).to_iter_datapipe(indices))
    agree(lambda wrap: wrap(data).to_map_datapipe().to_iter_datapipe(indices))
    agree(lambda wrap: wrap(data).batch(2).to_map_datapipe().to_iter_datapipe(indices))


@given(nested.filter(len), st.lists(st.floats(0.1, 9), min_size=10, max_size=10), seeds)
def test_combining(streams, weights, seed):
    agree(lambda wrap: wrap(streams[0]).mux_longest(*map(wrap, streams[1:])))
    agree(lambda wrap: wrap(streams[0]).zip_longest(*map(wrap, streams[1:]), fill_value="-"))
    streams = [each or [0] for each in streams]  # here an empty source is an error
    agree(
        lambda wrap: wrap.iter.SampleMultiplexer(
            dict(zip(map(wrap, streams), weights, strict=False)), seed
        )
    )


@given(
    st.permutations(range(8)),
    st.permutations(range(8)) | numbers,
    st.none() | small,
    flags,
    st.sampled_from([None, max]),
)
def test_joins(data, references, size, keep_key, merge):
    agree(lambda wrap: wrap(data).zip_with_iter(wrap(references), int, None, keep_key, size, merge))
    agree(lambda wrap: wrap(data).enumerate().zip_with_iter(wrap(references), first, abs))
    agree(lambda wrap: wrap(data).zip_with_map(wrap.table(references), int, merge, keep_key))


@given(numbers, small, st.lists(st.integers(1, 3), max_size=2))
def test_splitting(data, count, skipped):
    rows = [(number, -number, str(number)) for number in data]
    agree(lambda wrap: wrap(rows).unzip(3, columns_to_skip=skipped))
    agree(lambda wrap: [each.to_iter_datapipe() for each in wrap.table(rows).unzip(3, skipped)])
    agree(lambda wrap: wrap(data).round_robin_demux(count))


@given(st.lists(small, min_size=1, max_size=4), st.integers(1, 40), seeds)
def test_random_split(counts, size, seed):
    weights = dict(enumerate(counts))
    agree(lambda wrap: wrap(range(sum(counts))).random_split(weights, seed))
    agree(lambda wrap: wrap(range(size)).random_split(weights, seed))
    agree(lambda wrap: wrap(range(size)).random_split(weights, 0, 50, 0).override_seed(seed))


@given(nested, seeds)
def test_in_batch_shuffle(batches, seed):
    agree(lambda wrap: wrap(batches).in_batch_shuffle())
    agree(lambda wrap: wrap(batches).in_batch_shuffle().set_seed(seed))
    agree(lambda wrap: wrap(batches).in_batch_shuffle().set_shuffle(False))


@given(numbers, small, flags, small, small, st.sampled_from([None, sorted]), flags)
def test_bucketbatch(data, size, drop_last, batch_num, bucket_num, sort_key, in_batch):
    def build(wrap):
        return wrap(data).bucketbatch(size, drop_last, batch_num, bucket_num, sort_key, in_batch)

    if sort_key is None or bucket_num == 1:  # else torchdata has two shuffles with a seed each
        agree(build, extra_length=True)
    theirs = apply_shuffle_settings(build(THEIRS), False)
    assert outcome(build(OURS).set_shuffle(False)) == outcome(theirs)


@given(st.lists(st.text("ab", max_size=9), max_size=40), st.integers(6, 20), small, small, flags)
def test_max_token_bucketize(words, tokens, shortest, size, padding):
    fitting = [word for word in words if len(word) <= tokens]  # here the others are an error
    agree(lambda wrap: wrap(fitting).max_token_bucketize(tokens, include_padding=padding))
    options = (tokens, lambda word: len(word) / 2, shortest / 4, 3, size, padding)
    agree(lambda wrap: wrap(words).max_token_bucketize(*options))
