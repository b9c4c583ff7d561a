"""Reading files that are shared on Google Drive.

gdown writes a whole file and gives no stream, takes no headers or `auth`, and imports filelock,
for which see `locks`.
"""

from __future__ import annotations

import re
from collections.abc import Iterable
from email.message import Message
from html.parser import HTMLParser
from typing import TYPE_CHECKING, Any
from urllib.parse import urlencode, urljoin, urlsplit

from datapipes.bases.classes import functional_datapipe
from datapipes.core.streams import StreamWrapper
from datapipes.storage.http import HttpReader
from datapipes.storage.urls import public

if TYPE_CHECKING:
    import requests

_MOST_OF_A_PAGE = 1 << 20


@functional_datapipe("read_from_gdrive")
class GDriveReader(HttpReader):
    """`read_from_http` for Google Drive's download links. It yields each file's own name.

    >>> from datapipes import IterableWrapper
    >>> len(IterableWrapper(["https://drive.google.com/uc?export=download&id=1"]).read_from_gdrive())
    1

    It confirms the page that Drive shows in place of a file too large to be scanned.
    """

    _errors = (OSError, RuntimeError)

    def __init__(
        self,
        source_datapipe: Iterable[str],
        *,
        timeout: float | tuple[float, float] | None = None,
        skip_on_error: bool = False,
        retries: int = 3,
        **kwargs: Any,
    ) -> None:
        super().__init__(source_datapipe, timeout, skip_on_error, retries=retries, **kwargs)

    def _open(self, session: requests.Session, url: str) -> tuple[str, StreamWrapper]:
        _, stream = super()._open(session, url)
        if "Content-Disposition" not in stream.headers:
            with stream:
                page = stream.read(_MOST_OF_A_PAGE).decode(errors="replace")
            _, stream = super()._open(session, _confirmed(url, page, session))
        header = Message()
        header["Content-Disposition"] = stream.headers.get("Content-Disposition", "")
        if not (name := header.get_filename()):
            stream.close()
            raise RuntimeError(f"{public(url)} gives a page and no file. Use a download link")
        return name, stream


@functional_datapipe("read_from_remote")
class OnlineReader(GDriveReader):
    """`read_from_gdrive` for Google Drive's links, and `read_from_http` for all others.

    >>> from datapipes import IterableWrapper
    >>> len(IterableWrapper(["https://example.com/a.csv"]).read_from_remote(timeout=30))
    1
    """

    def _open(self, session: requests.Session, url: str) -> tuple[str, StreamWrapper]:
        host = urlsplit(url).hostname or ""
        is_drive = re.fullmatch(r"(drive|docs|drive\.usercontent)\.google\.com", host)
        return (GDriveReader if is_drive else HttpReader)._open(self, session, url)


def _confirmed(url: str, page: str, session: requests.Session) -> str:
    if "Quota exceeded" in page:
        raise RuntimeError(f"{public(url)} is over Google Drive's quota for now")
    form = _Form()
    form.feed(page)
    if "confirm" in form.fields:
        target = urljoin(url, form.action)
        return f"{target}{'&' if '?' in target else '?'}{urlencode(form.fields)}"
    tokens = (each.value for each in session.cookies if each.name.startswith("download_warning"))
    return f"{url}{'&' if '?' in url else '?'}confirm={next(tokens, 't')}"


class _Form(HTMLParser):
    def __init__(self) -> None:
        super().__init__()
        self.action = ""
        self.fields: dict[str, str] = {}

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        found = {name: value or "" for name, value in attrs}
        if tag == "form":
            self.action = found.get("action", "")
        elif tag == "input" and found.get("type") == "hidden":
            self.fields[found.get("name", "")] = found.get("value", "")
