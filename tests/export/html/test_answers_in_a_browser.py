"""When it got slow, where and why, as a user sees it."""

import base64
import functools
import gzip
import json
import re
import time
from itertools import pairwise

import made_up
import pyarrow.compute as pc
import pytest
import torch
import view_samples as samples
from pages import tooltips
from playwright.sync_api import expect
from workloads import eventually

import export
import instrument

LOOKS = pytest.mark.parametrize(
    ("width", "scheme"), [(1280, "light"), (1280, "dark"), (800, "light"), (800, "dark")]
)


class Resize:
    def __call__(self, number):
        return number


class Photos(torch.utils.data.Dataset):
    def __init__(self):
        self.transform = Resize()

    def __len__(self):
        return 240

    def __getitem__(self, index):
        time.sleep(0.3 if index == 233 else 0.002)  # the share on the network
        return self.transform(index)


@functools.cache
def epochs():
    loader = torch.utils.data.DataLoader(Photos(), 4, num_workers=2)
    with instrument.profile() as prof:
        for _ in range(3):
            list(loader)
    return made_up.outweighing(prof, "Photos", lambda call: call.key == "233")


def slowing(ranks=1, windows=20, steps=100):
    """The last rank's decoding is far slower from the middle of the second epoch."""

    def window(rank, number):
        is_slow = rank == ranks - 1 and number >= 1.5 * windows
        return made_up.serial(100, cpu=60 if is_slow else 2, steps=steps)

    def process(rank):
        passes = [[window(rank, e * windows + n) for n in range(windows)] for e in range(3)]
        return made_up.over_time(*passes, rank=rank if ranks > 1 else None, host=f"host{rank}")

    return made_up.profile(*map(process, range(ranks)))


@LOOKS
def test_the_chart_shows_when_it_got_slow(opened, width, scheme):
    page = opened(slowing(), width, scheme=scheme)
    chart, onset = (page.locator(each).bounding_box() for each in (".over-time svg", ".onset"))
    assert (onset["x"] - chart["x"]) / chart["width"] == pytest.approx(102 / 262, abs=0.02)
    expect(page.locator(".onset-label")).to_contain_text(re.compile(r"from step (2,9|3,0)\d\d"))
    expect(page.locator(".legend")).to_have_text(["decode"])
    expect(page.locator(".epoch")).to_have_text(["epoch 0", "epoch 1", "epoch 2"])
    texts = page.locator(".over-time title").all_text_contents()
    assert "waited 2%" in texts[0] and "waited 38%, mostly for decode" in texts[-1]
    expect(page.locator("#findings dt")).to_contain_text(["slowdown"])
    ticks = [each.bounding_box() for each in page.locator(".tick").all()]
    assert all(a["x"] + a["width"] <= b["x"] for a, b in pairwise(ticks))


def test_a_day_on_64_ranks_is_small_and_shows_the_rank_that_decides(opened):
    prof = slowing(ranks=64, windows=42, steps=6700)
    history = prof.history()
    assert history[-1].end_ns - history[0].start_ns > 24 * 3600e9
    page = opened(prof, 800)
    expect(page.locator(".ranks li")).to_have_count(64)
    expect(page.locator(".ranks .decides b")).to_have_text("rank 63")
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")


def test_a_file_gives_the_same_page(tmp_path):
    for prof in epochs(), slowing(ranks=2):
        again = export.read_parquet(export.to_parquet(prof, tmp_path / "run.parquet"))
        one, other = (export.to_html(p, tmp_path / "page.html").read_text() for p in (prof, again))
        assert "The wait over time" in one and one == other


@LOOKS
def test_a_loader_s_page(opened, width, scheme):
    page = opened(epochs(), width, scheme=scheme)
    line = page.locator("#lines li").first
    expect(line).to_contain_text(re.compile(r"browser\.py:\d+\s+time\.sleep\(0\.3 if index"))
    places = {
        node.locator("b").inner_text().partition("(")[0].strip(): node.bounding_box()["x"]
        for node in page.locator(".node").all()
    }
    flow = [name for name in sorted(places, key=places.get) if name != "Sampler"]
    assert flow == ["Photos", "Resize", "Collate", "DataLoader"]
    labels = [each.bounding_box() for each in page.locator("#latency .axis span").all()]
    assert all(a["x"] + a["width"] <= b["x"] for a, b in pairwise(labels))
    assert page.locator("#latency svg").first.bounding_box()["width"] > 300
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")


def test_each_worker_keeps_its_row(opened):
    packed = opened(epochs()).locator("#spans").text_content()
    threads = json.loads(gzip.decompress(base64.b64decode(packed)))["threads"]
    assert len({event.pid for event in epochs().function_events if event.worker == 1}) == 3
    names = [each["name"] for each in threads if "worker 1" in each["process"]]
    assert len(names) == len(set(names)) and "MainThread" in names, names


def test_show_marks_the_span_and_a_sample_says_what_it_is(opened):
    page = opened(epochs(), height=700)
    page.get_by_role("button", name="Show index 233").first.click()
    expect(page.locator("#chosen")).to_be_in_viewport()
    expect(page.locator("#chosen")).to_contain_text(re.compile("Photos.*index: 233"))
    expect(page.locator("#chosen")).not_to_contain_text("item")
    expect(page.locator("canvas")).to_be_focused()
    marked = page.locator("canvas").evaluate("canvas => canvas.toDataURL()")
    page.keyboard.press("Escape")
    expect(page.locator("#chosen")).to_be_hidden()
    eventually(lambda: page.locator("canvas").evaluate("canvas => canvas.toDataURL()") != marked)
    page = opened(samples.blaming_decode(samples.threads()))
    expect(page.locator("#stragglers tbody th").first).to_have_text("key 17.jpg")


def test_a_chosen_span_stays_while_zooming_and_leaves_the_footer_free(opened):
    page = opened(epochs(), height=500)
    page.get_by_role("button", name="Show index 233").first.click()
    chosen, canvas = page.locator("#chosen"), page.locator("canvas")
    page.click("#zoom-out")
    before = canvas.get_attribute("data-start")
    page.keyboard.press("+")  # the button has the focus
    expect(canvas).not_to_have_attribute("data-start", before)
    expect(chosen).to_be_in_viewport()
    page.locator("footer").scroll_into_view_if_needed()
    box, footer = chosen.bounding_box(), page.locator("footer").bounding_box()
    assert box["y"] + box["height"] <= footer["y"]
    expect(page.locator("#hint kbd")).to_have_text(["+", "-", "←", "→", "0", "Esc"])


def test_a_fed_loop_blames_nothing(opened):
    sites = made_up.serial(100, cpu=0.2)
    made_up.slow_call(sites[0], 30, key="slow.jpg")
    page = opened(made_up.profile(made_up.over_time([sites])))
    expect(page.locator("h1")).to_contain_text("NOT STARVED")
    for blame in ("#stragglers", "#lines", ".bottleneck", ".legend", ".chip.share"):
        expect(page.locator(blame)).to_have_count(0)


def with_all_an_hour_longer(batch):
    hours = pc.if_else(pc.equal(batch["name"].cast("string"), "all"), 3600 * 10**9, 0)
    start, duration = pc.subtract(batch["start_ns"], hours), pc.add(batch["duration_ns"], hours)
    return [samples.replaced(batch, start_ns=start, duration_ns=duration)]


def test_a_stretch_without_spans_says_so(opened):
    with instrument.profile(max_bytes=1 << 19) as prof, instrument.record_function("all"):
        for _ in range(60_000):
            with instrument.record_function("step"):
                pass
    assert prof.dropped
    prof = samples.rewritten(prof, with_all_an_hour_longer)
    assert "Spans were not kept here." in tooltips(opened(prof), 0.4)
    assert "Spans were not kept here." not in tooltips(opened(samples.threads()), 0.4)


def test_the_wheel_scrolls_the_page_over_the_timeline(opened):
    page = opened(epochs(), height=600)
    page.locator("canvas").hover()
    before = page.evaluate("scrollY")
    page.mouse.wheel(0, -300)
    eventually(lambda: page.evaluate("scrollY") < before)
    expect(page.locator("canvas")).to_have_attribute("data-start", "0")


@pytest.mark.parametrize("scheme", ["light", "dark"])
def test_focus_shows_and_the_theme_lasts(opened, scheme):
    def background():
        return page.evaluate("getComputedStyle(document.body).backgroundColor")

    page, stops = opened(samples.threads(), scheme=scheme), []
    while "CANVAS" not in stops:
        page.keyboard.press("Tab")
        name, style, pixels = page.locator(":focus").evaluate(
            "e => [e.tagName, getComputedStyle(e).outlineStyle, getComputedStyle(e).outlineWidth]"
        )
        assert style == "solid" and float(pixels.removesuffix("px")) >= 2, name
        stops.append(name)
    first = background()
    page.click("#theme")
    chosen = background()
    page.reload()
    page.wait_for_selector("body[data-ready]")
    assert background() == chosen != first
