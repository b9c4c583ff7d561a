"""torch's operators appear under the span that ran them, and our spans in torch's profile."""

import threading
import time
from collections import Counter

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import DataLoader

import export
import instrument
from datapipes import IterableWrapper
from instrument import ProfilingWarning, record_function
from instrument.adapters.torch.operators import Tap
from instrument.base import hooks, warning

X = torch.ones(2, 3)


def named(prof, name):
    return [event for event in prof.events() if event.name == name]


def parents(prof, name):
    return [event.cpu_parent and event.cpu_parent.name for event in named(prof, name)]


def operators(prof):
    return Counter(event.name for event in prof.events() if event.scope == "torch")


def double(x):
    return x * 2


def negate(x):
    return -x


def test_operators_go_under_the_stage_or_span_that_ran_them():
    with instrument.profile(with_torch=True) as prof:
        for x in IterableWrapper([X] * 200).map(double).map(negate):
            with record_function("step"):
                x.cos()
        X.exp()
    assert parents(prof, "aten::mul") == ["Mapper(double)"] * 200
    assert parents(prof, "aten::neg") == ["Mapper(negate)"] * 200
    assert parents(prof, "aten::cos") == ["step"] * 200
    assert parents(prof, "aten::exp") == [None]
    assert [event.step for event in named(prof, "aten::mul")] == list(range(200))
    assert {event.tid for event in prof.events()} == {threading.get_native_id()}
    assert "Mapper(double)" in prof.report()


def test_operators_are_on_our_clock_and_nest():
    with instrument.profile(with_torch=True) as prof, record_function("outer"):
        time.sleep(0.01)
        with torch.profiler.record_function("theirs"), record_function("inner"):
            time.sleep(0.01)
            torch.ones(3)
    [outer], [theirs], [ones] = (named(prof, name) for name in ("outer", "theirs", "aten::ones"))
    assert (theirs.scope, theirs.cpu_parent, ones.cpu_parent.name) == ("torch", outer, "inner")
    assert outer.start_ns + 9e6 < theirs.start_ns < ones.start_ns - 9e6
    assert ones.start_ns < outer.start_ns + outer.duration_ns
    assert [child.name for child in ones.cpu_children] == ["aten::empty", "aten::fill_"]
    assert ones.self_ns == ones.duration_ns - sum(c.duration_ns for c in ones.cpu_children)
    assert set(operators(prof)) == {"theirs", "aten::ones", "aten::empty", "aten::fill_"}


def test_operators_are_counted_as_torch_counts_them():
    def work():
        with torch.profiler.record_function("twice"), torch.profiler.record_function("twice"):
            torch.nn.functional.linear(X, X).mean().sum().softmax(0)

    with torch.profiler.profile() as theirs:
        work()
    with instrument.profile(with_torch=True) as prof:
        work()
    calls = [(event.name, event.cpu_parent and event.cpu_parent.name) for event in theirs.events()]
    assert Counter(calls) == Counter(
        (name, parent) for name in operators(prof) for parent in parents(prof, name)
    )
    for event in prof.events():
        assert event.self_ns == event.duration_ns - sum(c.duration_ns for c in event.cpu_children)


def test_a_span_from_begin_adopts_no_operator():
    with instrument.profile(with_torch=True) as prof, record_function("outer"):
        span = instrument.begin("loose")
        X.neg()
        span.end()
    assert parents(prof, "aten::neg") == ["outer"]


@pytest.mark.skipif(torch.__version__ < "2.8", reason="older releases have no such events")
def test_dispatch_modes_and_subclasses_have_their_events():
    class Mode(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            return func(*args, **(kwargs or {}))

    class Subclass(torch.Tensor):
        @classmethod
        def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
            return X

    tensor = torch.Tensor._make_wrapper_subclass(Subclass, (2, 3))
    with instrument.profile(with_torch=True) as prof:
        with Mode():
            X.neg()
        tensor.exp()
    assert parents(prof, "PythonDispatchMode") == ["aten::neg"]
    assert parents(prof, "PythonSubclass") == ["aten::exp"]


def test_shapes_reach_parquet_and_load(tmp_path):
    with instrument.profile(with_torch=True, record_shapes=True, directory=tmp_path / "r") as prof:
        torch.mm(X, X.T)
    stored = export.read_parquet(export.to_parquet(prof, tmp_path / "p.parquet"))
    for each in (prof, stored, instrument.load(tmp_path / "r")):
        assert [event.input_shapes for event in named(each, "aten::mm")] == [[[2, 3], [3, 2]]]


def test_summary_mode_counts_operators():
    with instrument.profile(with_torch=True, mode="summary") as prof:
        X.neg().neg()
    assert [(row.key, row.scope, row.count) for row in prof.key_averages()] == [
        ("aten::neg", "torch", 2)
    ]


def test_stages_on_other_threads_have_their_operators():
    pipe = IterableWrapper([X] * 30).map(double).prefetch(2).parallel_map(negate, workers=3)
    with instrument.profile(with_torch=True) as prof:
        assert len(list(pipe)) == 30
    assert parents(prof, "aten::mul") == ["Mapper(double)"] * 30
    assert parents(prof, "aten::neg") == ["negate"] * 30
    assert all(event.tid == event.cpu_parent.tid for event in named(prof, "aten::neg"))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_operators_on_torchs_own_threads_are_kept():
    unit = torch.jit.CompilationUnit("""
def work(x):
    return x.exp()

def forked(x):
    return torch.jit.wait(torch.jit.fork(work, x))
""")
    with instrument.profile(with_torch=True) as prof, record_function("step"):
        unit.forked(X)
    [exp] = named(prof, "aten::exp")
    assert exp.thread_name == f"torch {exp.tid}"
    assert "step" not in parents(prof, "aten::exp")


def test_a_profile_of_one_thread_has_no_operator_of_another():
    thread = threading.Thread(target=record_function("work")(X.exp))
    with instrument.profile(with_torch=True, threads="current") as prof:
        thread.start()
        thread.join()
        X.neg()
    assert operators(prof) == {"aten::neg": 1}


def test_a_thread_is_let_go_if_the_profile_stops_as_its_span_begins():
    prof, left_on = instrument.profile(with_torch=True), []
    began, stopped = threading.Event(), threading.Event()

    class Pause:
        def start(self, span):
            began.set()
            stopped.wait(60)

        def end(self, span, context):
            pass

    def work():
        record_function("work")(X.exp)()
        left_on.append(torch.autograd._profiler_enabled())

    thread = threading.Thread(target=work)
    with prof:
        hooks.probe_makers.append(lambda sessions: Pause())
        thread.start()
        began.wait(60)
        hooks.probe_makers.pop()
    stopped.set()
    thread.join()
    assert left_on == [False]


def test_profiles_nest_overlap_and_add_up():
    first, second = instrument.profile(with_torch=True), instrument.profile(with_torch=True)
    with instrument.profile() as plain:
        first.enable()
        with torch.profiler.record_function("across"):
            X.neg()
            second.enable()
            X.exp()
        first.disable()
        X.cos()
        second.disable()
        X.tan()
        with first:
            X.neg()
    assert operators(first) == {"across": 1, "aten::neg": 2, "aten::exp": 1}
    assert parents(first, "aten::exp") == ["across"]
    assert operators(second) == {"aten::exp": 1, "aten::cos": 1}
    assert not operators(plain)
    assert not torch.autograd._profiler_enabled()


def test_a_span_still_open_at_the_end_keeps_its_operators():
    prof = instrument.enable(with_torch=True)
    with record_function("open"):
        X.neg()
        instrument.disable()
    assert parents(prof, "aten::neg") == ["open"]


def test_a_running_torch_profiler_keeps_its_thread():
    with (
        torch.profiler.profile() as theirs,
        pytest.warns(ProfilingWarning, match="torch's profiler is running"),
        instrument.profile(with_torch=True) as prof,
    ):
        X.neg()
    assert [event.name for event in theirs.events()] == ["aten::neg"]
    assert not operators(prof)


def test_we_give_way_to_a_torch_profiler_started_later():
    with instrument.profile(with_torch=True) as prof:
        X.exp()
        with pytest.warns(ProfilingWarning, match="is running"), torch.profiler.profile() as theirs:
            X.neg()
    assert [event.name for event in theirs.events()] == ["aten::neg"]
    assert operators(prof) == {"aten::exp": 1}


def test_a_torch_profiler_is_refused_where_torch_could_crash():
    with instrument.profile(with_torch=True) as prof, torch.profiler.record_function("open"):
        with pytest.raises(RuntimeError, match="cannot start inside"):
            torch.profiler.profile().start()
        X.neg()
    assert parents(prof, "aten::neg") == ["open"]


def test_disabling_on_another_thread_warns():
    prof = instrument.profile(with_torch=True)
    thread = threading.Thread(target=prof.enable)
    thread.start()
    thread.join()
    with pytest.warns(ProfilingWarning, match="unless the same thread"):
        prof.disable()


def is_profiled(_):
    return torch.autograd._profiler_enabled()


def test_forked_workers_run_without_torchs_profiler():
    loader = DataLoader(
        range(4), num_workers=2, collate_fn=is_profiled, multiprocessing_context="fork"
    )
    with instrument.profile(with_torch=True) as prof:
        assert list(loader) == [False] * 4
        X.neg()
    assert operators(prof)["aten::neg"] == 1


def test_use_cuda_needs_a_device(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(RuntimeError, match="needs a CUDA device"):
        instrument.enable(use_cuda=True)
    assert not instrument.is_enabled()


def test_a_torch_without_the_legacy_profiler_is_left_alone(monkeypatch):
    monkeypatch.delattr(torch._C._autograd, "_enable_profiler_legacy")
    monkeypatch.setattr(warning, "_given", set())
    with (
        pytest.warns(ProfilingWarning, match="leave out torch's operators"),
        instrument.profile(with_torch=True) as prof,
        record_function("step"),
    ):
        X.neg()
    assert [event.name for event in prof.events()] == ["step"]


def test_our_spans_show_in_a_torch_profile():
    before = torch.autograd.profiler._disable_profiler
    with instrument.profile(show_in_torch=True), torch.profiler.profile() as theirs:
        for x in IterableWrapper([X] * 2).map(double):
            with record_function("step\0\ud800é"):
                x.neg()
    found = [(e.name, e.cpu_parent and e.cpu_parent.name) for e in theirs.events()]
    assert found.count(("aten::mul", "Mapper(double)")) == 2
    assert found.count(("aten::neg", "step\\x00\\ud800é")) == 2
    assert ("IterableWrapper", "Mapper(double)") in found
    assert torch.autograd.profiler._disable_profiler is before


def test_shown_spans_may_outlast_torchs_profiles():
    with instrument.profile(show_in_torch=True) as prof:
        spans = []
        for _ in range(10):
            with torch.profiler.profile() as theirs:
                for span in spans:
                    span.end()
                spans = [instrument.begin(f"long {i}") for i in range(300)]
            assert len(theirs.events()) == 300
        for span in spans:
            span.end()
    assert len(prof.events()) == 3000


def test_shown_spans_do_not_come_back():
    with instrument.profile(with_torch=True, show_in_torch=True) as prof, record_function("step"):
        X.neg()
    assert [(e.name, e.scope) for e in prof.events()] == [("step", "user"), ("aten::neg", "torch")]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_span_ends_on_a_jit_future_by_its_handle():
    with instrument.profile() as prof:
        span = instrument.begin("forked")
        future = instrument.end_on(span.handle, torch.jit.fork(negate, X))
        assert torch.equal(torch.jit.wait(future), -X)
    assert [(event.name, event.outcome) for event in prof.events()] == [("forked", "ok")]


def test_torch_is_loaded_only_on_request(python):
    python("""
        import sys, pytest, instrument
        instrument.enable()
        assert not {"torch", "ray"} & set(sys.modules)
        sys.modules["torch"] = None
        with pytest.raises(ImportError, match="with_torch=True needs torch"):
            instrument.enable(with_torch=True)
        del sys.modules["torch"]
        instrument.enable(with_torch=True)  # and it may be left on at exit
        sys.modules["torch"].ones(2)
    """)


@pytest.mark.parametrize("by_shape", [False, True])
def test_self_device_time_leaves_out_the_operators_inside(by_shape, monkeypatch):
    made_up = {"block": 9000, "aten::matmul": 7000, "aten::mm": 6000}
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(
        "instrument.adapters.torch.device.timed",
        lambda operators: [
            each._replace(device_ns=made_up.get(each.name, 0)) for each in operators
        ],
    )
    start = Tap.start
    monkeypatch.setattr(Tap, "start", lambda tap, shapes, cuda: start(tap, shapes, False))
    with instrument.profile(use_cuda=True, record_shapes=True) as prof:
        for _ in range(2):
            with torch.profiler.record_function("block"), record_function("ours"):
                time.sleep(0.001)
                torch.matmul(X, X.T)
    rows = {row.key: row for row in prof.key_averages(by_shape) if row.device_time_total}
    assert {key: (row.self_cuda_time_total, row.cuda_time_total) for key, row in rows.items()} == {
        "block": (4, 18),
        "aten::matmul": (2, 14),
        "aten::mm": (12, 12),
    }
