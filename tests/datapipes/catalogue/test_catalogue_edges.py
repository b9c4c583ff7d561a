"""What has no oracle in torchdata: our own pipes, our errors, and where we differ on purpose."""

import asyncio
import collections
import itertools
import threading

import more_itertools
import pytest
from hypothesis import given
from hypothesis import strategies as st

import export
import instrument
from datapipes import IterableWrapper, IterDataPipe, SampleMultiplexer, Sampler, SequenceWrapper
from datapipes.iter.collating import collate_arrays
from datapipes.iter.pinning import pin

PIPE, TABLE = IterableWrapper(range(6)), SequenceWrapper([(1, 2)])
UNSIZED = PIPE.filter(bool)


async def echo(item):
    return item


BAD_ARGUMENTS = [
    ("group_key_fn", lambda: PIPE.groupby(3)),
    ("group_size", lambda: PIPE.groupby(abs, group_size=0)),
    ("buffer_size", lambda: PIPE.groupby(abs, group_size=5, buffer_size=4)),
    ("guaranteed_group_size", lambda: PIPE.groupby(abs, guaranteed_group_size=2)),
    ("conversion", lambda: PIPE.collate({"x": abs})),
    ("collate_fn", lambda: PIPE.collate(collate_fn=lambda: 0)),
    ("datapipe", lambda: Sampler(UNSIZED)),
    ("sampler", lambda: Sampler(PIPE, lambda data_source: 3)),
    ("batch_size", lambda: PIPE.map_batches(list, 0)),
    ("async_fn", lambda: PIPE.async_map_batches(abs, 2)),
    ("output_col", lambda: PIPE.async_map_batches(echo, 2, output_col=1)),
    ("max_concurrency", lambda: PIPE.async_map_batches(echo, 2, max_concurrency=0)),
    ("buffer_size", lambda: PIPE.shuffled_flatmap(buffer_size=0)),
    ("indices", lambda: PIPE.drop({1})),
    ("step", lambda: PIPE.slice(0, 2, 0)),
    ("stop", lambda: PIPE.slice(0, "2")),
    ("starting_index", lambda: PIPE.enumerate(0.5)),
    ("limit", lambda: PIPE.header(-1)),
    ("count", lambda: PIPE.cycle(-1)),
    ("times", lambda: PIPE.repeat(1)),
    ("length", lambda: PIPE.set_length(-1)),
    ("column_names", lambda: PIPE.rows2columnar("xy")),
    ("joiner", lambda: PIPE.lines_to_paragraphs("\n")),
    ("key_value_fn", lambda: PIPE.to_map_datapipe(lambda key, value: 0)),
    ("indices", lambda: TABLE.to_iter_datapipe(3)),
    ("datapipes", lambda: PIPE.mux_longest(3)),
    ("datapipes", lambda: PIPE.zip_longest([1])),
    ("pipes_to_weights_dict", lambda: SampleMultiplexer({})),
    ("pipes_to_weights_dict", lambda: SampleMultiplexer({PIPE: 0})),
    ("pipes_to_weights_dict", lambda: SampleMultiplexer({PIPE: float("nan")})),
    ("pipes_to_weights_dict", lambda: SampleMultiplexer([PIPE])),
    ("ref_datapipe", lambda: PIPE.zip_with_iter([1], abs)),
    ("merge_fn", lambda: PIPE.zip_with_iter(PIPE, abs, merge_fn=lambda pair: 0)),
    ("map_datapipe", lambda: PIPE.zip_with_map(PIPE, abs)),
    ("sequence_length", lambda: PIPE.unzip(0)),
    ("columns_to_skip", lambda: TABLE.unzip(2, [0, 1])),
    ("num_instances", lambda: PIPE.round_robin_demux(0)),
    ("weights", lambda: PIPE.random_split({"a": -1, "b": 2}, 0)),
    ("weights", lambda: PIPE.random_split([1, 2], 0)),
    ("weights", lambda: PIPE.random_split({"a": 0}, 0)),
    ("seed", lambda: PIPE.random_split({"a": 1}, None)),
    ("target", lambda: PIPE.random_split({"a": 1}, 0, target="b")),
    ("total_length", lambda: UNSIZED.random_split({"a": 1}, 0)),
    ("bucket_num", lambda: PIPE.bucketbatch(2, bucket_num=0)),
    ("sort_key", lambda: PIPE.bucketbatch(2, sort_key="length")),
    ("max_len", lambda: PIPE.max_token_bucketize(4, max_len=5)),
    ("max_token_count", lambda: PIPE.max_token_bucketize("4")),
    ("pin_memory_fn", lambda: PIPE.pin_memory(0, lambda item: item)),
    ("timeout", lambda: PIPE.fullsync(0)),
    ("step", lambda: PIPE.windowed(2, step=0)),
    ("key", lambda: PIPE.unique_everseen(0)),
    ("maxsplit", lambda: PIPE.split_at(bool, -2)),
    ("predicate", lambda: PIPE.take_while(None)),
]


@pytest.mark.parametrize(("name", "build"), BAD_ARGUMENTS)
def test_a_bad_argument_fails_by_name_when_the_pipe_is_built(name, build):
    with pytest.raises((TypeError, ValueError, KeyError, RuntimeError), match=rf"\b{name}\b"):
        build()


@given(st.lists(st.integers(0, 5), max_size=20), st.integers(1, 6), st.integers(1, 6))
def test_the_routines_of_more_itertools(data, n, step):
    pipe = IterableWrapper(data)
    windows = list(more_itertools.windowed(data, n, "-", step))
    assert list(pipe.windowed(n, "-", step)) == windows
    assert len(pipe.windowed(n, "-", step)) == len(windows)
    assert list(pipe.unique_everseen()) == list(dict.fromkeys(data))
    options = (n.__eq__, step - 2, n > 3)
    assert list(pipe.split_at(*options)) == list(more_itertools.split_at(data, *options))
    expected = list(itertools.takewhile(bool, data))
    assert list(pipe.takewhile(bool)) == list(pipe.take_while(bool)) == expected


def stop(*args):
    raise StopIteration


@pytest.mark.parametrize(
    "pipe",
    [
        PIPE.takewhile(stop),
        PIPE.unique_everseen(stop),
        PIPE.split_at(stop),
        PIPE.groupby(stop),
        PIPE.map_batches(stop, 2),
        PIPE.shuffled_flatmap(stop),
        PIPE.bucketbatch(2, sort_key=stop),
        PIPE.max_token_bucketize(2, stop),
        PIPE.zip_with_iter(PIPE, abs, stop),
        PIPE.zip_with_map(TABLE, stop),
    ],
    ids=lambda pipe: type(pipe).__name__,
)
def test_a_stray_stop_iteration_does_not_end_the_epoch_silently(pipe):
    with pytest.raises(RuntimeError):
        list(pipe)


def test_an_evicted_group_has_its_own_key():
    groups = IterableWrapper("aab").groupby(str.upper, keep_key=True, buffer_size=3)
    assert list(groups) == [("A", ["a", "a"]), ("B", ["b"])]


def test_negative_positions_and_position_zero_count():
    rows = IterableWrapper([((1, 2), (3, 4))])
    assert list(rows.drop(-1)) == list(rows.slice([-2])) == [((1, 2),)]
    assert list(rows.flatten(0)) == [(1, 2, (3, 4))]
    assert list(rows.flatten(-1)) == [((1, 2), 3, 4)]


@pytest.mark.parametrize(
    ("row", "edit", "error", "message"),
    [
        ({"label": 1}, lambda p: p.drop("lable"), KeyError, r"\['lable'\].*\['label'\]"),
        ({"a": 1}, lambda p: p.slice("b"), KeyError, r"lacks the fields \['b'\]"),
        ((1, 2), lambda p: p.slice([0, 2]), IndexError, r"lacks the fields \[2\]"),
        ((1, 2), lambda p: p.slice([0], 1), ValueError, "stop and step"),
        ("ab", lambda p: p.drop(0), TypeError, "not str"),
        ({"a": {"k": 1}, "b": {"k": 2}}, lambda p: p.flatten(), ValueError, "key 'k'.*indices"),
        ({"a": {"k": 1}, "k": 2}, lambda p: p.flatten(), ValueError, "key 'k'"),
        ([{"a": 1}, {"b": 2}], lambda p: p.rows2columnar(), ValueError, "1 values for 2 rows"),
        ((1, 2), lambda p: p.repeat(2).to_map_datapipe()[1], ValueError, "key 1 comes twice"),
    ],
)
def test_what_would_lose_a_field_is_refused(row, edit, error, message):
    with pytest.raises(error, match=message):
        list(edit(IterableWrapper([row])))


def test_fields_of_any_mapping_are_edited():
    rows = IterableWrapper([collections.UserDict(a=collections.UserDict(a=1), b=2)])
    assert list(rows.flatten()) == [{"a": 1, "b": 2}]
    assert list(rows.drop("a")) == list(rows.slice("b")) == [{"b": 2}]


def test_header_reads_no_item_beyond_its_limit():
    read = []
    assert list(PIPE.map(read.append).header(2)) == [None, None]
    assert read == [0, 1]


def test_header_says_when_its_length_is_a_guess():
    with pytest.warns(UserWarning, match="may be too high"):
        assert len(UNSIZED.header(100)) == 100


def test_cycling_nothing_ends():
    assert list(IterableWrapper([]).cycle()) == []


def test_no_indices_are_no_items_and_an_iterator_of_them_lasts():
    assert list(TABLE.to_iter_datapipe([])) == []
    pipe = TABLE.to_iter_datapipe(iter([0]))
    assert list(pipe) == list(pipe) == [(1, 2)]


def test_a_length_never_costs_shuffled_flatmap_a_pass():
    read = []
    pipe = PIPE.map(lambda number: read.append(number) or [number]).shuffled_flatmap()
    assert sorted(list(pipe)) == read == list(range(6))  # noqa: C414 (list() asks for the length)


def test_a_failed_read_leaves_no_half_table():
    failures = [KeyError("from the source")]

    def pair(number):
        if number == 3 and failures:
            raise failures.pop()
        return number, -number

    table = PIPE.to_map_datapipe(pair)
    with pytest.raises(KeyError, match="from the source"):
        table[0]
    assert table[5] == -5


def test_joins_name_the_key_and_what_was_dropped():
    backwards = IterableWrapper(range(5, -1, -1))
    with pytest.raises(BufferError, match=r"3.*3 dropped: raise buffer_size"):
        list(PIPE.zip_with_iter(backwards, abs, buffer_size=2))
    with pytest.raises(KeyError, match="key 1"):
        list(PIPE.zip_with_map(TABLE, abs))


@pytest.mark.parametrize("method", ["unzip", "round_robin_demux"])
def test_a_lagging_branch_is_named(method):
    ahead, _ = getattr(IterableWrapper([(0, 0)] * 20), method)(2, buffer_size=3)
    with pytest.raises(BufferError, match=f"{method}: branch 1 lags"):
        list(ahead)


def test_splits_can_be_read_side_by_side_and_share_a_new_seed():
    left, right = IterableWrapper(range(40)).random_split({"l": 1, "r": 1}, seed=3)
    before = list(left)
    left.override_seed(4)
    assert list(left) != before
    assert sorted(itertools.chain(*left.zip(right))) == list(range(40))


def test_random_split_refuses_what_would_lose_or_leak_samples():
    with pytest.raises(ValueError, match="past total_length, 4"):
        list(PIPE.random_split({"a": 1}, 0, total_length=4, target="a"))
    with pytest.raises(ValueError, match="overlap"):
        PIPE.shuffle().map(str).random_split({"a": 1}, 0)


def test_an_item_that_fits_no_batch_is_dropped_only_on_request():
    words = IterableWrapper(["a", "too long"])
    with pytest.raises(ValueError, match="length 8 fits no batch of 5"):
        list(words.max_token_bucketize(5))
    assert list(words.max_token_bucketize(5, max_len=5)) == [["a"]]


def test_bucketbatch_with_both_shuffles_sorts_each_batch_and_loses_nothing():
    batches = list(IterableWrapper(range(99)).bucketbatch(4, False, 3, 4, sorted, seed=0))
    assert all(batch == sorted(batch) for batch in batches)
    assert batches != sorted(batches)
    assert sorted(itertools.chain(*batches)) == list(range(99))


def test_async_calls_overlap_up_to_the_limit_and_keep_their_order():
    running = collections.Counter()

    async def slow(number):
        running["now"] += 1
        running["most"] = max(running["most"], running["now"])
        for _ in range(6 - number):
            await asyncio.sleep(0)
        running["now"] -= 1
        return number

    assert list(PIPE.async_map_batches(slow, 6, max_concurrency=4)) == list(range(6))
    assert running["most"] == 4


def test_an_async_error_cancels_the_rest_of_its_batch():
    cancelled = []

    async def fail_or_hang(number):
        if number == 2:
            raise OSError(5, "broken")
        try:
            await asyncio.Event().wait()
        finally:
            cancelled.append(number)

    with pytest.raises(OSError, match="broken"):
        list(PIPE.async_map_batches(fail_or_hang, 3))
    assert sorted(cancelled) == [0, 1]


def test_async_map_batches_works_inside_a_running_loop():
    async def notebook_cell():
        return list(PIPE.async_map_batches(echo, 4)), asyncio.get_running_loop().is_running()

    assert asyncio.run(notebook_cell()) == (list(range(6)), True)


class Pinnable:
    def pin_memory(self, device):
        return device, threading.current_thread() is threading.main_thread()


def test_pinning_reaches_into_containers_on_another_thread():
    Row = collections.namedtuple("Row", "inputs name")
    rows = IterableWrapper([Row({"x": [Pinnable()]}, "text")], deepcopy=False)
    [pinned] = rows.pin_memory(3, lambda item, device: pin(item, device))
    assert (pinned.inputs, pinned.name) == ({"x": [(3, False)]}, "text")


def test_a_batch_written_for_the_dataloader_is_pinned_too():
    class Batch:
        def pin_memory(self):
            return "pinned"

    assert pin([Batch()]) == ["pinned"]


@pytest.mark.parametrize(
    ("batch", "message"), [([], "empty"), ([[1], [1, 2]], r"\[1, 2\]"), ([None], "NoneType")]
)
def test_what_cannot_be_collated_is_named(batch, message):
    with pytest.raises((ValueError, RuntimeError, TypeError), match=message):
        collate_arrays(batch)


@pytest.mark.parametrize(("missing", "kind"), [("torch", "ndarray"), ("numpy", "list")])
def test_collate_uses_what_there_is_and_never_imports_torch(python, missing, kind):
    python(
        f"""
        import sys
        sys.modules["{missing}"] = None
        from datapipes import IterableWrapper

        [[numbers, names]] = IterableWrapper([(1, "a"), (2, "b")]).batch(2).collate()
        assert (type(numbers).__name__, list(numbers), names) == ("{kind}", [1, 2], ("a", "b"))
        assert sys.modules.get("torch") is None
        """
    )


def test_fullsync_refuses_ranks_that_cannot_talk(monkeypatch):
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(RuntimeError, match="init_process_group"):
        list(PIPE.fullsync())


def keyed(numbers):
    return IterableWrapper(numbers).with_key(str)


class Unkeyed(IterDataPipe):
    def __iter__(self):
        yield from [-1, -2, -3]


def keys_by_item(pipe):
    """Each item, with the key that a profile gives to the stage that takes it."""
    with instrument.profile() as prof:
        items = [item for item in pipe.map(lambda item: item).named("last")]  # noqa: C416
    spans = export.to_arrow(prof).sort_by("item").to_pylist()
    keys = [span["key"] for span in spans if (span["name"], span["outcome"]) == ("last", "ok")]
    return list(zip(items, keys, strict=True))


@pytest.mark.parametrize(
    "build",
    [
        lambda pipe: pipe.header(4),
        lambda pipe: pipe.cycle(2),
        lambda pipe: pipe.repeat(3),
        lambda pipe: pipe.set_length(6),
        lambda pipe: pipe.takewhile((4).__gt__),
        lambda pipe: pipe.unique_everseen(lambda number: number // 2),
        lambda pipe: pipe.random_split({"a": 1, "b": 1}, 0, target="a"),
        lambda pipe: pipe.enumerate().map(lambda pair: pair[1]),
        lambda pipe: pipe.fullsync(),
        lambda pipe: pipe.mux_longest(keyed([7, 8]), Unkeyed()),
        lambda pipe: SampleMultiplexer({pipe: 1, keyed([7, 8]): 1, Unkeyed(): 1}, seed=0),
        lambda pipe: SequenceWrapper(range(6)).to_iter_datapipe(pipe.map((5).__sub__)),
    ],
)
def test_a_key_follows_its_sample(build):
    for item, key in keys_by_item(build(keyed(range(6)))):
        assert key == (str(item) if item >= 0 else None)


@pytest.mark.parametrize(
    "build",
    [
        lambda pipe: pipe.map_batches(reversed, 3),
        lambda pipe: pipe.async_map_batches(echo, 3),
        lambda pipe: pipe.shuffled_flatmap(range, buffer_size=2),
        lambda pipe: pipe.groupby(bool),
        lambda pipe: pipe.windowed(2),
        lambda pipe: pipe.bucketbatch(2),
        lambda pipe: pipe.zip_with_iter(keyed(range(5, -1, -1)), abs),
    ],
)
def test_a_pipe_that_holds_items_back_passes_on_no_key(build):
    assert {key for _, key in keys_by_item(build(keyed(range(6))))} == {None}
