"""Every way of saving a text reads like the clean file, and a broken one says where it broke."""

import codecs
import gzip
import io
import os
import pickle
import re

import pytest
from cases_readers import Unseekable, source, tar_bytes, written
from hypothesis import given
from hypothesis import strategies as st

from datapipes import FileFormatError, FileLister, FileOpener, IterableWrapper, StreamWrapper

SAVED = {
    "clean": str.encode,
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16 be": lambda text: codecs.BOM_UTF16_BE + text.encode("utf-16-be"),
    "utf-16 le unmarked": lambda text: text.encode("utf-16-le"),
    "utf-16 be unmarked": lambda text: text.encode("utf-16-be"),
    "utf-32": lambda text: text.encode("utf-32"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "utf-16 crlf": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "no last newline": lambda text: text.rstrip("\n").encode(),
}
READERS = {
    "readlines": (
        "Zoë\n\nПривет\u2028мир\f!\n",
        lambda pipe: pipe.readlines(decode=True, return_path=False),
        ["Zoë", "", "Привет\u2028мир\f!"],
    ),
    "parse_csv": (
        "a,b\n\nZoë,x\u2028y\n",
        lambda p: p.parse_csv(),
        [["a", "b"], ["Zoë", "x\u2028y"]],
    ),
    "parse_csv_as_dict": (
        "a;b\nZoë;1\n",
        lambda p: p.parse_csv_as_dict(),
        [{"a": "Zoë", "b": "1"}],
    ),
    "parse_jsonl": ('"Zoë\u2028"\n \n[1]\n', lambda p: p.parse_jsonl(), ["Zoë\u2028", [1]]),
    "parse_json_files": (
        '{\n"a": "Zoë"}\n',
        lambda pipe: pipe.parse_json_files().map(lambda pair: pair[1]),
        [{"a": "Zoë"}],
    ),
}


def ways_to_arrive(folder, data):
    files = written(folder, {"mes données.TXT": data})
    yield files.open_files()
    yield files.open_files("b")
    yield source("a", data, lambda data: Unseekable(data, most=1))
    yield source("a.gz", gzip.compress(data)).decompress()
    yield source("a.tar", tar_bytes([("a", data)])).load_from_tar()


@pytest.mark.parametrize("saved", SAVED)
@pytest.mark.parametrize("reader", READERS)
def test_reads_like_the_clean_file(tmp_path, reader, saved):
    text, read, expected = READERS[reader]
    for streams in ways_to_arrive(tmp_path, SAVED[saved](text)):
        assert list(read(streams)) == expected


@pytest.mark.parametrize("saved", SAVED)
def test_the_opened_stream_and_undecoded_lines_are_clean_too(tmp_path, saved):
    files = written(tmp_path, {"a": SAVED[saved]("Zoë\nend\n")})
    assert [stream.read().split() for _, stream in files.open_files()] == [["Zoë", "end"]]
    assert list(files.open_files("b").readlines(return_path=False)) == ["Zoë".encode(), b"end"]


@given(
    st.text("a\r\n\x85é😀", max_size=400),
    st.sampled_from(["utf-8", "utf-8-sig", "utf-16", "utf-32"]),
    st.integers(1, 7),
    st.booleans(),
)
def test_lines_do_not_depend_on_where_reads_end(text, encoding, most, strip):
    text = "x" * 300 + text  # past the part that is read in one piece
    expected = io.StringIO(text, newline="").readlines()
    pipe = source("a", text.encode(encoding), lambda data: Unseekable(data, most))
    lines = list(pipe.readlines(decode=True, strip_newline=strip, return_path=False))
    assert lines == ([line.rstrip("\r\n") for line in expected] if strip else expected)


@pytest.mark.parametrize("end", [b"\n", b"\r\n", b"\r"])
@pytest.mark.parametrize("bom", [b"", codecs.BOM_UTF8])
@pytest.mark.parametrize("good", [2, 20_000])
def test_a_bad_byte_is_located_after_the_lines_before_it(tmp_path, end, bom, good):
    for streams in ways_to_arrive(tmp_path, bom + ("é".encode() + end) * good + b"\xe9t\xe9"):
        lines = []
        with pytest.raises(FileFormatError, match=rf", line {good + 1}: b'\\xe9' .*encoding="):
            lines.extend(streams.readlines(decode=True))
        assert len(lines) == good


@pytest.mark.parametrize("use", [lambda s: s.read(), lambda s: s.readlines(), list, next])
def test_an_opened_stream_names_itself_when_it_cannot_decode(tmp_path, use):
    ((_, stream),) = written(tmp_path, {"old.txt": b"a\ncaf\xe9\n"}).open_files()
    with pytest.raises(FileFormatError, match=r"old\.txt', line 2"):
        use(stream)


def test_a_character_cut_in_half_is_an_error():
    with pytest.raises(FileFormatError, match=r"line 2.*truncated"):
        list(source("a", "a\nb".encode("utf-16")[:-1]).readlines(decode=True))


def test_a_compressed_file_is_called_one():
    with pytest.raises(FileFormatError, match=r"gzip.*decompress"):
        list(source("a", gzip.compress(b"1")).parse_jsonl())


def test_explicit_arguments_win(tmp_path):
    files = written(tmp_path, {"a": b"\xff\xfecaf\xe9"})
    for pipe in (
        files.open_files(encoding="latin-1").readlines(),
        files.open_files().readlines(encoding="latin-1"),
        files.open_files("b").readlines(encoding="latin-1", decode=True),
    ):
        assert [line for _, line in pipe] == ["ÿþcafé"]
    lenient = files.open_files().readlines(encoding="utf-8", errors="ignore", return_path=False)
    assert list(lenient) == ["caf"]


@pytest.mark.parametrize(
    ("saved", "named"),
    [("bom", "utf-8"), ("utf-16 be", "utf-16-be"), ("utf-16 le unmarked", "UTF16")],
)
def test_naming_the_right_encoding_changes_nothing(saved, named):
    pipe = source("a", SAVED[saved]("Zoë")).readlines(decode=True, encoding=named)
    assert list(pipe) == [("a", "Zoë")]


def test_a_stream_that_was_begun_is_continued(tmp_path):
    ((path, stream),) = written(tmp_path, {"a": b"1\n2\n3"}).open_files()
    assert next(stream) == "1\n"
    assert list(IterableWrapper([(path, stream)], False).parse_jsonl()) == [2, 3]


def test_an_iterator_of_lines_will_do_for_a_stream():
    pipe = source("a", ["1\n", "2"], lambda lines: StreamWrapper(iter(lines)))
    assert list(pipe.parse_jsonl()) == [1, 2]


@pytest.mark.parametrize(
    ("method", "data", "message"),
    [
        ("parse_jsonl", b'1\n\n{"a": oops}', "line 3, column 7: not valid JSON: .*'oops}'"),
        ("parse_jsonl", b"{\n}", "line 1.*use parse_json_files"),
        ("parse_jsonl", b"[" * 200_000, "line 1: nested too deeply"),
        ("parse_json_files", b"1\n2", "line 2.*use parse_jsonl"),
        ("parse_json_files", b"[\r1,\r?]", "line 3, column 1"),
        ("parse_json_files", b'[\n"\xe9"]', "line 2.*not valid utf-8"),
        ("parse_json_files", b"", "found the end"),
    ],
    ids=range(7),
)
def test_bad_json_is_located(method, data, message):
    with pytest.raises(FileFormatError, match=f"'a.json', .*{message}") as caught:
        list(getattr(source("a.json", data), method)())
    assert str(pickle.loads(pickle.dumps(caught.value))) == str(caught.value)


def test_masks_find_upper_case_extensions(tmp_path):
    written(tmp_path, dict.fromkeys(["A.CSV", "b.csv", "c.Tar.GZ", "d.txt"], b""))

    def found(masks):
        return [os.path.basename(path) for path in FileLister(tmp_path, masks)]

    assert found(["*.csv", "*.tar.gz"]) == ["A.CSV", "b.csv", "c.Tar.GZ"]
    assert found("*.CSV") == ["A.CSV"]
    assert found("a.*") == []


def test_a_missing_folder_is_an_error(tmp_path):
    with pytest.raises(FileNotFoundError, match="nowhere"):
        list(FileLister(tmp_path / "nowhere"))


@pytest.mark.parametrize(
    ("build", "named"),
    [
        (lambda p: p.open_files("w"), "mode"),
        (lambda p: p.open_files("b", "utf-8"), "encoding"),
        (lambda p: p.open_files(encoding="utf-9"), "encoding"),
        (lambda p: FileOpener("a.txt"), "datapipe"),
        (lambda p: p.list_files(3), "masks"),
        (lambda p: p.read_from_stream(0), "chunk"),
        (lambda p: p.readlines(skip_lines=-1), "skip_lines"),
        (lambda p: p.readlines(errors="skip"), "errors"),
        (lambda p: p.parse_csv(delimiter=";;"), "delimiter"),
        (lambda p: p.parse_csv(dialect="word"), "dialect"),
        (lambda p: p.parse_csv_as_dict(sep=";"), "sep"),
        (lambda p: p.parse_csv_as_dict(fieldnames="ab"), "fieldnames"),
        (lambda p: p.parse_jsonl(hook=str), "hook"),
        (lambda p: p.routed_decode(len, 3), "handler"),
        (lambda p: p.load_from_tar("w"), "mode"),
        (lambda p: p.decompress("rar"), "file_type"),
        (lambda p: p.load_from_tfrecord({"a": 3}), "spec"),
        (lambda p: p.read_parquet("id"), "columns"),
        (lambda p: p.read_parquet(batch_size=0), "batch_size"),
    ],
)
def test_bad_arguments_fail_when_the_pipe_is_built(build, named):
    with pytest.raises((TypeError, ValueError), match=named):
        build(IterableWrapper([]))


def test_forgetting_to_open_the_files_is_explained():
    with pytest.raises(TypeError, match=re.escape(".open_files(), not str")):
        list(IterableWrapper(["ab"]).readlines())


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "utf-8"])
@pytest.mark.parametrize("line", ["Привет, мир", "שלום עולם", "αβγ δεζ", "1"])
def test_an_unmarked_file_may_begin_in_any_alphabet(line, encoding):
    pipe = source("a", f"{line}\n".encode(encoding))
    assert list(pipe.readlines(decode=True, return_path=False)) == [line]


def test_a_stray_nul_does_not_make_it_utf_16():
    lines = source("a", b"a\0b\nhello\n").readlines(decode=True, return_path=False)
    assert list(lines) == ["a\0b", "hello"]
