"""However a pipe is written, it behaves as it would unwrapped, and each call is one span."""

import contextlib
import copy
import dataclasses
import gc
import pickle
import sys
import weakref
from collections.abc import Generator

import pytest
from workloads import assert_spans_nest, by_name, identity, items, rows

import instrument
from datapipes import (
    IterableWrapper,
    IterDataPipe,
    MapDataPipe,
    SequenceWrapper,
    functional_datapipe,
)


@pytest.fixture(params=["off", "recording", "observed"])
def either_way(request):
    if request.param == "observed":
        instrument.add_observer(identity)
    with instrument.profile(request.param == "recording"):
        yield


class Counting(IterDataPipe):
    def __iter__(self):
        self.at = 0
        return self

    def __next__(self):
        if self.at == 3:
            raise StopIteration
        self.at += 1
        return self.at

    def get_value(self, value):
        return value * 2


class Delegating(IterDataPipe):
    def __init__(self, source):
        self.source = source

    def __iter__(self):
        return iter(self.source)


class Generating(IterDataPipe):
    def __iter__(self):
        yield from (1, 2, 3)


class Returning(IterDataPipe):
    def __iter__(self):
        return iter([1, 2, 3])


class SuperIter(Generating):
    def __iter__(self):
        yield from super().__iter__()


class ReturnsSuperIter(Generating):
    def __iter__(self):
        return super().__iter__()


class SuperNext(Counting):
    def __next__(self):
        return super().__next__()


class SuperBoth(SuperNext):
    def __iter__(self):
        return super().__iter__()


class Mixin:
    def __iter__(self):
        yield from (1, 2, 3)


class Mixed(Mixin, IterDataPipe):
    pass


class OnlyNext(IterDataPipe):
    at = 0
    __next__ = Counting.__next__.__wrapped__


class GeneratorOverNext(Counting):
    def __iter__(self):
        self.at = 0
        for _ in range(3):
            yield next(self)


@dataclasses.dataclass(frozen=True)
class Frozen(IterDataPipe):
    last: int = 3

    def __iter__(self):
        yield from range(1, self.last + 1)


@dataclasses.dataclass(slots=True)
class Slotted(Mixin, IterDataPipe):
    last: int = 3


WAYS = [Counting, Generating, Returning, SuperIter, ReturnsSuperIter, SuperNext, SuperBoth]
WAYS += [Mixed, OnlyNext, GeneratorOverNext, Frozen, Slotted]


@pytest.mark.parametrize("kind", WAYS)
def test_each_call_is_one_span_under_its_consumers(kind):
    with instrument.profile() as prof:
        assert list(kind().map(identity)) == [1, 2, 3]
    stage = by_name(prof)[kind.__name__]
    assert (stage.items, stage.exhausted) == (3, 1)
    assert by_name(prof)["Mapper(identity)"].inputs == [kind.__name__]
    events = [event for event in prof.function_events if event.name == kind.__name__]
    assert [event.item for event in events] == [0, 1, 2, 3]
    assert {event.cpu_parent.name for event in events} == {"Mapper(identity)"}
    assert_spans_nest(prof)


@pytest.mark.parametrize("kind", WAYS)
def test_pipes_pickle_and_copy(kind):
    pipe = kind().map(lambda item: -item)
    for clone in (pickle.loads(pickle.dumps(pipe)), copy.deepcopy(pipe), copy.copy(pipe)):
        assert list(clone) == [-1, -2, -3]


def test_a_copy_is_a_stage_of_its_own():
    pipe = IterableWrapper(range(3))
    list(pipe)
    with instrument.profile() as prof:
        list(pipe.zip(copy.copy(pipe), copy.deepcopy(pipe), pickle.loads(pickle.dumps(pipe))))
    assert list(items(prof).values()) == [3] * 5


def test_mux_has_three_distinct_children():
    sources = [IterableWrapper(range(start, start + 4)) for start in (0, 4, 8)]
    with instrument.profile() as prof:
        assert list(sources[0].mux(*sources[1:])) == [0, 4, 8, 1, 5, 9, 2, 6, 10, 3, 7, 11]
    wrappers = ["IterableWrapper", "IterableWrapper#2", "IterableWrapper#3"]
    assert [child.name for child in prof.function_events[0].cpu_children] == wrappers
    assert items(prof) == {"Multiplexer": 12, **dict.fromkeys(wrappers, 4)}
    assert len({stage.stage_id for stage in prof.stages()}) == 4


def test_one_branch_of_a_fork():
    with instrument.profile() as prof:
        assert list(IterableWrapper(range(4)).fork(num_instances=3)[1]) == [0, 1, 2, 3]
    assert items(prof) == {"IterableWrapper": 4, "_ChildDataPipe": 4}


def test_a_self_iterator_keeps_its_identity_and_methods(either_way):
    pipe = Counting()
    assert iter(pipe) is pipe
    assert iter(pipe).get_value(5) == 10
    assert iter(Delegating(Delegating(pipe))).get_value(5) == 10


def test_delegation_is_two_stages():
    with instrument.profile() as prof:
        list(Delegating(Counting()))
        list(Delegating(IterableWrapper("ab")))
    assert items(prof) == {"Counting": 3, "Delegating": 3, "IterableWrapper": 2, "Delegating#2": 2}


def test_recording_can_begin_and_end_within_a_pass():
    iterator = iter(IterableWrapper(range(9)).map(identity))
    next(iterator)
    with instrument.profile() as prof:
        assert [next(iterator), next(iterator)] == [1, 2]
    assert list(iterator) == list(range(3, 9))
    assert [row["item"] for row in rows(prof, name="IterableWrapper")] == [1, 2]


class Echo(IterDataPipe):
    closed = False

    def __iter__(self):
        try:
            sent = yield "first"
            try:
                yield sent
            except KeyError:
                yield "handled"
            return "result"
        finally:
            self.closed = True


def test_the_generator_protocol_passes_through(either_way):
    def outer(pipe):
        yield (yield from pipe)

    assert isinstance(iter(Echo()), Generator)
    for iterator in (outer(Echo()), outer(Delegating(Echo()))):
        assert next(iterator) == "first"
        assert iterator.send("sent") == "sent"
        assert iterator.throw(KeyError()) == "handled"
        assert next(iterator) == "result"

    iterator = iter(pipe := Echo())
    next(iterator)
    iterator.close()
    assert pipe.closed


def test_send_and_throw_are_spans():
    with instrument.profile() as prof:
        iterator = iter(Echo())
        next(iterator), iterator.send(1), iterator.throw(KeyError())
    assert [row["item"] for row in rows(prof)] == [0, 1, 2]


def test_a_plain_iterator_gains_nothing(either_way):
    assert not any(hasattr(iter(Returning()), name) for name in ("send", "throw", "close"))


def test_iterators_are_independent_and_reset_is_called():
    class Resetting(Generating):
        resets = 0

        def reset(self):
            self.resets += 1

    pipe = IterableWrapper(range(3)).map(identity)
    assert list(pipe.zip(pipe)) == [(0, 0), (1, 1), (2, 2)]
    pipe = Resetting()
    iter(pipe), iter(pipe)
    assert pipe.resets == 2


@pytest.mark.parametrize("error", [KeyError(42), OSError(2, "gone"), SystemExit(3)])
def test_an_exception_is_the_same_object_with_one_note(either_way, error):
    error, args = copy.copy(error), error.args

    def fail(item):
        if item == 2:
            raise error
        return item

    with pytest.raises(type(error)) as caught:
        list(Delegating(IterableWrapper(range(5)).map(fail).batch(2)))
    assert caught.value is error
    assert error.args == args and error.__context__ is None
    assert caught.traceback[-1].name == "fail"
    noted = sys.version_info >= (3, 11) and isinstance(error, Exception)
    expected = ["pipespan: raised in stage Mapper(fail), item 2"] if noted else []
    assert getattr(error, "__notes__", []) == expected


def test_an_error_is_an_outcome():
    with instrument.profile() as prof, pytest.raises(ZeroDivisionError):
        list(IterableWrapper([1, 0]).map(lambda item: 1 / item).named("divide"))
    assert [(row["outcome"], row["error"]) for row in rows(prof, name="divide")] == [
        ("ok", None),
        ("error", "ZeroDivisionError"),
    ]
    assert (by_name(prof)["divide"].items, by_name(prof)["divide"].errors) == (1, 1)


def test_stop_iteration_in_a_function_does_not_end_the_epoch_silently(either_way):
    with pytest.raises(RuntimeError, match="StopIteration"):
        list(IterableWrapper(range(3)).map(lambda item: next(iter(()))))


@pytest.mark.parametrize("recording", [False, True])
def test_very_long_chains_never_crash(python, recording):
    python(
        f"""
        import sys, threading, instrument
        from datapipes import IterableWrapper, IterDataPipe
        class Passing(IterDataPipe):
            def __init__(self, source): self.source = source
            def __iter__(self): yield from self.source
        def run(stage, length):
            pipe = IterableWrapper(range(2))
            for _ in range(length):
                pipe = stage(pipe)
            try:
                assert list(pipe) == [0, 1]
            except RecursionError:
                pass
        def nest():
            iterator = iter(range(2))
            for _ in range(1_000_000):
                iterator = as_stage(Map(iterator, abs), stage)
            try:
                next(iterator)
            except RecursionError:
                done.append(True)
        from _native.pipes.combinators import Map
        from _native.stages.proxies import as_stage
        from instrument.stage import Stage
        stage, done = Stage().register("deep"), []
        with instrument.profile({recording}, mode="summary"):
            run(lambda pipe: pipe.map(abs), 30_000)
            run(Passing, 3_000)
            nest()
            threading.stack_size(512 << 10)
            thread = threading.Thread(target=nest)
            thread.start(), thread.join()
        assert done == [True, True]
        """
    )


def test_naming_runs_no_user_code_and_shows_no_data():
    class Touchy:
        def __call__(self, item):
            return item

        def __getattribute__(self, name):
            raise AssertionError(f"{name} was read")

    class Secretive(Generating):
        @property
        def token(self):
            raise AssertionError("a property ran")

    anonymous = lambda item: item  # noqa: E731
    line = anonymous.__code__.co_firstlineno
    with instrument.profile() as prof:
        list(IterableWrapper(["secret"]).concat(Secretive()).map(Touchy()).map(anonymous))
    assert list(items(prof)) == [
        *("IterableWrapper", "Secretive", "Concater", "Mapper(Touchy)"),
        f"Mapper(<lambda> test_wrapping_is_transparent.py:{line})",
    ]


def test_the_walk_never_touches_data():
    class Untouchable(list):
        def __iter__(self):
            raise AssertionError("iterated")

        __reduce_ex__ = __repr__ = __len__ = __iter__

    pipe = Generating()
    pipe.data = Untouchable()
    with instrument.profile():
        assert list(pipe.map(identity)) == [1, 2, 3]


def test_five_maps_are_five_rows_and_exhaustion_is_no_item():
    pipe = IterableWrapper(range(512))
    for _ in range(5):
        pipe = pipe.map(identity)
    with instrument.profile() as prof:
        list(pipe)
    assert [(row.count, row.exhausted) for row in prof.key_averages()] == [(512, 1)] * 6
    assert list(items(prof))[-1] == "Mapper(identity)#5"
    assert len(prof.function_events) == 513 * 6


def test_a_rebuilt_pipeline_keeps_its_rows_and_a_twin_gets_its_own():
    def build():
        return IterableWrapper(range(2)).map(identity)

    with instrument.profile() as rebuilt:
        for _ in range(50):
            list(build())
    with instrument.profile() as twins:
        train, validation = build(), build()
        list(train), list(validation), list(train)
    assert list(items(rebuilt).values()) == [100, 100]
    assert list(items(twins).values()) == [4, 4, 2, 2]
    assert [s.stage_id for s in twins.stages()][:2] == [s.stage_id for s in rebuilt.stages()]


def test_a_pipe_in_a_closure_is_still_an_input():
    hidden = IterableWrapper(range(2))

    class Closing(IterDataPipe):
        def __iter__(self):
            yield from hidden

    with instrument.profile() as prof:
        list(hidden), list(Closing())
    assert by_name(prof)["Closing"].inputs == ["IterableWrapper"]


def test_a_spent_generator_is_an_error_in_the_second_epoch():
    pipe = IterableWrapper(item for item in range(3))
    assert list(pipe) == [0, 1, 2]
    with pytest.raises(RuntimeError, match="generator, which an earlier pass has consumed"):
        list(pipe)


@pytest.mark.parametrize("finish", [list, lambda iterator: iterator.close(), None])
def test_buffers_go_when_the_pass_ends_or_the_iterator_is_dropped(either_way, finish):
    class Sample:
        pass

    alive = weakref.WeakSet()

    def make(_):
        alive.add(sample := Sample())
        return sample

    left, right = IterableWrapper(range(50)).map(make).shuffle(buffer_size=20).fork(2)
    pipe = left.batch(5).unbatch().mux(right)
    iterator = iter(pipe)
    gc.disable()
    try:
        next(iterator)
        assert len(alive) > 20
        if finish is None:
            del iterator
        else:
            finish(iterator)
        assert not alive
    finally:
        gc.enable()


def test_lookups_are_spans_keyed_by_their_index():
    class Tens(MapDataPipe):
        def __getitem__(self, index):
            return 10 * self.source[index]

    pipe = Tens()
    pipe.source = SequenceWrapper([5, 6, 7])
    with instrument.profile() as prof:
        assert pipe[2] == 70
        with contextlib.suppress(IndexError):
            pipe[9]
    assert [(row["key"], row["outcome"]) for row in rows(prof, name="Tens")] == [
        ("2", "ok"),
        ("9", "error"),
    ]
    assert prof.function_events[1].cpu_parent.name == "Tens"


def test_a_dataclass_field_may_share_a_methods_name():
    @dataclasses.dataclass
    class Configured(Generating):
        shuffle: bool
        path: str

    assert Configured(False, "a").shuffle is False


def test_a_chained_name_cannot_be_taken_twice():
    with pytest.raises(ValueError, match="map is taken"):
        functional_datapipe("map")(Generating)


NUMBERS = IterableWrapper(range(3))


@pytest.mark.parametrize(
    ("build", "argument"),
    [
        (lambda: IterableWrapper(3), "iterable"),
        (lambda: NUMBERS.map(None), "fn"),
        (lambda: NUMBERS.map(lambda a, b: a), "fn"),
        (lambda: NUMBERS.map(identity, output_col=1), "output_col"),
        (lambda: NUMBERS.filter("odd"), "filter_fn"),
        (lambda: NUMBERS.batch(0), "batch_size"),
        (lambda: NUMBERS.batch(2.5), "batch_size"),
        (lambda: NUMBERS.unbatch(-2), "unbatch_level"),
        (lambda: NUMBERS.shuffle(buffer_size=0), "buffer_size"),
        (lambda: NUMBERS.shuffle(seed="a"), "seed"),
        (lambda: NUMBERS.concat([1]), "datapipes"),
        (lambda: NUMBERS.fork(0), "num_instances"),
        (lambda: NUMBERS.fork(2, copy="yes"), "copy"),
        (lambda: NUMBERS.demux(2, 1), "classifier_fn"),
        (lambda: NUMBERS.prefetch(0), "buffer_size"),
        (lambda: NUMBERS.parallel_map(identity, kind="fibre"), "kind"),
        (lambda: NUMBERS.parallel_map(identity, workers=0), "workers"),
        (lambda: NUMBERS.named(3), "name"),
        (lambda: SequenceWrapper({1}), "sequence"),
    ],
)
def test_a_bad_argument_fails_at_once_under_its_name(build, argument):
    with pytest.raises((TypeError, ValueError), match=f"^{argument} "):
        build()
