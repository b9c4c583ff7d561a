"""What each view costs on a long run: `views.py [SPANS]`, ten million unless given."""

from __future__ import annotations

import multiprocessing
import resource
import shutil
import sys
import tempfile
from collections import deque
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from harness import heading, table, target, timed
from playwright.sync_api import sync_playwright

import export
import instrument
from datapipes import IterableWrapper

VIEWS = {"to_html": "report.html", "to_folded": "run.folded", "to_chrome_trace": "trace.json.gz"}
QUIET_BROWSER = ["--disable-gpu", "--disable-background-networking", "--disable-component-update"]


def record(spans: int, directory: Path) -> int:
    pipe = IterableWrapper(range(spans // 5)).map(abs).map(abs).map(abs).map(abs)
    with instrument.profile(directory=directory, max_bytes=None) as prof:
        deque(pipe.batch(256).prefetch(4), 0)
    return prof.capture().span_count


def write(view: str, directory: Path, path: Path) -> tuple[float, float]:
    """Seconds, and the process's peak memory in MB."""
    seconds = timed(lambda: getattr(export, view)(instrument.load(directory), path)) / 1e9
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return seconds, peak / (1e6 if sys.platform == "darwin" else 1e3)


def seconds_to_open(path: Path) -> float:
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(
            executable_path=shutil.which("chromium"), args=QUIET_BROWSER
        )
        page = browser.new_page()
        return (
            timed(lambda: (page.goto(path.as_uri()), page.wait_for_selector("[data-ready]"))) / 1e9
        )


def main(spans: int = 10_000_000) -> None:
    with tempfile.TemporaryDirectory() as name:
        folder, rows = Path(name), []
        spans = record(spans, folder / "run")
        heading(f"Views of {spans:,} spans")
        for view, file in VIEWS.items():
            # A process for each, so that the peak is its own.
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                seconds, peak = pool.submit(write, view, folder / "run", folder / file).result()
            size = (folder / file).stat().st_size / 1e6
            rows.append([f"`{view}`", file, f"{seconds:.1f}", f"{peak:,.0f}", f"{size:,.2f}"])
        table(["view", "file", "seconds", "peak memory, MB", "size, MB"], rows)
        page = folder / VIEWS["to_html"]
        target("the page's size in MB", page.stat().st_size / 1e6, at_most=5)
        target("seconds until its timeline is drawn", seconds_to_open(page), at_most=2)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
