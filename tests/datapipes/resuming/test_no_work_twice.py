"""What a resumed pass reads and calls, what it refuses, and the user's own pipes."""

import copy
import gzip
import json
import random
from collections import Counter
from itertools import islice
from pathlib import Path

import pytest
from cases_readers import example, parquet_bytes, tar_bytes, tfrecord_bytes, written, zip_bytes
from resumed import assert_resumes, resumed
from workloads import nap, rows

import instrument
from datapipes import FileLister, IterableWrapper, IterDataPipe, ResumeError, SampleMultiplexer


def state_after(pipe, items):
    iterator = iter(pipe)
    assert len(list(islice(iterator, items))) == items
    return iterator.state_dict()


@pytest.mark.parametrize(
    ("rest", "again"),
    [
        (lambda p: p, 0),
        (lambda p: p.batch(7).prefetch(5), 0),
        (lambda p: p.filter(lambda x: x % 3 > 0).parallel_map(abs, 2), 0),
        (lambda p: p.parallel_map(abs, 2, ordered=False), 0),
        (lambda p: p.shuffle(buffer_size=100).shuffle(buffer_size=50).enumerate(), 0),
        (lambda p: p.cycle(2).shuffle(buffer_size=100), 0),
        (lambda p: SampleMultiplexer({p: 3, IterableWrapper("ab"): 1}).shuffle(buffer_size=99), 0),
        (lambda p: p.repeat(2), 1),
        (lambda p: p.map(lambda x: [x] * 3).pack(7), 1),
        (lambda p: p.groupby(abs, buffer_size=9), 14),
        (lambda p: p.bucketbatch(4, batch_num=3), 12),
        (lambda p: p.batch(4).in_batch_shuffle(), 0),
        (lambda p: p.random_split({"a": 1, "b": 1}, 0, 5000)[0], 0),
    ],
)
def test_a_costly_map_is_called_only_for_what_is_still_to_come(rest, again):
    calls = []

    def build():
        return rest(IterableWrapper(range(5000)).map(lambda x: calls.append(x) or x))

    def values(item):
        if type(item) is tuple:
            return values(item[1])
        return {x for each in item for x in values(each)} if isinstance(item, list) else {item}

    iterator = iter(build())
    consumed = values(list(islice(iterator, 600)))
    state = iterator.state_dict()
    to_come = values(list(iterator))
    calls.clear()
    assert values(list(resumed(build(), state))) == to_come
    passes = 2 if len(calls) > 5000 else 1
    counts = Counter(calls)
    assert sum(counts[each] - passes + 1 for each in consumed - {"a", "b"}) <= again
    assert len(json.dumps(state)) < 3000


def lines(ids):
    return "".join(f'{{"é": {number}}}\r\n' for number in ids)


def table(ids):
    return "Report\n\nid;text\n" + "".join(f'{n};"é{chr(10) * (n % 3 == 0)}"\n' for n in ids)


def members(ids):
    return [(f"{number}.txt", b"x" * 40) for number in ids]


FORMATS = {
    "lines": (lambda ids: lines(ids).encode("utf-8-sig"), lambda p: p.readlines(skip_lines=1)),
    "jsonl": (lambda ids: lines(ids).encode(), lambda p: p.parse_jsonl()),
    "utf-16": (lambda ids: lines(ids).encode("utf-16"), lambda p: p.parse_jsonl()),
    "gzip": (
        lambda ids: gzip.compress(lines(ids).encode()),
        lambda p: p.decompress().parse_jsonl(),
    ),
    "csv": (lambda ids: table(ids).encode(), lambda p: p.parse_csv(delimiter=";")),
    "csv as dict": (lambda ids: table(ids).encode(), lambda p: p.parse_csv_as_dict()),
    "tar": (lambda ids: tar_bytes(members(ids[::9])), lambda p: p.load_from_tar()),
    "tgz": (lambda ids: tar_bytes(members(ids[::9]), "w:gz"), lambda p: p.load_from_tar()),
    "zip": (lambda ids: zip_bytes(members(ids[::9])), lambda p: p.load_from_zip()),
    "tfrecord": (
        lambda ids: tfrecord_bytes(example({"id": [b"%d" % n]}) for n in ids[::9]),
        lambda p: p.load_from_tfrecord(),
    ),
    "parquet": (
        lambda ids: parquet_bytes({"id": list(ids)}, row_group_size=700),
        lambda p: p.read_parquet(),
    ),
    "batches": (
        lambda ids: parquet_bytes({"id": list(ids)}, row_group_size=700),
        lambda p: p.read_parquet(batch_size=30).map(lambda batch: batch.to_pylist()),
    ),
}


@pytest.mark.parametrize("name", FORMATS)
def test_a_reader_goes_on_within_its_file_and_opens_no_finished_one(name, tmp_path):
    encode, read = FORMATS[name]
    written(tmp_path, {str(n): encode(range(9000 * n, 9000 * (n + 1))) for n in range(3)})
    opened = []

    def build():
        return read(
            FileLister(tmp_path).map(lambda path: opened.append(path) or path).open_files("b")
        )

    def plain(item):
        return item[0] if name in ("tar", "tgz", "zip") else item

    count = len(list(build()))
    assert_resumes(build, {count // 4, count * 6 // 10}, read=plain)
    state = state_after(build(), count - 2)
    passes = json.loads(state["shares"][0]["progress"])["passes"]
    [reader] = [each for each in passes.values() if "extra" in each]
    assert reader["given"] > count * 0.85
    opened.clear()
    assert len(list(resumed(build(), state))) == 2 and opened == [str(tmp_path / "2")]


@pytest.mark.parametrize(
    ("other", "difference"),
    [
        (
            lambda: IterableWrapper([1, 2, 3]).shuffle(seed=1),
            "stage 3 was Mapper, and is now missing",
        ),
        (lambda: IterableWrapper([1, 2, 3]).shuffle(seed=2).map(abs), "seed was 1, and is now 2"),
        (
            lambda: IterableWrapper([1, 2, 3]).shuffle(seed=1).map(str),
            "fn was 'abs', and is now 'str'",
        ),
        (lambda: IterableWrapper([1, 2]).shuffle(seed=1).map(abs), "number of items was 3"),
        (lambda: IterableWrapper([1, 3, 2]).shuffle(seed=1).map(abs), "in another order"),
    ],
)
def test_another_pipeline_is_refused_by_its_difference(other, difference):
    state = state_after(IterableWrapper([1, 2, 3]).shuffle(seed=1).map(abs), 1)
    with pytest.raises(ResumeError, match=difference):
        resumed(other(), state)


@pytest.mark.parametrize(
    ("state", "cause"),
    [([], "no state"), ({"version": 9}, "version 9"), ({"version": 1}, "lacks job")],
)
def test_what_is_no_state_is_refused(state, cause):
    with pytest.raises(ResumeError, match=cause):
        iter(IterableWrapper("a")).load_state_dict(state)


def test_changed_files_and_ranks_are_refused(tmp_path, monkeypatch):
    pipe = written(tmp_path, {"a": b"1\n2\n", "b": b"3\n"}).open_files().readlines()
    state = state_after(pipe, 1)
    (tmp_path / "a").write_text("0\n1\n2\n")
    with pytest.raises(ResumeError, match=r"of 4 bytes, and the file is now .* of 6 bytes"):
        next(resumed(pipe, state))
    (tmp_path / "b").rename(tmp_path / "c")
    with pytest.raises(ResumeError, match=r"/b' is gone; '.*/c' is new"):
        resumed(pipe, state)
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(ResumeError, match="with 1 ranks, and there are now 2"):
        resumed(pipe, state)


class Counting(IterDataPipe):
    def __init__(self, size=200):
        self.size, self.made = size, 0

    def __iter__(self):
        for number in range(self.size):
            self.made += 1
            yield number


class Seeking(Counting):
    """Has its state on the pipe, as StatefulDataLoader allows."""

    start = 0

    def __iter__(self):
        while self.start < self.size:
            self.start, self.made = self.start + 1, self.made + 1
            yield self.start - 1
        self.start = 0

    def state_dict(self):
        return {"start": self.start}

    def load_state_dict(self, state):
        self.start = state["start"]


class OwnIterator(IterDataPipe):
    def __init__(self):
        self.random = random.Random(0)

    def reset(self):
        self.left = self.random.sample(range(9), 9)

    def __next__(self):
        if not self.left:
            raise StopIteration
        return self.left.pop()


@pytest.mark.parametrize(
    "after", [lambda p: p, lambda p: p.map(abs), lambda p: p.shuffle(buffer_size=2, seed=0)]
)
@pytest.mark.parametrize("kind", [Counting, Seeking, OwnIterator])
def test_a_users_pipe_resumes(kind, after):
    if kind is not OwnIterator or after(pipe := kind()) is not pipe:
        assert_resumes(lambda: after(kind()), {1, 5, 70, 199}, epoch=1)
        return
    list(pipe), next(iter(pipe))
    again = resumed(kind(), pipe.state_dict())
    assert [list(again), list(again)] == [[next(pipe) for _ in range(8)], list(pipe)]


@pytest.mark.parametrize(
    ("kind", "after", "most"),
    [
        (Seeking, lambda p: p, 1),
        (Seeking, lambda p: p.batch(1), 1),
        (Seeking, lambda p: p.prefetch(4), 70),
    ],
)
def test_one_that_keeps_a_state_does_less_again(kind, after, most):
    state = state_after(after(kind()), 190)
    assert next(resumed(after(source := kind()), state)) in (190, [190])
    assert source.made <= most


def test_a_source_that_has_shrunk_is_an_error():
    with pytest.raises(ResumeError, match="Counting ends after 5 items, and had at least 9"):
        next(resumed(Counting(5).map(abs), state_after(Counting().map(abs), 9)))


def test_a_pipe_that_cannot_be_replayed_is_refused():
    class Passing(IterableWrapper):
        def __iter__(self):
            yield from self.iterable

    unordered = Passing(IterableWrapper(range(9)).parallel_map(abs, 2, ordered=False))
    with pytest.warns(UserWarning, match="this state will not load"):
        state = state_after(unordered, 2)
    with pytest.raises(ResumeError, match="ordered=False"):
        resumed(unordered, state)


@pytest.mark.parametrize(
    "laps", [lambda p: p.shuffle().cycle(9), lambda p: p.flatmap(lambda n: p.shuffle())]
)
def test_unseeded_shuffles_keep_the_rest_of_their_epoch(laps):
    def build():
        return laps(IterableWrapper(range(9)).shuffle()).shuffle(buffer_size=20)

    iterator = iter(build())
    list(islice(iterator, 65))
    assert list(resumed(build(), iterator.state_dict())) == list(iterator)


@pytest.mark.parametrize("lead", [0, 3, -3])
def test_branches_with_iterators_of_their_own(lead):
    def build():
        return IterableWrapper(range(99)).shuffle(seed=0).fork(2, buffer_size=5)

    left, right = map(iter, pipes := build())
    for _ in range(9):
        next(left), next(right)
    list(islice(left if lead > 0 else right, abs(lead)))
    states = [left.state_dict(), right.state_dict()]
    again = build()
    iterators = [resumed(*each) for each in zip(again, states, strict=True)]
    assert list(zip(*iterators, strict=False)) == list(zip(left, right, strict=False))
    assert list(again[0].zip(again[1])) == list(pipes[0].zip(pipes[1]))


def test_a_state_is_used_once_and_is_not_changed_later():
    pipe = IterableWrapper(range(50)).shuffle(buffer_size=5, seed=0)
    iterator = iter(pipe)
    next(iterator)
    state = iterator.state_dict()
    before = copy.deepcopy(state)
    assert len(list(iterator)) == 49 and state == before
    iterator.load_state_dict(state)
    assert (len(list(iterator)), len(list(pipe))) == (49, 50) and state == before


def test_a_resumed_pass_is_recorded_with_its_catching_up_as_the_first_step(tmp_path):
    class SlowAtFirst(Counting):
        def __iter__(self):
            return (number if number != 9 else nap(number, 0.5) for number in super().__iter__())

    pipe = SlowAtFirst(5000).named("Counting").map(abs).batch(10)
    state = state_after(pipe, 480)
    with instrument.profile() as prof:
        assert len(list(resumed(pipe, state))) == 20
    assert [row.items for row in prof.stages() if row.name != "Counting"] in ([20, 200], [200, 20])
    assert prof.diagnose().steps == 20 and prof.diagnose().once_ns > prof.diagnose().wait_ns

    lines = written(tmp_path, {"a": b"x\n" * 9}).open_files().readlines()
    state = state_after(lines, 7)
    with instrument.profile() as prof:
        list(resumed(lines, state))
    keys = [row["key"] for row in rows(prof, name="LineReader", outcome="ok")]
    assert sorted(key.rpartition(":")[2] for key in keys) == ["8", "9"]


def stored_pipeline():
    left, right = IterableWrapper(range(300)).shuffle(seed=1).filter(bool).fork(2)
    mix = SampleMultiplexer({left.zip(right).map(list): 2, IterableWrapper([[7]]).cycle(9): 1}, 2)
    return mix.pack(5, drop_last=True).shuffle(buffer_size=4, seed=3).batch(2)


def test_a_stored_state_of_version_1_loads():
    saved = json.loads(Path(__file__).with_name("state_1.json").read_text())
    assert list(iter(stored_pipeline()))[20:] == list(resumed(stored_pipeline(), saved))
