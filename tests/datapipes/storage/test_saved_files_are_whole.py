import array
import io
import os
import pickle
import signal
import stat
import threading

import pytest

import export
import instrument
from datapipes import IterableWrapper, Saver, StreamWrapper
from instrument.base import drafts


@pytest.fixture(autouse=True, params=["nameless", "named"])
def draft_kind(request, monkeypatch):
    """Named drafts are what macOS and network file systems get."""
    if request.param == "named":
        monkeypatch.setattr(drafts, "_NAMELESS", 0)
    return request.param


def save(path, data, mode="wb"):
    return list(Saver([(path, data)], mode))


@pytest.mark.parametrize(
    ("mode", "data", "saved"),
    [
        ("w", "é\r\n", "é\r\n".encode()),
        ("wt", io.StringIO("text"), b"text"),
        ("b", b"", b""),
        ("wb", bytearray(b"ab"), b"ab"),
        ("wb", array.array("H", [0x0101, 0x0202]), b"\1\1\2\2"),
        ("wb", [b"a", b"b"], b"ab"),
        ("wb", io.BytesIO(b"x" * 1_000_000), b"x" * 1_000_000),
    ],
    ids=lambda value: type(value).__name__,
)
def test_every_kind_of_data_is_saved_in_new_folders(tmp_path, mode, data, saved):
    path = tmp_path / "a b" / "é" / ("n" * 255)
    assert save(path, pickle.loads(pickle.dumps(data)), mode) == [path]
    assert path.read_bytes() == saved
    assert list(path.parent.iterdir()) == [path]


def test_a_bare_name_goes_in_the_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert save("a", b"1") == save("a", b"2") == ["a"]
    assert (tmp_path / "a").read_bytes() == b"2"


def test_a_stream_is_closed_once_saved(tmp_path):
    stream = StreamWrapper(io.BytesIO(b"a"))
    save(tmp_path / "a", stream)
    assert stream.file_obj.closed


def test_a_failure_keeps_the_old_file_and_leaves_nothing(tmp_path):
    def failing():
        yield b"half"
        assert (tmp_path / "a").read_bytes() == b"old"
        raise KeyboardInterrupt

    save(tmp_path / "a", b"old")
    with pytest.raises(KeyboardInterrupt):
        save(tmp_path / "a", failing())
    assert [(p.name, p.read_bytes()) for p in tmp_path.iterdir()] == [("a", b"old")]


def test_a_kill_leaves_no_half_written_file(tmp_path, python, draft_kind):
    script = """
        import os, sys
        from datapipes import Saver
        from instrument.base import drafts
        if sys.argv[1] == "named":
            drafts._NAMELESS = 0
        def dying():
            yield b"half"
            os.kill(os.getpid(), 9)
        list(Saver([("out/a", dying())], "wb"))
    """
    assert python(script, draft_kind, check=False).returncode == -signal.SIGKILL
    assert all(name.startswith(".a.") for name in os.listdir(tmp_path / "out"))


def test_a_write_that_fails_names_the_file(tmp_path, python):
    script = """
        import resource
        from datapipes import Saver
        resource.setrlimit(resource.RLIMIT_FSIZE, (2**20, 2**20))
        list(Saver([("out/a", bytes(2**21))], "wb"))
    """
    assert "File too large: 'out/a'" in python(script, check=False).stderr
    assert os.listdir(tmp_path / "out") == []


def test_replacing_keeps_permissions_and_links(tmp_path):
    real, link = tmp_path / "real", tmp_path / "link"
    real.touch(0o600)
    link.symlink_to(real)
    save(link, b"new")
    assert link.is_symlink() and real.read_bytes() == b"new"
    assert stat.S_IMODE(real.stat().st_mode) == 0o600


def test_a_fifo_is_written_to_and_not_replaced(tmp_path):
    os.mkfifo(fifo := tmp_path / "fifo")
    got = []
    reader = threading.Thread(target=lambda: got.append(fifo.read_bytes()), daemon=True)
    reader.start()
    save(fifo, b"data")
    reader.join()
    assert got == [b"data"] and fifo.is_fifo()


@pytest.mark.parametrize(
    ("item", "mode", "error", "message"),
    [
        (("a", b"x"), "w", TypeError, "data of a must be text, unless mode is 'wb'"),
        (("a", "x"), "wb", TypeError, "data of a must be bytes"),
        (("a", 3), "wb", TypeError, "data of a must be text, bytes or a stream, not int"),
        ("ab", "w", TypeError, r"takes \(name, data\) pairs"),
        ((3, "x"), "w", TypeError, "a name must be one path, not int"),
        ((".", "x"), "w", IsADirectoryError, r"'\.'"),
    ],
)
def test_bad_items_are_explained(tmp_path, monkeypatch, item, mode, error, message):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(error, match=message):
        list(Saver([item], mode))
    assert os.listdir() == []


@pytest.mark.parametrize("mode", ["a", "rb", "wbt", None])
def test_a_bad_mode_fails_when_the_pipe_is_built(mode):
    with pytest.raises(ValueError, match="mode must be"):
        Saver([], mode)


def test_the_key_of_the_sample_is_kept(tmp_path):
    source = IterableWrapper([("a", "x")]).with_key(lambda item: item[0])
    with instrument.profile() as prof:
        list(source.save_to_disk(filepath_fn=tmp_path.joinpath))
    rows = export.to_arrow(prof).to_pylist()
    assert [r["key"] for r in rows if r["name"] == "Saver" and r["outcome"] == "ok"] == ["a"]
