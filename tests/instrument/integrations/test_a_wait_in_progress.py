"""A loader that hangs until it is let go. The bounds hold on a busy host too."""

import contextlib
import multiprocessing
import threading
import time

import pytest
from prometheus_client import CollectorRegistry

import instrument
from datapipes import IterableWrapper
from export.cli import top
from instrument.diagnosis import thresholds

PAUSE = 0.1


class Gate:
    def __init__(self, at):
        context = multiprocessing.get_context("fork")
        self.at, self.reached, self.opened = at, context.Event(), context.Event()

    def __call__(self, number):
        if number == self.at:
            self.reached.set()
            assert self.opened.wait(60)
        return number

    def __len__(self):
        return 12

    __getitem__ = __call__

    @contextlib.contextmanager
    def watched(self, look):
        """What `look` gives in the hang, once the loop has had time to run dry, and then again."""
        seen = []

        def watch():
            try:
                assert self.reached.wait(60)
                time.sleep(PAUSE)
                deadline = time.monotonic() + 60
                while self.taken < self.at and time.monotonic() < deadline:
                    time.sleep(PAUSE)
                for _ in range(2):
                    time.sleep(PAUSE)
                    seen.append(look())
            finally:
                self.opened.set()

        self.taken = 0
        (watcher := threading.Thread(target=watch)).start()
        yield seen
        watcher.join()

    def loop(self, loader):
        for _ in loader:
            self.taken += 1


def gated(gate):
    return IterableWrapper(range(12)).map(gate).named("Gate")


def ending_late(gate):
    yield from range(gate.at)
    gate(gate.at)


def torch_loader(workers):
    def make(gate):
        from torch.utils.data import DataLoader

        context = "fork" if workers else None
        return DataLoader(gate, num_workers=workers, multiprocessing_context=context)

    return make


def pool(gate):
    return IterableWrapper(range(12)).parallel_map(lambda n: gate(n), 1).named("Gate")


LOADERS = {
    "plain": lambda gate: gated(gate).batch(1),
    "at its end": lambda gate: instrument.iterate(ending_late(gate), "Gate"),
    "prefetch": lambda gate: gated(gate).prefetch(2).batch(1),
    "pool": pool,
    "beside another": lambda gate: zip(IterableWrapper(range(12)), gated(gate), strict=True),
    "torch": torch_loader(0),
    "torch with a worker": torch_loader(1),
}


def scraper(prof):
    (registry := CollectorRegistry()).register(instrument.PrometheusCollector(prof))

    def scrape():
        began = time.monotonic()
        samples = [sample for family in registry.collect() for sample in family.samples]
        found = {"/".join([each.name, *each.labels.values()]): each.value for each in samples}
        waited = sum(v for name, v in found.items() if name.startswith("pipespan_wait_seconds"))
        return found | {"waited": waited, "at": began}

    return scrape


@pytest.mark.parametrize("at", [0, 8], ids=["first", "later"])
@pytest.mark.parametrize("kind", LOADERS)
def test_a_hang_is_counted_as_it_goes_on_and_only_once(kind, at):
    loader = LOADERS[kind](gate := Gate(at))
    with instrument.profile(mode="summary") as prof:
        scrape, began = scraper(prof), time.monotonic()
        with gate.watched(lambda: (scrape(), prof.metrics())) as seen:
            gate.loop(loader)
        last = scrape()
    (before, _), (during, metrics) = seen
    assert during["pipespan_wait_fraction"] == 1 == metrics["pipespan/wait_fraction"]
    assert during["waited"] - before["waited"] >= 0.99 * PAUSE
    assert metrics["pipespan/stage/Gate" if at else "pipespan/cause/startup"] == 1
    assert last["waited"] <= last["pipespan_loop_seconds_total"] * 1.001
    assert last["pipespan_loop_seconds_total"] - during["pipespan_loop_seconds_total"] <= (
        time.monotonic() - during["at"]
    )
    assert last["waited"] <= time.monotonic() - began
    assert all(last[name] >= during[name] for name in during if "_total" in name)


def test_a_thread_that_idles_in_a_call_hides_no_loop():
    gate = Gate(0)
    with instrument.profile(mode="summary") as prof:
        (idler := threading.Thread(target=list, args=[gated(gate)])).start()
        assert gate.reached.wait(60)
        list(instrument.iterate(range(5)))
        metrics = prof.metrics()
        gate.opened.set()
        idler.join()
    assert metrics["pipespan/steps"] == 5


def test_a_queue_that_is_being_filled_is_no_wait():
    gate = Gate(2)
    with instrument.profile(mode="summary") as prof:
        next(items := iter(gated(gate).prefetch(4)))
        assert gate.reached.wait(60)
        prof.metrics()
        metrics = prof.metrics()
        gate.opened.set()
        list(items)
    assert metrics["pipespan/wait_fraction"] == 0


def test_a_live_report_and_top_say_what_hangs(tmp_path, monkeypatch):
    monkeypatch.setattr(thresholds, "HUNG_NS", 0)
    gate = Gate(8)
    with instrument.profile(directory=tmp_path) as prof:
        screens = top._screens([str(tmp_path)], 0.01)
        list(instrument.iterate([0], "earlier"))
        next(screens)
        with gate.watched(lambda: (prof.report(), next(screens), prof.diagnose())) as seen:
            gate.loop(gated(gate).batch(1))
    report, screen, diagnosis = seen[0]
    assert "STARVED: " in report and "NOT STARVED" not in report + screen
    assert "The loop has been waiting for" in report and "Gate (" in report
    assert "STARVED: " in screen and "◀ bottleneck (hung)" in screen
    assert diagnosis.bottleneck.name == "Gate" and diagnosis.wait_ns > 1e9 * PAUSE
    assert diagnosis.to_dict()["remedy"] is None
    assert "has been waiting" not in prof.report()
