"""Busy servers, broken downloads, encoded bodies and Google Drive's pages."""

import gzip
import socket
import struct
import time
import zlib

import pytest
import requests
from file_server import serving

from datapipes import FileFormatError, GDriveReader, HttpReader, IterableWrapper

BODY = b"".join(b"line %d\n" % number for number in range(30_000))


@pytest.fixture
def server():
    with serving() as server:
        yield server


@pytest.fixture(autouse=True)
def pauses(monkeypatch):
    asked = []
    monkeypatch.setattr(time, "sleep", asked.append)
    return asked


def scripted(server, *script, name="a", reader=HttpReader, **options):
    server.files[name] = list(script)
    return reader([server.url(f"scripted/{name}")], **options)


def body_of(pipe):
    [(_, data)] = pipe.read_from_stream()
    return data


def answer(status, body=b"", **headers):
    return lambda handler: handler.reply(status, body, **headers)


def hang_up(handler):
    handler.close_connection = True


def reset(handler):
    handler.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    handler.close_connection = True
    handler.connection.close()


@pytest.mark.parametrize("retries", [0, 3])
@pytest.mark.parametrize("drop", [hang_up, reset])
def test_a_kept_connection_that_was_dropped_costs_no_file(server, drop, retries):
    server.files["a"] = [answer(200, b"1"), drop, answer(200, b"2"), drop, answer(200, b"3")]
    pipe = HttpReader([server.url("scripted/a")] * 3, skip_on_error=True, retries=retries)
    assert [data for _, data in pipe.read_from_stream()] == [b"1", b"2", b"3"]


def test_a_server_that_always_hangs_up_is_given_up_and_a_silent_one_is_asked_once(server):
    with pytest.raises(requests.ConnectionError):
        body_of(scripted(server, hang_up, retries=2))
    assert len(server.requests) == 3
    with pytest.raises(requests.ReadTimeout):
        body_of(HttpReader([server.url("silent/a")], timeout=0.05))
    assert len(server.requests) <= 4


def test_cloud_storage_gives_what_is_stored_as_gzip_whole(server):
    packed, label = gzip.compress(BODY), {"x_goog_stored_content_encoding": "gzip"}

    def serve(handler):
        if "gzip" in handler.headers["Accept-Encoding"]:
            ranged(packed, len(packed) // 2 + 1, Content_Encoding="gzip", ETag='"1"', **label)(
                handler
            )
        else:
            handler.reply(200, BODY, **label)

    assert body_of(scripted(server, serve, name="a.txt.gz")) == packed
    assert body_of(scripted(server, serve, name="a.txt")) == BODY
    assert body_of(scripted(server, serve, name="a.txt").decompress()) == BODY


def test_credentials_may_change_before_a_resume_and_are_not_in_the_state(server):
    def names(token):
        urls = IterableWrapper([server.url(f"echo/{name}") for name in "ab"])
        return iter(urls.read_from_http(headers={"Authorization": token}).read_from_stream())

    first, resumed = names("old-secret"), names("new-secret")
    next(first)
    state = first.state_dict()
    assert "old-secret" not in str(state)
    resumed.load_state_dict(state)
    assert [data for _, data in resumed] == [b"b"]


def ranged(body=BODY, most=None, shift=0, honours=True, **headers):
    """Sends `most` bytes of what is asked for, and hangs up."""

    def serve(handler):
        wanted = handler.headers.get("Range") if honours else None
        first = int(wanted.removeprefix("bytes=").rstrip("-")) + shift if wanted else 0
        part = {"Content_Range": f"bytes {first}-{len(body) - 1}/{len(body)}"} if wanted else {}
        handler.reply(
            206 if wanted else 200, body[first:][:most], len(body) - first, **part, **headers
        )
        handler.close_connection = True

    return serve


@pytest.mark.parametrize(("header", "seconds"), [("7", 7), ("86400", 300), ("soon", None)])
def test_retry_after_is_obeyed_within_reason(server, pauses, header, seconds):
    assert body_of(scripted(server, answer(429, Retry_After=header), answer(200, BODY))) == BODY
    assert pauses == [seconds] * bool(seconds)


@pytest.mark.parametrize(("status", "retries", "asked"), [(503, 3, 4), (500, 0, 1), (404, 3, 1)])
def test_it_gives_up_with_the_last_answer(server, status, retries, asked):
    with pytest.raises(requests.HTTPError, match=f"answered {status}"):
        body_of(scripted(server, answer(status), retries=retries))
    assert len(server.requests) == asked


@pytest.mark.parametrize(
    "version", [{"ETag": '"1"'}, {"Last_Modified": "Mon, 01 Jan 2024 00:00:00 GMT"}]
)
def test_a_download_goes_on_as_long_as_it_gets_further(server, version):
    lines = scripted(server, ranged(most=40_000, **version)).readlines(return_path=False)
    assert list(lines) == BODY.splitlines()
    assert server.requests[-1][1]["If-Range"] in version.values()
    again = ranged(honours=False, **version)
    assert body_of(scripted(server, ranged(most=99, **version), answer(503), again)) == BODY


@pytest.mark.parametrize(
    ("script", "cause"),
    [
        ([ranged(most=99)], "more expected"),
        ([ranged(most=99, ETag='W/"1"')], "more expected"),
        ([ranged(most=99, ETag='"1"'), ranged(BODY.upper(), ETag='"2"')], "has changed"),
        ([ranged(most=99, ETag='"1"'), ranged(shift=1, ETag='"1"')], "more expected"),
        ([ranged(most=99, ETag='"1"'), ranged(BODY[:500], ETag='"1"')], "more expected"),
        ([ranged(most=99, ETag='"1"'), ranged(most=0, ETag='"1"')], "more expected"),
    ],
)
def test_it_never_joins_what_may_not_belong_together(server, script, cause):
    with pytest.raises(requests.ConnectionError, match=f"to its end: .*{cause}"):
        body_of(scripted(server, *script))


def test_a_part_that_was_not_asked_for_is_not_the_file(server):
    with pytest.raises(requests.HTTPError, match="206"):
        body_of(scripted(server, answer(206, b"ab", Content_Range="bytes 0-1/9")))


@pytest.mark.parametrize(
    ("coding", "encode"), [("gzip", gzip.compress), ("deflate", zlib.compress)]
)
def test_an_encoding_that_was_not_asked_for_is_undone(server, coding, encode):
    data = encode(BODY)
    in_pieces = ranged(data, 9000, ETag='"1"', Content_Encoding=coding)
    assert body_of(scripted(server, in_pieces)) == BODY
    assert body_of(scripted(server, in_pieces).decompress()) == BODY
    with pytest.raises(FileFormatError, match="cut off"):
        body_of(scripted(server, answer(200, data[:-20], Content_Encoding=coding)))


@pytest.mark.parametrize("times", [1, 2])
def test_a_gzip_file_comes_as_it_is_stored(server, times):
    stored = gzip.compress(BODY)
    sent = gzip.compress(stored) if times == 2 else stored
    assert (
        body_of(scripted(server, answer(200, sent, Content_Encoding="gzip"), name="a.gz")) == stored
    )


FILE = answer(200, BODY, Content_Disposition="attachment; filename*=UTF-8''donn%C3%A9es.txt")
FORM = b'<form action="/scripted/b"><input type="hidden" name="confirm" value="yes"></form>'


@pytest.mark.parametrize(
    ("page", "asked"),
    [
        (FILE, "/scripted/a"),
        (answer(200, FORM), "/scripted/b?confirm=yes"),
        (answer(200, b"Virus scan", Set_Cookie="download_warning_1=x"), "/scripted/a?confirm=x"),
    ],
)
def test_google_drives_warning_is_confirmed(server, page, asked):
    server.files["b"] = [FILE]
    pipe = scripted(server, page, FILE, reader=GDriveReader)
    assert list(pipe.read_from_stream()) == [("données.txt", BODY)]
    assert server.requests[-1][0] == asked


@pytest.mark.parametrize(("page", "cause"), [(b"Quota exceeded", "quota"), (b"Sign in", "no file")])
def test_google_drives_other_pages_are_errors(server, page, cause):
    with pytest.raises(RuntimeError, match=cause):
        list(scripted(server, answer(200, page), reader=GDriveReader))
