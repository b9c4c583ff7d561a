from html import escape
from pathlib import Path

from export.arrow import capture_of
from export.files import StrPath, atomic
from instrument import Profile
from instrument.analysis.report import report


def to_html(prof: Profile, path: StrPath) -> Path:
    """Write the report as a page, and return its path."""
    capture = capture_of(prof)
    with atomic(path) as file:
        file.write(
            f"<!doctype html><meta charset=utf-8><pre>{escape(report(capture))}</pre>".encode()
        )
    return Path(path)
