import gzip
import hashlib
import pickle
import socket
import traceback

import pytest
import requests
from file_server import serving

import export
import instrument
from datapipes import HttpReader
from datapipes.storage import replies
from datapipes.storage.urls import public

BODY = b"".join(b"line %d\n" % number for number in range(30_000))


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setattr(replies, "PAUSE_S", 0)
    with serving() as server:
        server.files.update({"a": BODY, "empty": b"", "page.html": b"<p>"})
        yield server


def bodies(urls, **options):
    return [stream.read() for _, stream in HttpReader(urls, **options)]


def shown(error):
    return "".join(traceback.format_exception(error))


def test_bodies_arrive_over_one_connection_with_no_shared_cookies(server):
    assert bodies([server.url(f"files/{name}") for name in server.files]) == [BODY, b"", b"<p>"]
    assert len({client for _, _, client in server.requests}) == 1
    assert not any("Cookie" in headers for _, headers, _ in server.requests)


def test_streams_outlive_the_pass_and_offer_the_replys_headers(server):
    url = server.url("files/a")
    (name, first), (_, second) = HttpReader([url, url])
    assert (name, first.status, first.headers["content-length"]) == (url, 200, str(len(BODY)))
    assert second.read(3) + second.read() == b"".join(first) == BODY


def test_lines_come_before_the_reply_has_ended(server):
    lines = iter(HttpReader([server.url("stall/a")]).readlines(return_path=False))
    assert next(lines) == b"line 0"
    server.release.set()
    assert len(list(lines)) == 29_999


def test_a_dropped_stream_closes_its_connection(server):
    replies = iter(HttpReader([server.url("stall/a")] * 2))
    reply = next(replies)[1].file_obj
    del replies
    assert reply.closed and reply.raw.source.closed


def test_options_reach_the_server(server):
    options = {"headers": {"X-A": "1"}, "auth": ("me", "pw"), "params": {"q": 2}}
    bodies([server.url("files/a")], cookies={"c": "3"}, **options)
    ((path, headers, _),) = server.requests
    assert (path, headers["X-A"], headers["Cookie"]) == ("/files/a?q=2", "1", "c=3")
    assert headers["Authorization"] == "Basic bWU6cHc="


def test_compression_that_was_asked_for_is_left_to_the_caller(server):
    (body,) = bodies([server.url("files/page.html")], headers={"Accept-Encoding": "gzip"})
    assert gzip.decompress(body) == b"<p>"


def test_redirects_are_followed(server):
    assert bodies([server.url("redirect/redirect/files/a")]) == [BODY]


@pytest.mark.parametrize(
    ("path", "options", "kind", "cause"),
    [
        ("status/404", {}, requests.HTTPError, "answered 404 Not Found"),
        ("status/503", {}, requests.HTTPError, "answered 503"),
        ("status/302", {}, requests.HTTPError, "answered 302"),
        ("redirect/status/403", {}, requests.HTTPError, "403 Forbidden after a redirect to http"),
        ("redirect/files/a", {"allow_redirects": False}, requests.HTTPError, "going on to http"),
        ("loop/a", {}, requests.TooManyRedirects, "30 redirects"),
        ("hang_up/a", {}, requests.ConnectionError, "closed connection without response"),
        ("silent/a", {"timeout": (60, 0.05)}, requests.Timeout, "timed out"),
        ("stall/a", {"timeout": (60, 0.3)}, requests.RequestException, "timed out"),
        ("cut/a", {"skip_on_error": True}, requests.ConnectionError, "more expected"),
        ("cut_chunks/a", {}, requests.ConnectionError, "to its end"),
        ("files/a", {"headers": {"A": "secret\n"}}, requests.RequestException, "malformed"),
    ],
)
def test_failures_name_the_url_and_not_its_credentials(server, path, options, kind, cause):
    url = server.url(f"{path}?signature=secret", user="me:secret@")
    with pytest.raises(kind, match=cause) as caught:
        bodies([url], **options)
    assert server.url(path) in str(caught.value)
    assert "secret" not in shown(caught.value)
    assert caught.value.__context__ is None


def test_a_refused_connection_is_explained():
    with socket.socket() as unheard, serving():
        unheard.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{unheard.getsockname()[1]}/a?signature=secret"
        with pytest.raises(
            requests.ConnectionError, match=r"/a\?\.\.\.: .*(refused|timed)"
        ) as caught:
            bodies([url], timeout=(5, 5))
    assert "secret" not in shown(caught.value)


@pytest.mark.parametrize("url", ["data/a.csv", "s3://me:secret@bucket/a", "http://me:secret@/a"])
def test_what_is_no_http_url_is_explained(url):
    with pytest.raises(ValueError, match="not a valid HTTP URL") as caught:
        bodies([url])
    assert "secret" not in shown(caught.value)


@pytest.mark.parametrize(
    ("url", "text"),
    [
        ("http://me:p@ss@host:80/a@b", "http://host:80/a@b"),
        ("http://me:p/s?s@host/a", "http://host/a"),
        ("http://host:80/a@b?to=me@host", "http://host:80/a@b?..."),
        ("zip://a::ftp://me:pass@host/b", "zip://a::ftp://host/b"),
        ("what?/a@b", "what?/a@b"),
    ],
)
def test_only_credentials_are_hidden(url, text):
    assert public(url) == text


def test_an_http_error_has_its_response_and_crosses_processes(server):
    with pytest.raises(requests.HTTPError) as caught:
        bodies([server.url("status/429")])
    assert caught.value.response.status_code == 429
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)


@pytest.mark.parametrize("path", ["cut/a", "cut_chunks/a"])
@pytest.mark.parametrize("read", [list, lambda s: s.read(10**6), lambda s: s.read()])
def test_a_cut_off_body_never_seems_to_end(server, path, read):
    ((_, stream),) = HttpReader([server.url(path)])
    for _ in range(2):
        with pytest.raises(requests.ConnectionError, match="to its end"):
            read(stream)


def test_skip_on_error_warns_and_goes_on(server):
    urls = [server.url("status/500", user="me:secret@"), server.url("files/empty")]
    with pytest.warns(UserWarning, match=f"^{server.url('status/500')} answered 500.*skipping"):
        assert bodies(urls, skip_on_error=True) == [b""]


def test_a_pipe_that_may_skip_has_the_length_of_its_source():
    assert len(HttpReader(["a", "b"], skip_on_error=True)) == 2


def test_a_checked_download_can_still_be_read(server):
    url = server.url("files/a")
    ((_, stream),) = HttpReader([url]).check_hash({url: hashlib.sha256(BODY).hexdigest()})
    assert stream.read() == BODY


def test_the_key_is_the_url_without_credentials(server):
    with instrument.profile() as prof:
        bodies([server.url("files/a?signature=secret", user="me:secret@")])
    assert export.to_arrow(prof)["key"][0].as_py() == server.url("files/a?...")


def test_bad_arguments_fail_when_the_pipe_is_built():
    with pytest.raises(TypeError, match="'header' is not an option"):
        HttpReader([], header={})
    with pytest.raises(ValueError, match="timeout"):
        HttpReader([], timeout=0)
    with pytest.raises(TypeError, match="not one str"):
        HttpReader("a")
