import gc
import os
from itertools import islice

import pytest
from cases_readers import CASES, example, parquet_bytes, source, tar_bytes, tfrecord_bytes, written

import export
import instrument
from datapipes import FileFormatError, IterableWrapper
from datapipes.readers import imagehandler

SHARD = tar_bytes([("1.a", b"1"), ("1.b", b"1"), ("2.a", b"2")])


def keys(prof, stage="last"):
    spans = export.to_arrow(prof).sort_by("start_ns").to_pylist()
    return [span["key"] for span in spans if span["name"] == stage and span["outcome"] == "ok"]


@pytest.mark.parametrize(
    ("data", "read", "expected"),
    [
        (b"x\n\ny", lambda p: p.readlines(), ["f:1", "f:2", "f:3"]),
        (b"x\n\ny", lambda p: p.readlines(skip_lines=1), ["f:2", "f:3"]),
        (b'x\n\n"y\ny"\nz', lambda p: p.parse_csv(skip_lines=1), ["f:3", "f:5"]),
        (b"sep=;\nT\n\na;b\n1;2\n;\n3;4", lambda p: p.parse_csv_as_dict(), ["f:5", "f:7"]),
        (b"1\n\n2", lambda p: p.parse_jsonl(), ["f:1", "f:3"]),
        (b"1", lambda p: p.parse_json_files(), ["f"]),
        (b"abc", lambda p: p.read_from_stream(2), ["f:1", "f:2"]),
        (SHARD, lambda p: p.load_from_tar().routed_decode(), ["f/1.a", "f/1.b", "f/2.a"]),
        (SHARD, lambda p: p.load_from_tar().webdataset(), ["f/1", "f/2"]),
        (tfrecord_bytes([example({})] * 2), lambda p: p.load_from_tfrecord(), ["f:1", "f:2"]),
        (parquet_bytes({"a": [1, 2, 3]}), lambda p: p.read_parquet(batch_size=2), ["f:1", "f:3"]),
    ],
    ids=range(11),
)
def test_each_sample_has_its_own_key(data, read, expected):
    with instrument.profile() as prof:
        list(read(source("f", data)).map(id).named("last"))
    assert keys(prof) == expected


@pytest.mark.parametrize("skip", [0, 1])
def test_keys_are_right_when_recording_resumes_in_another_file(tmp_path, skip):
    files = written(tmp_path, {"a": b"1\n2\n3", "b": b"1\n2\n3"})
    lines, prof = iter(files.open_files().readlines(skip_lines=skip)), instrument.profile()
    with prof:
        seen = [next(lines)]
    list(islice(lines, 3 - skip))
    with prof:
        seen += lines
    assert keys(prof, "LineReader") == [f"{path}:{line}" for path, line in seen]


def open_descriptors():
    return len(os.listdir("/dev/fd"))


@pytest.fixture
def no_collector():
    gc.collect()
    gc.disable()
    yield
    gc.enable()


@pytest.mark.parametrize("name", CASES)
@pytest.mark.filterwarnings("error")
def test_files_close_when_the_consumer_stops_early(tmp_path, name, no_collector):
    pipe = CASES[name](tmp_path, 8)
    assert len(list(pipe)) == 8
    before = open_descriptors()
    for taken in (1, 5):
        items = iter(pipe)
        list(islice(items, taken))
        items.close()
        assert open_descriptors() == before


@pytest.mark.parametrize(
    "method",
    [
        "readlines",
        "parse_csv",
        "parse_csv_as_dict",
        "parse_jsonl",
        "parse_json_files",
        "routed_decode",
        "load_from_tar",
        "load_from_zip",
        "decompress",
        "load_from_tfrecord",
        "read_parquet",
    ],
)
def test_a_file_closes_at_an_error_though_the_traceback_is_kept(tmp_path, method, no_collector):
    opened = list(written(tmp_path, {"a.json": b"\xe9" * 99}).open_files())
    with pytest.raises(FileFormatError, match=r"a\.json") as caught:
        list(getattr(IterableWrapper(opened, deepcopy=False), method)())
    assert caught.traceback and opened[0][1].file_obj.closed


def test_a_handler_s_own_error_passes_unchanged():
    def handler(extension, data):
        raise KeyError(42)

    with pytest.raises(KeyError, match="42"):
        list(source("a.png", b"?").routed_decode(handler))
    with pytest.raises(FileFormatError, match=r"'a\.png': cannot be decoded"):
        list(source("a.png", b"?").routed_decode(imagehandler("pil")))


def test_streams_that_are_open_at_exit_close_in_silence(python):
    result = python("""
        import io, sys
        from datapipes import StreamWrapper
        from datapipes.core import streams

        # Held this long, they outlast the names in their own module.
        sys.kept, streams.kept = streams, [StreamWrapper(io.BytesIO()) for _ in range(3)]
    """)
    assert result.stderr == ""
