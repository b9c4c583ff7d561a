import asyncio
import random
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
from workloads import counts, event, names

import instrument
from datapipes import IterableWrapper
from instrument import add_observer, profile, record_function, recording, tags


def span(name="a"):
    with record_function(name):
        pass


def elsewhere(function):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(function).result()


def watch(**options):
    seen = []
    add_observer(seen.append, **options)
    return seen


def test_the_context_travels_to_the_end_on_another_thread_with_no_profile_open():
    ended = []
    add_observer(
        lambda span: f"of {span.name}", lambda span, context: ended.append((span, context))
    )
    elsewhere(instrument.begin("a").end)
    ((span, context),) = ended
    assert (context, span.outcome) == ("of a", "ok") and span.duration_ns > 0


def test_thread_local_observers_see_their_thread_alone():
    everywhere, here = watch(), watch(thread_local=True)
    span("here"), elsewhere(lambda: span("there"))
    assert [each.name for each in everywhere] == ["here", "there"]
    assert [each.name for each in here] == ["here"]


@pytest.mark.parametrize("thread_local", [False, True])
def test_an_observer_may_remove_itself(thread_local):
    calls = []

    def on_start(span):
        calls.append("start")
        instrument.remove_observer(handle)

    handle = add_observer(on_start, lambda *_: calls.append("end"), thread_local=thread_local)
    span(), span()
    assert calls == ["start", "end"] and not instrument.is_enabled()


def test_filters():
    state, run = random.getstate(), [False]
    never, always, half, other_half = (watch(sampling=p, needs_ids=True) for p in (0, 1, 0.5, 0.5))
    stages, gated = watch(scopes=["datapipe"]), watch(should_run=lambda: run[0])
    for _ in range(1000):
        span()
    assert (len(never), len(always), len(stages), len(gated)) == (0, 1000, 0, 0)
    assert 350 < len(half) < 650
    assert {each.id for each in half} != {each.id for each in other_half}
    assert random.getstate() == state
    run[0] = True
    list(IterableWrapper([1]))
    assert [each.outcome for each in stages] == ["ok", "exhausted"] and len(gated) == 2


def test_inputs_and_ids_only_when_asked_for():
    plain, asking = watch(), watch(needs_inputs=True, needs_ids=True)
    with profile() as prof:
        instrument.begin("a", 1, "two").end()
    assert (plain[0].inputs, plain[0].id) == ([], 0)
    assert (asking[0].inputs, asking[0].id) == ([1, "two"], event(prof, "a").id)


def test_a_failing_observer_is_reported_once_and_breaks_nothing(capsys):
    add_observer(lambda span: 1 / 0)
    good = watch()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert list(IterableWrapper(range(3))) == [0, 1, 2]
    assert capsys.readouterr().err.count("ZeroDivisionError") == 1 and len(good) == 4


def test_what_an_observer_does_is_not_observed():
    add_observer(lambda _: span("inside"))
    with profile() as prof:
        span()
    assert names(prof) == ["a"]


@pytest.mark.parametrize("options", [{"sampling": 2}, {"scopes": ["users"]}, {"on_end": 1}])
def test_bad_arguments(options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        add_observer(**options)


def test_the_guard_nests_and_belongs_to_one_thread():
    seen = watch()
    with profile() as prof, recording(False):
        span("A")
        with recording(True):
            span("B")
            with recording(False):
                span("C")
        span("D")
        assert not instrument.is_enabled()
        thread = threading.Thread(target=span, args=("other thread",))
        thread.start(), thread.join()
    assert names(prof) == [each.name for each in seen]
    assert [name for name in names(prof) if name != "other thread"] == ["B"]


def test_guards_and_tags_belong_to_one_task():
    async def task(name, flag):
        with recording(flag), tags(task=name):
            for _ in range(2):
                await asyncio.sleep(0)
                span(name)

    async def main():
        await asyncio.gather(task("a", True), task("off", False), task("b", True))

    with profile() as prof:
        asyncio.run(main())
    assert [(e.name, e.tags["task"]) for e in prof.function_events] == [("a", "a"), ("b", "b")] * 2


def test_tags_nest_and_restore():
    seen = watch()
    with profile() as prof:
        with tags(epoch=1, split="train"):
            with tags(epoch=2):
                span()
            span()
        span()
    expected = [{"epoch": 2, "split": "train"}, {"epoch": 1, "split": "train"}, {}]
    assert [e.tags for e in prof.function_events] == [each.tags for each in seen] == expected


def test_propagate_carries_everything_and_leaves_nothing():
    local = watch(thread_local=True)
    with profile(threads="current") as prof, ThreadPoolExecutor(1) as pool:
        with tags(request=7), record_function("parent"):
            carried = instrument.propagate(span)
        with recording(False):
            silenced = instrument.propagate(span)
        for function, name in ((carried, "child"), (silenced, "off"), (span, "unrelated")):
            pool.submit(function, name).result()
    assert counts(prof) == {"parent": 1, "child": 1}
    child = event(prof, "child")
    assert (child.cpu_parent.name, child.tags) == ("parent", {"request": 7})
    assert child.thread != threading.get_native_id()
    assert [each.name for each in local] == ["parent", "child"]


@pytest.mark.parametrize("run", [span, lambda: next(iter(IterableWrapper([1])))])
def test_a_start_gets_its_end_even_if_the_profile_closes_in_between(run):
    ended = []
    with profile() as prof:
        add_observer(lambda _: prof.disable(), lambda span, _: ended.append(span.outcome))
        run()
    assert ended == ["cancelled"]
