"""Each span is charged its own time, under its own parent, wherever it begins and ends."""

import asyncio
import contextlib
import inspect
import threading
import time
from concurrent.futures import Future, ThreadPoolExecutor

import greenlet
import pytest
from booking import assert_sleeps
from workloads import assert_spans_nest, by_name, counts, event, identity, items, names, rows

import instrument
from datapipes import IterableWrapper, IterDataPipe
from instrument import begin, profile, record_function

MS = 1000  # in the events' unit


def parents(prof):
    return {e.name: e.cpu_parent and e.cpu_parent.name for e in prof.function_events}


def test_blocks_nest_with_stages():
    def decode(item):
        with record_function("decode", "jpeg"):
            return item

    with profile() as prof, record_function("epoch"):
        for _ in IterableWrapper(range(2)).map(decode):
            with record_function("train"):
                pass
    assert parents(prof) == {
        "epoch": None,
        "Mapper(decode)": "epoch",
        "IterableWrapper": "Mapper(decode)",
        "decode": "Mapper(decode)",
        "train": "epoch",
    }
    assert [(row["args"], row["step"]) for row in rows(prof, name="decode")] == [
        ("jpeg", 0),
        ("jpeg", 1),
    ]
    assert [row["step"] for row in rows(prof, name="train")] == [0, 1]
    assert_spans_nest(prof)


def test_one_object_may_be_entered_again_and_within_itself():
    span = record_function("a")
    with profile() as prof:
        with span, span:
            pass
        with contextlib.ExitStack() as stack:
            stack.enter_context(span)
    assert [e.cpu_parent is None for e in prof.function_events] == [True, False, True]


def test_an_exception_passes_through_and_is_the_outcome():
    with profile() as prof, pytest.raises(KeyError), record_function("a"):
        raise KeyError
    assert (event(prof, "a").outcome, event(prof, "a").error) == ("error", "KeyError")


def test_the_decorator_keeps_the_kind_of_function():
    @record_function("plain")
    def plain(depth):
        return depth and plain(depth - 1)

    @record_function("coroutine")
    async def coroutine():
        await asyncio.sleep(0.02)
        return [item async for item in stream()]

    @record_function("stream")
    async def stream():
        yield 1

    @record_function("generator")
    def generator():
        try:
            return (yield 1)
        except KeyError:
            yield "handled"

    assert inspect.iscoroutinefunction(coroutine) and inspect.isgeneratorfunction(generator)
    assert inspect.isasyncgenfunction(stream) and plain.__name__ == "plain"
    with profile() as prof:
        assert plain(2) == 0 and asyncio.run(coroutine()) == [1]
        first, second, start = generator(), generator(), time.perf_counter_ns()
        next(first), next(second)
        with record_function("consumer"):
            time.sleep(0.2)
        with pytest.raises(StopIteration, match="sent"):
            first.send("sent")
        assert second.throw(KeyError()) == "handled"
        second.close()
        elapsed = time.perf_counter_ns() - start
    assert counts(prof) == {"plain": 3, "coroutine": 1, "stream": 1, "generator": 2, "consumer": 1}
    assert {e.scope for e in prof.function_events if e.name != "consumer"} == {"function"}
    assert event(prof, "coroutine").cpu_time >= 20 * MS
    assert event(prof, "consumer").cpu_parent is None
    spans = rows(prof, name="generator") + rows(prof, name="consumer")
    assert sum(row["duration_ns"] for row in spans) < 1.02 * elapsed


@pytest.mark.parametrize("finish", [True, False])
def test_a_span_held_across_a_yield_is_suspended_with_its_stage(finish):
    class Holding(IterDataPipe):
        def __iter__(self):
            with record_function("outer"), record_function("held"):
                for item in range(2):
                    time.sleep(0.005)
                    yield item

    with profile() as prof:
        start = time.perf_counter_ns()
        for item in Holding():
            with record_function("consumer"):
                time.sleep(0.2)
            if item and not finish:
                break
        elapsed = time.perf_counter_ns() - start
    held, consumed = event(prof, "held"), sum(r["duration_ns"] for r in rows(prof, name="consumer"))
    assert held.cpu_time >= 10 * MS and held.duration_ns + consumed < 1.02 * elapsed
    assert held.outcome == ("ok" if finish else "cancelled")
    assert parents(prof) == {"Holding": None, "outer": "Holding", "held": "outer", "consumer": None}
    roots = sum(row["duration_ns"] for row in rows(prof, parent_id=None))
    assert sum(row["self_ns"] for row in rows(prof)) >= roots


def test_blocks_that_end_out_of_order_or_on_another_thread():
    def holding(name):
        with record_function(name):
            yield

    def finish_inside_a_stage(item):
        return list(early)

    with profile() as prof:
        with record_function("outer"):
            next(late := holding("late"))
        next(moved := holding("moved"))
        thread = threading.Thread(target=list, args=(moved,))
        thread.start(), thread.join()
        next(early := holding("early"))
        list(IterableWrapper([1]).map(finish_inside_a_stage))
        list(late)
        with record_function("after"):
            pass
    assert {row["outcome"] for row in rows(prof, scope="user")} == {"ok"}
    assert parents(prof)["after"] is parents(prof)["early"] is None
    assert event(prof, "moved").is_async


def test_begin_ends_once_from_any_thread_or_by_handle():
    with profile() as prof, record_function("outer"):
        here, there, handled = begin("here"), begin("there"), begin("handled").handle
        here.end(), here.end()
        with ThreadPoolExecutor(1) as pool:
            pool.submit(there.end).result()
        assert event(prof, "handled").outcome == "open"
        instrument.end(handled), instrument.end(handled)
    assert counts(prof) == {"outer": 1, "here": 1, "there": 1, "handled": 1}
    assert [e.is_async for e in prof.function_events] == [False, False, True, False]
    assert {e.thread for e in prof.function_events} == {threading.get_native_id()}
    assert set(parents(prof).values()) == {None, "outer"}


SETTLE = {
    "ok": lambda future: future.set_result(1),
    "error": lambda future: future.set_exception(KeyError()),
    "cancelled": lambda future: future.cancel(),
}


@pytest.mark.parametrize("outcome", SETTLE)
@pytest.mark.parametrize("already_done", [False, True])
@pytest.mark.parametrize("library", ["concurrent", "asyncio"])
def test_a_span_lasts_until_its_future_settles(outcome, already_done, library):
    async def main():
        future = Future() if library == "concurrent" else asyncio.Future()
        if already_done:
            SETTLE[outcome](future)
        with record_function("call") as span:
            assert span.end_on(future) is future
        with record_function("next"):
            await asyncio.sleep(0.03)
        if not already_done:
            SETTLE[outcome](future)
        return future.cancelled() or future.exception()

    with profile() as prof:
        asyncio.run(main())
    assert event(prof, "call").outcome == outcome
    assert already_done or event(prof, "call").cpu_time >= 30 * MS
    assert event(prof, "next").cpu_parent is None


def test_a_span_around_a_one_second_future():
    with profile() as prof, ThreadPoolExecutor(1) as pool:
        with record_function("call") as span:
            future = span.end_on(pool.submit(time.sleep, 1))
        future.result()
        prof.disable()
    assert event(prof, "call").cpu_time >= 1000 * MS and event(prof, "call").is_async


def test_tasks_keep_their_own_parents():
    async def task(name):
        with record_function(name):
            await asyncio.sleep(0.01)
            with record_function(f"{name} inner"):
                await asyncio.sleep(0.01)
            list(IterableWrapper([1]).named(f"{name} pipe"))

    async def main():
        with record_function("gather"):
            await asyncio.gather(task("a"), task("b"))

    with profile() as prof, record_function("main"):
        asyncio.run(main())
    assert parents(prof) == {
        "main": None,
        "gather": "main",
        "a": "gather",
        "b": "gather",
        "a inner": "a",
        "b inner": "b",
        "a pipe": "a",
        "b pipe": "b",
    }
    task_a = event(prof, "a")
    assert task_a.self_ns == task_a.duration_ns - sum(c.duration_ns for c in task_a.cpu_children)


def test_iterate_takes_anything():
    async def stream():
        for item in range(6):
            await asyncio.sleep(0.005)
            yield item

    async def main():
        return [item async for item in instrument.iterate(stream())]

    with profile() as prof:
        again = instrument.iterate([1, 2], "list")
        assert (len(again), list(again), next(again), list(again)) == (2, [1, 2], 1, [2])
        assert list(instrument.iterate(map(abs, instrument.iterate(iter([1]), "inner")))) == [1]
        assert asyncio.run(main()) == list(range(6))
    assert items(prof) == {"list": 4, "inner": 1, "map": 1, "stream": 6}
    assert by_name(prof)["map"].inputs == ["inner"]
    (loop,) = [each for each in prof.diagnose().loops if each.name == "stream"]
    assert_sleeps(loop, "stream", 0.005)
    with pytest.raises(TypeError, match="iterable must be iterable"):
        instrument.iterate(3)


def test_greenlets_that_switch_inside_spans_lose_none():
    def switch(item):
        with record_function("switching"):
            other = next(each for each in lets if each is not greenlet.getcurrent())
            if not other.dead:
                other.switch()
        return item

    pipes = [IterableWrapper(range(50)).map(switch).map(identity) for _ in range(2)]
    with profile() as prof:
        lets = [greenlet.greenlet(lambda *_, pipe=pipe: list(pipe)) for pipe in pipes]
        while not all(each.dead for each in lets):
            next(each for each in lets if not each.dead).switch()
        with record_function("after"):
            pass
    assert set(items(prof).values()) == {50} and counts(prof)["switching"] == 100
    assert event(prof, "after").cpu_parent is None


@pytest.mark.parametrize("name", ['"quoted"', "é😀\t\n\0", "", "x" * 100_000], ids=len)
def test_any_text_round_trips(name):
    with profile() as prof, instrument.tags(tag=name[:100]), record_function(name, name[:100]):
        list(IterableWrapper([name[:100]]).named(name or "-").with_key(identity))
    assert names(prof)[:2] == [name, name or "-"]
    assert prof.function_events[0].args == prof.function_events[1].sample_key == name[:100]
    assert prof.function_events[0].tags == {"tag": name[:100]}


def test_a_lone_surrogate_is_escaped():
    with profile() as prof, instrument.tags(t="\ud800"), record_function("\ud800", "\ud800"):
        list(IterableWrapper(["\ud800"]).named("\ud800").with_key(identity))
    span, stage = prof.function_events[:2]
    assert span.name == span.args == span.tags["t"] == stage.name == stage.sample_key == "\\ud800"


def test_reports_cannot_drive_a_terminal():
    with profile() as prof, record_function("\x1b[2J\n"):
        list(IterableWrapper(range(9)).named("\x1b]0;x\x07\u202e"))
    for text in (prof.report(), prof.key_averages().table()):
        assert "\\x1b[2J\\n" in text and all(line.isprintable() for line in text.split("\n"))


@pytest.mark.parametrize("where", ["thread", "task"])
def test_a_decorated_generator_is_suspended_wherever_it_runs(where):
    @record_function("generator")
    def generator():
        for _ in range(2):
            with record_function("inside"):
                pass
            yield

    def consume():
        next(iterator := generator())
        with record_function("consumer"), ThreadPoolExecutor(1) as pool:
            pool.submit(list, iterator).result() if where == "thread" else list(iterator)

    async def task():
        consume()

    with profile() as prof:
        consume() if where == "thread" else asyncio.run(task())
    assert [e.name for e in event(prof, "generator").cpu_children] == ["inside", "inside"]
    assert event(prof, "consumer").cpu_parent is None


def test_closing_an_abandoned_generator_leaves_later_spans_in_place():
    def holding():
        with record_function("held"):
            yield

    with profile() as prof:
        next(abandoned := holding())
        with record_function("step"):
            abandoned.close()
            with record_function("child"):
                pass
    assert parents(prof)["child"] == "step"


def test_threads_that_share_a_span_object_each_end_their_own():
    span, gates = record_function("shared"), [threading.Event() for _ in range(3)]
    entered = threading.Semaphore(0)

    def run(gate):
        with span:
            entered.release()
            gate.wait()

    with profile() as prof:
        threads = [threading.Thread(target=run, args=(gate,)) for gate in gates]
        for thread in threads:
            thread.start(), entered.acquire()
        for thread, gate in zip(threads, gates, strict=True):
            gate.set(), thread.join()
    assert [(row["tid"], row["kind"]) for row in rows(prof)] == [
        (thread.native_id, "call") for thread in threads
    ]
