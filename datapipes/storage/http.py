"""Reading files over HTTP."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any

from _native.pipes.restart_points import RestartPoints
from datapipes.bases.classes import Resumable, functional_datapipe
from datapipes.core import arguments
from datapipes.core.streams import StreamWrapper
from datapipes.resuming.place import Place
from datapipes.storage import replies
from datapipes.storage.downloads import Download
from datapipes.storage.urls import cause_of, public
from instrument import set_key

if TYPE_CHECKING:
    import requests

LONGEST_WAIT_S = 300  # whatever Retry-After says
_OPTIONS = (
    *("allow_redirects", "auth", "cert", "cookies", "data", "files", "headers", "hooks", "json"),
    *("params", "proxies", "verify"),
)


@functional_datapipe("read_from_http")
class HttpReader(Resumable[tuple[str, StreamWrapper]]):
    """Requests each URL, and yields it with a binary stream of the reply's body.

    >>> from datapipes import IterableWrapper
    >>> urls = IterableWrapper(["https://example.com/a.csv"])
    >>> len(urls.read_from_http(timeout=30, headers={"Authorization": "Bearer token"}))
    1

    Other keywords go to `requests`, and failures are its exceptions, naming the URL without its
    credentials. `skip_on_error` turns a failed request into a warning. A body that is cut off
    raises when it is read, whatever `skip_on_error` says.

    A server that is busy, fails or hangs up is asked `retries` more times, and a broken download is
    taken up again.

    It waits as long as `Retry-After` says, up to five minutes. If the server hangs up before it
    answers, it asks once more even with `retries=0`, because a reused connection may have been
    dropped. A download continues with `Range` only if `ETag` or `Last-Modified` shows that the file
    is the same. If a reply has neither a length nor chunks, only a hash can show that it was cut
    off.

    A status of 400 or above, or a redirect that is not followed, raises `requests.HTTPError`. A
    body that is cut off raises `requests.ConnectionError`. `len()` also counts skipped URLs.

    A body that the server compressed unasked is decoded, but a `.gz` file comes as it is stored. If
    you pass an `Accept-Encoding` header, decoding is up to you. Connections are reused, and cookies
    are not.

    The URL is yielded as it was given, with any secrets in it. The options are not part of a saved
    state, so they may change before a resume.
    """

    _takes_any_items = True
    _free_settings = ("timeout", "retries", "query_params")
    _errors: tuple[type[Exception], ...] = (OSError,)
    retries = 3

    def __init__(
        self,
        source_datapipe: Iterable[str],
        timeout: float | tuple[float, float] | None = None,
        skip_on_error: bool = False,
        *,
        retries: int = 3,
        **kwargs: Any,
    ) -> None:
        if isinstance(source_datapipe, str):
            raise TypeError("source_datapipe must be an iterable of URLs, not one str")
        self.source_datapipe = arguments.iterable("source_datapipe", source_datapipe)
        for seconds in timeout if isinstance(timeout, tuple) else (timeout,):
            if seconds is not None and not (isinstance(seconds, int | float) and seconds > 0):
                raise ValueError(f"timeout must be a positive number of seconds, not {seconds!r}")
        for option in kwargs:
            if option not in _OPTIONS:
                raise TypeError(f"{option!r} is not an option; these are: {', '.join(_OPTIONS)}")
        self.timeout, self.skip_on_error, self.query_params = timeout, skip_on_error, kwargs
        self.retries = arguments.count("retries", retries, least=0)

    def _open_pass(self, at: Place) -> Iterator[tuple[str, StreamWrapper]]:
        if self.skip_on_error:
            return at.run(self.source_datapipe, self._replies)
        return self._replies(at.input(self.source_datapipe), RestartPoints())

    def _replies(
        self, urls: Iterable[Any], marks: RestartPoints
    ) -> Iterator[tuple[str, StreamWrapper]]:
        with _session(self.retries) as session:
            for url in urls:
                if not isinstance(url, str):
                    raise TypeError(f"a URL must be a str, not {type(url).__name__}")
                set_key(public(url))
                session.cookies.clear()  # URLs share connections, and nothing else
                try:
                    name, stream = self._open(session, url)
                except self._errors as error:
                    if not self.skip_on_error:
                        raise
                    warnings.warn(f"{error}, skipping...", stacklevel=2)
                    continue
                marks.note(ahead=1)
                yield name, stream
                del stream  # so that it closes as soon as the consumer drops it

    def __len__(self) -> int:
        return arguments.length_of(self.source_datapipe, self)

    def _open(self, session: requests.Session, url: str) -> tuple[str, StreamWrapper]:
        import requests

        headers: dict[str, str] = {}
        reply = self._reply(session, url, headers)
        wants_plain = reply.request.headers.get("Accept-Encoding") == "identity"
        if wants_plain and replies.is_transcoded(reply):
            reply.close()
            headers["Accept-Encoding"] = "gzip"
            reply = self._reply(session, url, headers)
        source = replies.Body(
            reply, lambda more: self._request(session, url, headers | more), self.retries
        )
        body = Download(source, url, requests.ConnectionError, source.close)
        stream = replies.decoded(url, reply, body) if wants_plain else body
        return url, StreamWrapper(stream, name=public(url))

    def _reply(
        self, session: requests.Session, url: str, headers: dict[str, str]
    ) -> requests.Response:
        import requests

        reply = self._request(session, url, headers)
        if isinstance(reply, Exception):
            raise reply
        if reply.status_code >= 300 or replies.is_part(reply):
            reply.close()
            raise requests.HTTPError(_refusal(url, reply), response=reply)
        return reply

    def _request(
        self, session: requests.Session, url: str, headers: dict[str, str]
    ) -> requests.Response | Exception:
        """An error is returned, so that it is not chained to one that shows the credentials."""
        import requests
        from requests import exceptions

        options: dict[str, Any] = self.query_params | {
            "headers": {**(self.query_params.get("headers") or {}), **headers}
        }
        try:
            return session.get(url, timeout=self.timeout, stream=True, **options)
        except (exceptions.MissingSchema, exceptions.InvalidSchema, exceptions.InvalidURL) as error:
            shown = public(url if "://" in url else f"://{url}").removeprefix("://")
            return type(error)(f"{shown} is not a valid HTTP URL, or redirects to one that is not")
        except exceptions.InvalidHeader as error:
            return type(error)(f"could not fetch {public(url)}: a header is malformed")
        except requests.RequestException as error:
            message = f"could not fetch {public(url)}: {cause_of(error)}"
            return type(error)(message, request=error.request, response=error.response)


def _session(retries: int) -> requests.Session:
    import requests
    from requests.adapters import HTTPAdapter
    from urllib3.exceptions import InvalidHeader
    from urllib3.util import Retry

    class Patient(Retry):
        def get_retry_after(self, response: Any) -> float | None:
            try:
                return super().get_retry_after(response)
            except InvalidHeader:
                return None

        def increment(self, *args: Any, **kwargs: Any) -> Any:
            # With no answer at all it fails at once, so that `timeout` means what it says.
            if (error := kwargs.get("error")) is not None and not _is_hang_up(error):
                return Retry(0, read=False).increment(*args, **kwargs)
            return super().increment(*args, **kwargs)

    # At least once: a connection that we kept for the next URL may have been dropped meanwhile.
    hang_ups = max(1, retries)
    retry = Patient(
        total=None,
        read=hang_ups,
        other=hang_ups,
        retry_after_max=LONGEST_WAIT_S,
        status=retries,
        status_forcelist={429, *range(500, 600)} - {501, 505},
        backoff_factor=replies.PAUSE_S,
        raise_on_status=False,
    )
    session = requests.Session()
    session.headers["Accept-Encoding"] = "identity"  # the file's own bytes, as hashed
    for scheme in ("http://", "https://"):
        session.mount(scheme, HTTPAdapter(max_retries=retry))
    return session


def _is_hang_up(error: Exception) -> bool:
    import ssl

    from urllib3.exceptions import ProtocolError

    closed = (ssl.SSLEOFError, ssl.SSLZeroReturnError)
    return isinstance(error, ProtocolError) or any(isinstance(arg, closed) for arg in error.args)


def _refusal(url: str, reply: requests.Response) -> str:
    message = f"{public(url)} answered {reply.status_code} {reply.reason}"
    if reply.history:
        message += f" after a redirect to {public(reply.url)}"
    if reply.is_redirect:
        from urllib.parse import urljoin

        location = urljoin(reply.url, reply.headers["Location"])
        message += f", and allow_redirects=False forbids going on to {public(location)}"
    return message
