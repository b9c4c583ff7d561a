import gc
import gzip
import hashlib
import re
import sys
import threading
import traceback
import zipfile

import fsspec
import fsspec.asyn
import pytest
from file_server import serving

from datapipes import FSSpecFileLister, FSSpecFileOpener, FSSpecSaver, IterableWrapper


@pytest.fixture
def server():
    with serving() as server:
        server.files.update({"b.txt": b"one\r\ntwo", "a.csv": b"x" * 200_000})
        yield server


@pytest.fixture(params=["{}", "file://{}", "memory://{}"])
def root(request, tmp_path):
    return request.param.format(tmp_path)


def put(url, data):
    with fsspec.open(url, "wb") as file:
        file.write(data)
    return url


def get(url):
    with fsspec.open(url) as file:
        return file.read()


def read(urls, *args, **options):
    opened = list(FSSpecFileOpener(urls, *args, **options))
    gc.collect()  # a stream must keep what it needs alive
    return [stream.read() for _, stream in opened]


def test_listing_is_sorted_and_masked(root):
    c, a, b = (put(f"{root}/{name}", b"") for name in ("c.txt", "a é.CSV", "b.csv"))
    assert list(FSSpecFileLister(root)) == [a, b, c]
    assert list(FSSpecFileLister(root, "*.csv")) == [a, b]
    assert list(IterableWrapper([root, a]).list_files_by_fsspec(["b*", "*/c.txt"])) == [b, c, a]


def test_a_missing_root_or_file_raises(root):
    with pytest.raises(FileNotFoundError, match="nothing"):
        list(FSSpecFileLister(f"{root}/nothing"))
    with pytest.raises(FileNotFoundError, match="nothing"):
        read([f"{root}/nothing"])


def test_what_is_listed_through_a_chain_can_be_opened(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("folder/a.txt", "inside")
    assert read(FSSpecFileLister(f"zip://folder::file://{tmp_path}/a.zip")) == ["inside"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le"])
def test_text_is_decoded_as_local_files_are(root, encoding):
    url = put(f"{root}/a", "café\r\nau lait".encode(encoding))
    assert read([url]) == ["café\nau lait"]
    assert list(FSSpecFileOpener([url]).readlines(return_path=False)) == ["café", "au lait"]


def test_options_for_open_win(root):
    url = put(f"{root}/a", gzip.compress(b"caf\xe9\r\n"))
    unzip = {"compression": "gzip"}
    assert read([url], kwargs_for_open={**unzip, "encoding": "cp1252"}) == ["café\n"]
    assert read([url], kwargs_for_open={**unzip, "errors": "ignore", "newline": ""}) == ["caf\r\n"]
    with pytest.raises(ValueError, match=r"/a', line 1: .* not valid utf-8"):
        read([url], kwargs_for_open=unzip)


def test_saving(root):
    def save(data, mode="w", **options):
        assert list(FSSpecSaver([("a", data)], mode, f"{root}/{{}}".format, **options)) == [url]
        return get(url)

    url = f"{root}/a"
    assert save("é") == "é".encode()
    assert save(iter([b"1", b"2"]), "ab") == "é12".encode()
    assert save("é\n", kwargs_for_open={"encoding": "cp1252", "newline": "\r\n"}) == b"\xe9\r\n"
    assert gzip.decompress(save(b"z", "wb", kwargs_for_open={"compression": "gzip"})) == b"z"


def test_bad_data_and_failed_streams_leave_the_target_alone(root, server):
    url = put(f"{root}/a", b"old")
    with pytest.raises(TypeError, match="must be text"):
        list(FSSpecSaver([(url, b"bytes")]))
    download = IterableWrapper([server.url("cut/a.csv")]).read_from_http()
    with pytest.raises(OSError, match="to its end"):
        list(download.save_by_fsspec("wb", lambda _: url))
    assert get(url) == b"old"


def test_a_server_is_listed_and_read(server):
    urls = FSSpecFileLister(server.url("files/"))
    assert list(urls) == [server.url("files/a.csv"), server.url("files/b.txt")]
    assert read(urls) == ["x" * 200_000, "one\ntwo"]
    assert read([server.url("redirect/files/b.txt")], "rb") == [b"one\r\ntwo"]


def test_a_remote_file_seeks_and_keeps_its_attributes(server):
    ((_, stream),) = FSSpecFileOpener([server.url("files/b.txt")], "rb", headers={"X-A": "1"})
    assert (stream.size, stream.seek(-3, 2), stream.read()) == (8, 5, b"two")
    assert server.requests[-1][1]["X-A"] == "1"


def test_a_streamed_file_can_be_hashed_and_then_read(server):
    url = server.url("files/b.txt")
    opened = FSSpecFileOpener([url], "rb", kwargs_for_open={"block_size": 0})
    ((_, stream),) = opened.check_hash({url: hashlib.sha256(b"one\r\ntwo").hexdigest()})
    assert stream.read() == b"one\r\ntwo"


@pytest.mark.parametrize(
    ("path", "cause"),
    [
        ("status/404", "404.*Not Found"),
        ("status/503", "503"),
        ("loop/a", "Redirects"),
        ("cut/a.csv", "end"),
    ],
)
def test_failures_name_the_url_and_not_its_credentials(server, path, cause):
    url = server.url(f"{path}?signature=secret", user="me:secret@")
    with pytest.raises(OSError, match=cause) as caught:
        read([url], "rb")
    assert server.url(path) in str(caught.value)
    assert "secret" not in "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize("pipe", [FSSpecFileLister, FSSpecFileOpener, FSSpecSaver])
def test_without_fsspec_the_error_names_the_extra(monkeypatch, pipe):
    monkeypatch.setitem(sys.modules, "fsspec", None)
    with pytest.raises(ModuleNotFoundError, match=r"pipespan\[fsspec\]"):
        pipe([])


class LikeAzure(fsspec.AbstractFileSystem):
    """As in adlfs, `container@account/folder` has the path `container/folder`."""

    @classmethod
    def _strip_protocol(cls, url):
        return re.sub(r"@[^/]*", "", url.partition("://")[2])

    def isfile(self, path):
        return False

    def ls(self, path, detail=True):
        return [{"name": f"{path.rstrip('/')}/a.tar", "size": 1, "type": "file"}]


@pytest.mark.parametrize("root", ["box@lab.example/train", "box@lab.example/", "box/train"])
def test_listed_urls_keep_the_account(root):
    fsspec.register_implementation("likeazure", LikeAzure, clobber=True)
    assert list(FSSpecFileLister(f"likeazure://{root}")) == [
        f"likeazure://{root.rstrip('/')}/a.tar"
    ]


def test_an_event_loop_whose_thread_was_left_behind_is_replaced(monkeypatch):
    """This is what an older fsspec leaves in a forked child."""
    (gone := threading.Thread()).start()
    gone.join()
    monkeypatch.setattr(fsspec.asyn, "iothread", [gone])
    monkeypatch.setattr(fsspec.asyn, "loop", ["the parent's"])
    assert list(FSSpecFileLister(__file__)) == [__file__]
    assert fsspec.asyn.loop == [None]
