"""The HTML report in Chromium."""

import shutil

import pytest
import view_samples as samples
from playwright.sync_api import expect, sync_playwright

import export

PATIENCE_MS = 60_000
expect.set_options(timeout=PATIENCE_MS)
FLAGS = [
    *("--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
    *("--disable-background-networking", "--disable-component-update"),
]


@pytest.fixture(scope="module")
def browser():
    samples.tasks()  # needs an event loop of its own, and playwright is about to run one
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=FLAGS)
        yield browser
        browser.close()


@pytest.fixture
def opened(browser, tmp_path):
    """Opens a profile's page. The test fails if the page logs, throws or fetches anything."""
    page = browser.new_page(viewport={"width": 1280, "height": 1400}, offline=True)
    page.set_default_timeout(PATIENCE_MS)
    path, trouble = tmp_path / "report.html", []
    page.on("console", lambda message: message.type == "error" and trouble.append(message.text))
    page.on("pageerror", lambda error: trouble.append(error))
    page.on("request", lambda r: r.url.startswith((path.as_uri(), "blob:")) or trouble.append(r))

    def open_page(prof, width=1280, height=1400, scheme="light"):
        page.set_viewport_size({"width": width, "height": height})
        page.emulate_media(color_scheme=scheme)
        page.goto(export.to_html(prof, path).as_uri())
        page.wait_for_selector("body[data-ready]")
        assert path.stat().st_size < 5e6
        return page

    yield open_page
    page.close()
    assert trouble == []
