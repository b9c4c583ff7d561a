import threading

import pytest
from booking import least_ns, places_of, sums_of, until_main_waits
from loading import (
    SLOW_S,
    STRAGGLER,
    Numbers,
    assert_booked,
    assert_stalled,
    counts,
    inputs,
    keys,
    profiled,
    quick,
    slow,
    spans,
    stall,
)
from torchdata import nodes
from workloads import eventually

import instrument

pytestmark = pytest.mark.usefixtures("no_profiling_warning")


def numbers(size):
    return nodes.SamplerWrapper(range(size))


def test_each_node_is_a_stage_with_one_row_across_epochs():
    loader = nodes.Loader(nodes.Batcher(nodes.MapStyleWrapper(Numbers(16, slow), range(16)), 2))
    prof, batches = profiled(loader, epochs=2)
    assert batches == [[n, n + 1] for n in range(0, 16, 2)]
    assert counts(prof) == {"SamplerWrapper": 32, "Mapper(Numbers)": 32, "Batcher": 16}
    assert keys(prof, "Mapper(Numbers)") == [str(n) for n in range(16)] * 2
    assert_booked(prof, "Mapper(Numbers)", Numbers.__getitem__)
    assert prof.diagnose().epochs == 2


def test_a_prefetcher_is_a_queue():
    prof, items = profiled(nodes.Loader(nodes.Prefetcher(nodes.Mapper(numbers(20), slow), 4)))
    assert items == list(range(20))
    assert_booked(prof, "Mapper(slow)", slow)
    assert [loop.name for loop in prof.diagnose().loops] == ["Prefetcher"]
    taken, made = spans(prof, "Prefetcher"), spans(prof, "Mapper(slow)")
    assert [(e.link_id, e.sample_key) for e in taken] == [(e.id, e.sample_key) for e in made]


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"in_order": False},
        {"method": "process", "multiprocessing_context": "fork"},
        {"method": "process", "multiprocessing_context": "spawn"},
    ],
    ids=["threads", "unordered", "fork", "spawn"],
)
def test_a_parallel_mapper_has_its_functions_time(options):
    mapper = nodes.ParallelMapper(numbers(40), slow, 2, **options)
    prof, items = profiled(nodes.Loader(nodes.Prefetcher(mapper, 2)))
    assert sorted(items) == list(range(40))
    assert set(counts(prof).values()) - {41} == {40}
    assert_booked(prof, "ParallelMapper(slow)", slow)
    ((lane, _),) = places_of(prof.diagnose(), "ParallelMapper(slow)")
    assert (lane.workers, lane.processes) == (2, "method" in options)
    by_id = {event.id: event for event in prof.function_events}
    taken = [e for e in spans(prof, "ParallelMapper(slow)") if e.scope == "datapipe"]
    assert [by_id[e.link_id].sample_key for e in taken] == list(map(str, items))


@pytest.mark.parametrize(
    ("first", "second", "name", "queue"),
    [
        (slow, quick, "Mapper(slow)", "ParallelMapper reader"),
        (quick, slow, "ParallelMapper(slow)", "ParallelMapper(slow)"),
    ],
)
def test_a_slow_source_is_told_from_a_slow_pool(first, second, name, queue):
    mapper = nodes.ParallelMapper(nodes.Mapper(numbers(48), first), second, 1)
    prof, _ = profiled(nodes.Loader(nodes.Batcher(mapper, 12)))
    assert_booked(prof, name, slow)
    ((lane, _),) = places_of(prof.diagnose(), name)
    assert prof.capture().catalog.sites[lane.queue].name == queue


@pytest.mark.parametrize("queue", ["Prefetcher", "ParallelMapper reader", "ParallelMapper(late)"])
def test_a_wait_is_booked_to_the_queue_that_was_empty(queue):
    def late(item):
        eventually(lambda: len(taken) == item)
        until_main_waits()
        return slow(item)

    source, taken = numbers(8), []
    node = {
        "Prefetcher": lambda: nodes.Prefetcher(nodes.Mapper(source, late), 2),
        "ParallelMapper reader": lambda: nodes.ParallelMapper(nodes.Mapper(source, late), quick, 1),
        "ParallelMapper(late)": lambda: nodes.ParallelMapper(source, late, 1),
    }[queue]()
    with instrument.profile() as prof:
        for item in nodes.Loader(node):
            taken.append(item)
    assert sums_of(prof, queue).queue_wait_ns >= 7 * least_ns(SLOW_S)


def test_a_slow_sample_is_named_in_a_pool():
    source = nodes.Mapper(numbers(30), float)
    prof, _ = profiled(nodes.Loader(nodes.ParallelMapper(source, stall, 2)))
    assert_stalled(prof, "ParallelMapper(stall)", str(STRAGGLER))


def test_prebatching_shows_its_parts():
    prof, items = profiled(nodes.Loader(nodes.ParallelMapper(numbers(8), quick, 2, prebatch=4)))
    assert items == list(range(8))
    assert inputs(prof) == {
        "SamplerWrapper": [],
        "Batcher": ["SamplerWrapper"],
        "ParallelMapper reader": ["Batcher"],
        "ParallelMapper(quick)": ["ParallelMapper reader"],
        "Unbatcher": ["ParallelMapper(quick)"],
    }


def build():
    return nodes.Loader(nodes.Prefetcher(nodes.ParallelMapper(numbers(40), quick, 2), 2))


def test_state_is_the_same_and_resumes():
    def state_after_three(loader):
        iterator = iter(loader)
        assert [next(iterator) for _ in range(3)] == [0, 1, 2]
        return loader.state_dict()

    plain = state_after_three(build())
    with instrument.profile():
        assert state_after_three(build()) == plain
        resumed = build()
        resumed.load_state_dict(plain)
        assert list(resumed) == list(range(3, 40))


def test_an_iterator_born_inside_goes_on_and_is_seen_by_a_later_profile():
    original = vars(nodes.BaseNode)["__next__"]
    with instrument.profile():
        iterator = iter(build())
        items = [next(iterator)]
    assert vars(nodes.BaseNode)["__next__"] is original
    items += [next(iterator) for _ in range(9)]
    prof, rest = profiled(iterator)
    assert items + rest == list(range(40))
    assert counts(prof)["Prefetcher"] == 30
    assert [loop.name for loop in prof.diagnose().loops] == ["Prefetcher"]


def test_a_prefetcher_is_a_queue_from_mid_epoch():
    iterator = iter(nodes.Loader(nodes.Prefetcher(nodes.Mapper(numbers(24), slow), 2)))
    next(iterator)
    prof, items = profiled(iterator)
    assert items == list(range(1, 24))
    assert [loop.name for loop in prof.diagnose().loops] == ["Prefetcher"]
    assert_booked(prof, "Mapper(slow)", slow)


@pytest.mark.parametrize("in_source", [True, False])
def test_errors_reach_the_consumer(in_source):
    functions = [(1).__floordiv__, quick]
    first, second = functions if in_source else functions[::-1]
    loader = nodes.Loader(nodes.ParallelMapper(nodes.Mapper(numbers(3), first), second, 2))
    with instrument.profile() as prof, pytest.raises(ZeroDivisionError) as raised:
        list(loader)
    assert "pipespan:" not in str(raised.value)
    assert sum(stage.errors for stage in prof.stages()) == 1 + in_source


def test_a_profile_of_this_thread_follows_its_queues():
    with instrument.profile(threads="current") as prof:
        list(build())
    assert counts(prof)["SamplerWrapper"] == 40
    assert threading.get_native_id() not in {e.thread for e in spans(prof, "SamplerWrapper")}
