import math
import re
import threading
import time
from html.parser import HTMLParser

import made_up
import pytest
from booking import least_ns
from view_samples import HOSTILE
from workloads import nap

import export
import instrument
from datapipes import IterableWrapper

WAIT, STEPS = "pipespan/wait_fraction", "pipespan/steps"


def test_a_stored_profile_s_metrics_are_its_diagnosis():
    prof = made_up.profile(made_up.loader(10, cpu=24, sampler=6))
    metrics, diagnosis = prof.metrics(), prof.diagnose()
    assert metrics[WAIT] == pytest.approx(diagnosis.wait_fraction, abs=0.01)
    assert metrics["pipespan/items_per_second"] == pytest.approx(25, rel=0.02)
    assert metrics["pipespan/cause/sampler"] == pytest.approx(0.2, abs=0.01)
    assert metrics["pipespan/stage/Photos"] == pytest.approx(0.8, abs=0.01)
    assert sum(v for name, v in metrics.items() if "/cause/" in name) == pytest.approx(1)
    assert prof.metrics()[STEPS] == 0


def test_each_call_covers_the_time_since_the_last():
    pipe = IterableWrapper(range(90)).map(lambda n: nap(n, 0.01 * (30 <= n < 60))).named("a b/c")
    found, start = [], time.monotonic()
    with instrument.profile(mode="summary") as prof:
        for number in pipe:
            time.sleep(0.005)
            if number % 30 == 29:
                found.append(prof.metrics())
    assert [each[STEPS] for each in found] == [30] * 3
    elapsed = time.monotonic() - start
    seconds = [30 / each["pipespan/items_per_second"] for each in found]
    assert sum(seconds) < elapsed
    for each, whole in zip(found, seconds, strict=True):
        assert 1e9 * whole * (1 - each[WAIT]) >= 29 * least_ns(0.005)
    waited = seconds[1] * found[1][WAIT]
    assert 1e9 * waited * found[1]["pipespan/stage/a_b_c"] >= 30 * least_ns(0.01)
    for name, value in found[1].items():
        assert re.fullmatch(r"[\w/-]+", name) and type(value) is float and math.isfinite(value)


def test_with_nothing_recorded_they_are_zeros(no_profiling_warning):
    assert set(instrument.profile().metrics().values()) == {0}
    with instrument.profile() as prof:
        assert set(prof.metrics().values()) == {0}


def test_reading_from_another_thread_loses_no_step(no_profiling_warning):
    counts, done = [], threading.Event()

    def read():
        while not done.is_set():
            counts.append(prof.metrics()[STEPS])

    with instrument.profile() as prof:
        (reader := threading.Thread(target=read)).start()
        try:
            for _ in IterableWrapper(range(300)).map(lambda n: nap(n, 0.0002)):
                pass
        finally:
            done.set()
            reader.join()
    assert sum(counts) + prof.metrics()[STEPS] == 300


def test_no_framework_is_imported_until_it_is_used(python):
    python("""
        import sys, instrument
        with instrument.profile() as prof:
            list(instrument.iterate(range(9)))
        prof.metrics(), prof._repr_html_()
        assert not {"lightning", "transformers", "prometheus_client", "torch"} & set(sys.modules)
    """)


class Page(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.tags, self.text = set(), ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)

    def handle_data(self, data):
        self.text += data


@pytest.mark.parametrize("name", HOSTILE[:2])
def test_a_notebook_shows_the_verdict_and_names_as_text(name):
    prof = made_up.profile(made_up.serial(5, cpu=20, label=name))
    for page in map(Page, (prof._repr_html_(), prof.diagnose()._repr_html_())):
        assert prof.report().partition("   ")[0] in page.text and name in page.text
        assert page.tags == {"div", "p", "b", "pre"}


def test_a_notebook_shows_an_empty_or_stored_profile(tmp_path):
    empty = instrument.profile()
    assert empty.report().partition("   ")[0] in Page(empty._repr_html_()).text
    prof = made_up.profile(made_up.serial(5, cpu=20))
    again = export.read_parquet(export.to_parquet(prof, tmp_path / "run.parquet"))
    assert again._repr_html_() == prof._repr_html_()
