import re
import time

import made_up
import pytest
import view_samples as samples
from pages import tooltips
from playwright.sync_api import expect
from workloads import eventually

import export
from datapipes import IterableWrapper

PIXELS = "canvas => canvas.toDataURL()"


def view(page):
    canvas = page.locator("canvas")
    return tuple(float(canvas.get_attribute(f"data-{edge}")) for edge in ("start", "end"))


def width(page):
    start, end = view(page)
    return end - start


@pytest.mark.parametrize("name", samples.every)
def test_every_profile_opens_with_its_verdict(name, opened):
    prof = samples.SAMPLES[name]()
    page = opened(prof)
    assert prof.report().startswith(page.locator("h1").first.inner_text())
    assert page.locator(".node").count() == min(120, len(prof.stages()))
    assert page.locator("canvas").count() == (export.to_arrow(prof).num_rows > 0)
    assert page.evaluate("document.documentElement.scrollWidth <= innerWidth")


@pytest.mark.parametrize("name", ["threads", "parquet", "summary"])
def test_the_page_shows_the_cause(name, opened):
    page = opened(samples.blaming_decode(samples.SAMPLES[name]()))
    expect(page.locator(".node.bottleneck")).to_contain_text("ParallelMapper(decode)")
    colours = page.locator(".node").evaluate_all(
        "nodes => nodes.map(node => [node.className, getComputedStyle(node).backgroundColor])"
    )
    [blamed] = [colour for classes, colour in colours if "bottleneck" in classes]
    assert [colour for _, colour in colours].count(blamed) == 1
    expect(page.locator("#stragglers tbody tr").first).to_contain_text("17.jpg")
    expect(page.locator("#queues figure")).to_have_count(2)
    expect(page.locator("#queues .mean")).to_have_count(0 if name == "summary" else 2)
    widths = page.locator("#latency .area").evaluate_all("all => all.map(a => a.getBBox().width)")
    assert len(widths) == 5 and min(widths) > 0


def test_the_timeline_zooms_and_pans(opened):
    page = opened(samples.threads())
    canvas, whole = page.locator("canvas"), view(page)
    canvas.scroll_into_view_if_needed()
    before, box = canvas.evaluate(PIXELS), canvas.bounding_box()
    x, y = box["x"] + box["width"] * 0.7, box["y"] + 60
    page.mouse.move(x, y)
    page.keyboard.down("Control")
    page.mouse.wheel(0, -500)
    page.keyboard.up("Control")
    expect(canvas).not_to_have_attribute("data-start", "0")
    zoomed = view(page)
    assert whole[0] < zoomed[0] < zoomed[1] < whole[1]
    assert canvas.evaluate(PIXELS) != before

    page.mouse.down()
    page.mouse.move(x - 100, y, steps=4)
    page.mouse.up()
    assert view(page)[0] > zoomed[0]
    assert width(page) == pytest.approx(zoomed[1] - zoomed[0])

    canvas.press("+")
    assert width(page) == pytest.approx((zoomed[1] - zoomed[0]) / 2)
    page.click("#zoom-out")
    assert width(page) == pytest.approx(zoomed[1] - zoomed[0])
    page.click("#zoom-reset")
    assert (view(page), canvas.evaluate(PIXELS)) == (whole, before)


def test_a_straggler_is_found_in_a_run_too_long_to_keep(opened):
    def stall(n):
        return n != 77_777 or time.sleep(0.3)

    prof = samples.recorded(IterableWrapper(range(150_000)).with_key(str).map(stall))
    page = opened(made_up.outweighing(prof, "Mapper(stall)", lambda call: call.key == "77777"))
    expect(page.locator("#detail")).to_contain_text(re.compile(r"holds 1\d\d,\d{3} of [\d,]{7} "))
    page.locator("#stragglers tr", has_text="77777").first.get_by_role("button").click()
    assert any(text.startswith("Mapper(stall)") and "key: 77777" in text for text in tooltips(page))


def test_what_is_left_out_is_counted(opened):
    expect(opened(samples.many_stages()).locator("#graph")).to_contain_text("1,881 lighter stages")
    expect(opened(samples.many_threads()).locator("#timeline")).to_contain_text("less busy rows")


def test_open_spans_are_shown(opened):
    assert any("outcome: open" in text for text in tooltips(opened(samples.killed()), 0.9))


def test_light_and_dark_follow_the_system_and_the_button(opened):
    def brightness():
        return page.evaluate(
            """() => [
                getComputedStyle(document.body).backgroundColor.match(/\\d+/)[0] > 128,
                document.querySelector("canvas").getContext("2d").getImageData(0, 0, 1, 1).data[0] > 128,
            ]"""  # noqa: E501
        )

    page = opened(samples.threads())
    assert brightness() == [True, True]
    page.emulate_media(color_scheme="dark")
    eventually(lambda: brightness() == [False, False])
    page.click("#theme")
    eventually(lambda: brightness() == [True, True])


def test_names_keys_and_tags_stay_text(opened):
    def is_slow(call):
        return call.duration_ns > 5e7 and call.key is not None and not call.key.isdecimal()

    page = opened(made_up.outweighing(samples.hostile(), "Mapper(stall)", is_slow))
    for text in [*samples.HOSTILE[:3], r"newline\ttab\r\x00\x1b[31m", r"é😀 \ud800"]:
        for section in ("#graph", "#latency", "#stragglers"):
            assert text in page.locator(section).text_content()
    page.locator("#stragglers tr", has_text="<img").first.get_by_role("button").click()
    shown = "\n".join(tooltips(page))
    assert f"key: {samples.HOSTILE[1]}" in shown
    assert re.search(f"tags: .*{re.escape(samples.HOSTILE[0])}", shown)
    assert page.evaluate("window.injected") is None
    assert (page.locator("img").count(), page.locator("script").count()) == (0, 2)
