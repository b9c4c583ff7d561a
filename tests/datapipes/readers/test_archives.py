import bz2
import gzip
import io
import lzma
import pickle
import random
import tarfile
import tracemalloc
import zipfile
from concurrent.futures import ThreadPoolExecutor

import pytest
from cases_readers import Unseekable, source, tar_bytes, written, zip_bytes

from datapipes import FileFormatError, IterableWrapper
from datapipes.readers import members, tar_reading

MEMBERS = [(f"dé jà/{n}.bin", random.Random(n).randbytes(n * 700)) for n in range(5)]
COMPRESS = {"gz": gzip.compress, "bz2": bz2.compress, "xz": lambda d: lzma.compress(d, preset=0)}
ARCHIVES = {
    "tar": lambda members: tar_bytes(members),
    "tar.gz": lambda members: tar_bytes(members, "w:gz"),
    "tar.bz2": lambda members: tar_bytes(members, "w:bz2"),
    "tar.xz": lambda members: tar_bytes(members, "w:xz", preset=0),
    "zip": zip_bytes,
}


def loaded(kind, data, stream=io.BytesIO):
    pipe = source("a", data, stream)
    return pipe.load_from_zip() if kind == "zip" else pipe.load_from_tar()


def contents(pipe):
    return [(path.removeprefix("a/"), stream.read()) for path, stream in pipe]


@pytest.fixture(params=["small members", "large members"])
def any_size(request, monkeypatch):
    if request.param == "large members":
        monkeypatch.setattr(members, "SMALL", 100)
        monkeypatch.setattr(tar_reading, "_SMALL_IF_COMPRESSED", 100)


@pytest.mark.parametrize("stream", [io.BytesIO, Unseekable])
@pytest.mark.parametrize("kind", ARCHIVES)
def test_members_can_be_read_at_once_or_later_by_any_thread(kind, stream, any_size):
    data = ARCHIVES[kind](MEMBERS)
    assert contents(loaded(kind, data, stream)) == MEMBERS
    begun = [(each.read(10), each) for _, each in loaded(kind, data, stream)][::-1]
    with ThreadPoolExecutor(3) as pool:
        read = list(pool.map(lambda pair: pair[0] + pair[1].read(), begun))
    assert read[::-1] == [content for _, content in MEMBERS]


@pytest.mark.parametrize("kind", ARCHIVES)
def test_archives_nest_and_members_seek(kind, any_size):
    outer = ARCHIVES[kind]([("b.zip", zip_bytes(MEMBERS)), ("c.zip", zip_bytes([]))])
    assert contents(loaded(kind, outer).load_from_zip()) == [(f"b.zip/{n}", c) for n, c in MEMBERS]


def test_a_small_member_can_go_to_another_process(tmp_path):
    files = written(tmp_path, {"a.tar": tar_bytes(MEMBERS)})
    *_, (_, stream) = files.open_files().load_from_tar()
    assert pickle.loads(pickle.dumps(stream)).read() == MEMBERS[-1][1]


@pytest.mark.parametrize("stream", [io.BytesIO, Unseekable])
@pytest.mark.parametrize("kind", ARCHIVES)
def test_an_archive_cut_anywhere_is_an_error(kind, stream, any_size):
    data = ARCHIVES[kind](MEMBERS)
    end = len(data.rstrip(b"\0")) if kind == "tar" else len(data)
    for size in {*range(0, end, 512), *range(1, end, 397), end - 1}:
        with pytest.raises(FileFormatError, match=r"^'a', (byte|member|list|before).*(cut|valid)"):
            contents(loaded(kind, data[:size], stream))


@pytest.mark.parametrize("kind", ["tar.gz", "tar.bz2", "tar.xz", "zip"])
def test_damage_is_an_error_or_harmless(kind):
    data, draw, refused = ARCHIVES[kind](MEMBERS), random.Random(0), 0
    for at in [*draw.sample(range(len(data)), 60), *range(len(data) - 70, len(data))]:
        damaged = data[:at] + bytes([data[at] ^ 0x55]) + data[at + 1 :]
        try:
            assert [c for _, c in contents(loaded(kind, damaged))] == [c for _, c in MEMBERS], at
        except FileFormatError:
            refused += 1
    assert refused > 50


def test_a_damaged_tar_header_is_not_the_end():
    data = bytearray(tar_bytes([("a", b"1"), ("b", b"2")]))
    data[1030] ^= 1
    with pytest.raises(FileFormatError, match="byte 1024: not a valid tar header"):
        contents(loaded("tar", data))


def test_joined_and_empty_archives_are_read():
    assert contents(loaded("tar", tar_bytes(MEMBERS) * 2)) == MEMBERS * 2
    assert contents(loaded("tar", tar_bytes([]))) == []


@pytest.mark.parametrize("kind", ["tar", "zip"])
@pytest.mark.parametrize("name", ["../x", "b/../../x", "/../x", "..\\x", "b\\..\\..\\x", ".."])
def test_a_member_cannot_lead_out_of_its_archive(kind, name):
    with pytest.raises(FileFormatError, match=r"member .* does not lie inside"):
        list(loaded(kind, ARCHIVES[kind]([(name, b"")])))


@pytest.mark.parametrize("kind", ["tar", "zip"])
def test_odd_names_stay_under_the_archive(kind):
    data = ARCHIVES[kind]([(name, b"") for name in ("/top/x", "./y", "b/../z", "..w")])
    assert [path for path, _ in loaded(kind, data)] == ["a/top/x", "a/y", "a/z", "a/..w"]


@pytest.mark.parametrize("kind", ["tar", "zip"])
def test_what_macos_adds_is_left_out(kind):
    data = ARCHIVES[kind]([("__MACOSX/._x", b"\0\5\26\7..."), ("._y", b"mine"), ("x", b"1")])
    assert contents(loaded(kind, data)) == [("._y", b"mine"), ("x", b"1")]


def test_zip_names_in_unmarked_utf8_are_read():
    data = zip_bytes([("cafXX", b"")]).replace(b"XX", "é".encode())
    assert contents(loaded("zip", data)) == [("café", b"")]


@pytest.mark.parametrize("extension", COMPRESS)
def test_compressed_parts_are_joined_and_checked(extension):
    def read(data, name=None):
        name = name or f"a.{extension.upper()}"
        return contents(source(name, data, Unseekable).decompress())[0][1]

    text = b"line\n" * 100_000
    part = COMPRESS[extension](text)
    assert read(part + b"\0\0\0\0" + part) == read(part, "no extension") * 2 == text * 2
    for broken in (b"", part[:-1], part + part[:20], part + b"something else"):
        with pytest.raises(FileFormatError, match=r"'a\.\w+', .*byte \d+: .*(cut off|not valid)"):
            read(broken)


def test_a_failed_stream_does_not_go_on_to_look_finished():
    ((_, stream),) = source("a.gz", gzip.compress(b"abc")[:-1]).decompress()
    for _ in range(2):
        with pytest.raises(FileFormatError):
            stream.read()


@pytest.mark.parametrize("kind", ["gz", "xz", "tar.gz", "zip"])
def test_decompression_streams(kind):
    size = 24 << 20
    if kind in COMPRESS:
        pipe = source(f"a.{kind}", COMPRESS[kind](bytes(size))).decompress()
    else:
        pipe = loaded(kind, ARCHIVES[kind]([("zeros", bytes(size))]))
    tracemalloc.start()
    try:
        total = sum(len(piece) for _, piece in pipe.read_from_stream(1 << 16))
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert total == size
    assert peak < size / 8


def test_decompress_opens_archives_for_their_loaders():
    tars = source("a.TGZ", ARCHIVES["tar.gz"](MEMBERS)).decompress().load_from_tar()
    zips = source("a.zip", zip_bytes(MEMBERS)).extract().load_from_zip()
    assert (
        [c for _, c in contents(tars)]
        == [c for _, c in contents(zips)]
        == [*dict(MEMBERS).values()]
    )
    ((_, stream),) = source("a", zip_bytes(MEMBERS)).decompress()
    assert isinstance(stream.file_obj, zipfile.ZipFile)
    with pytest.raises(FileFormatError, match=r"'a\.txt': neither its extension"):
        list(source("a.txt", b"text").decompress())


def test_only_the_extension_is_taken_off():
    assert [n for n, _ in source("jazz.BZ2", bz2.compress(b"")).load_from_bz2()] == ["jazz"]
    assert [n for n, _ in source("index.xz", b"").load_from_xz()] == ["index"]


def test_webdataset_loses_nothing_silently():
    with pytest.raises(FileFormatError, match=r"a\.tar/README.*no sample.*filter"):
        list(IterableWrapper([("a.tar/1.png", 1), ("a.tar/README", 0)]).webdataset())
    samples = list(IterableWrapper([("a.tar/.DS_Store", 0), ("a.tar/1.seg.PNG", 1)]).webdataset())
    assert samples == [{"__key__": "a.tar/1", ".seg.png": 1}]
    with pytest.raises(FileFormatError, match=r"already has a \.jpg"):
        list(IterableWrapper([("1.jpg", 0), ("1.JPG", 1)]).webdataset())


@pytest.mark.parametrize("wrap", [io.BytesIO, Unseekable])
@pytest.mark.parametrize("compress", [bytes, gzip.compress])
def test_sparse_members_can_be_read_later_and_by_other_threads(compress, wrap):
    texts = [b"%02d" % number for number in range(20)]
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w") as tar:
        for text in texts:
            header = tarfile.TarInfo(text.decode())
            header.size = 4
            header.pax_headers = {"GNU.sparse.map": "1,2,5000,2", "GNU.sparse.size": "5003"}
            tar.addfile(header, io.BytesIO(text * 2))
    expected = [b"\0" + text + bytes(4997) + text + b"\0" for text in texts]

    def found():
        return source("a.tar", compress(file.getvalue()), wrap).load_from_tar()

    assert [stream.read() for _, stream in reversed(list(found()))] == expected[::-1]
    assert list(found().parallel_map(lambda member: member[1].read(), 4)) == expected
