import gzip
import io
import sys
import tarfile

import pytest
from cases_readers import Unseekable, source, tar_bytes

from datapipes import FileFormatError

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

TEXT = b"".join(b"line %d\n" % number for number in range(50_000))


@pytest.mark.parametrize("name", ["a.zst", "A.ZSTD", "no extension"])
@pytest.mark.parametrize("kind", [io.BytesIO, Unseekable])
def test_zstd_frames_are_read_to_the_end(name, kind):
    pipe = source(name, zstd.compress(TEXT) * 2, kind).decompress().read_from_stream()
    assert list(pipe) == [(name, TEXT * 2)]


def test_zstd_with_a_long_window_and_in_a_tar():
    long = zstd.ZstdCompressor(options={zstd.CompressionParameter.window_log: 30})
    data = long.compress(tar_bytes([("b", TEXT)])) + long.flush()
    for pipe in source("a.tar.zst", data), source("a.tar.zst", data).decompress():
        assert list(pipe.load_from_tar().read_from_stream()) == [("a.tar.zst/b", TEXT)]


@pytest.mark.parametrize(("end", "cause"), [(-9, "cut off"), (0, "cut off")])
def test_broken_zstd_is_located(end, cause):
    with pytest.raises(FileFormatError, match=f"'a.zst', .*{cause}"):
        list(source("a.zst", zstd.compress(TEXT)[:end]).decompress().readlines())
    with pytest.raises(FileFormatError, match=r"zstd: put \.decompress"):
        list(source("a", zstd.compress(b"1")).parse_jsonl())


ENDLESS = """
    import io, resource, struct, sys, tarfile
    sys.path.insert(0, sys.argv[1])
    from cases_readers import checksummed
    from datapipes import FileFormatError, IterableWrapper

    class Endless(io.RawIOBase):
        def __init__(self, head, filler):
            self.head, self.filler = head, filler
        def read(self, size):
            head, self.head = self.head[:size], self.head[size:]
            return head or (self.filler * (1 + min(size, 1 << 20) // len(self.filler)))[:size]

    def header(kind):
        info = tarfile.TarInfo("a")
        info.type, info.size = kind, 7 << 30
        return info.tobuf(tarfile.GNU_FORMAT)

    used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used + (1100 << 20),) * 2)
    for head, filler, read in [
        (b"ok\\n", b"x", lambda pipe: pipe.readlines()),
        (b"1\\n", b"x", lambda pipe: pipe.parse_jsonl()),
        (b'a,b\\n1,"', b"x" * 999 + b"\\n", lambda pipe: pipe.parse_csv()),
        (checksummed(struct.pack("<Q", 2**31 - 1)), b"x", lambda pipe: pipe.load_from_tfrecord()),
        (header(tarfile.XHDTYPE), b"x", lambda pipe: pipe.load_from_tar()),
        (header(tarfile.GNUTYPE_LONGNAME), b"x", lambda pipe: pipe.load_from_tar()),
    ]:
        try:
            list(read(IterableWrapper([("f", Endless(head, filler))], deepcopy=False)))
        except FileFormatError as error:
            print(error)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces the cap")
def test_endless_lines_records_and_headers_are_refused_within_a_gigabyte(python, request):
    said = python(ENDLESS, request.config.rootpath / "tests")
    assert [line.partition(" MiB")[0] for line in said.stdout.splitlines()] == [
        *["'f', line 2: the line is longer than 256"] * 2,
        "'f', line 2: the row is longer than 128",
        "'f', record 1 at byte 0: the record is longer than 256",
        *["'f', byte 0: a member's header is longer than 16"] * 2,
    ]


def test_the_limit_can_be_moved(monkeypatch):
    def lines():
        return list(source("a.gz", gzip.compress(b"x" * (3 << 20))).decompress().readlines())

    assert len(lines()[0][1]) == 3 << 20
    monkeypatch.setenv("PIPESPAN_MAX_RECORD_MIB", "2")
    with pytest.raises(FileFormatError, match="raise PIPESPAN_MAX_RECORD_MIB, which is 2"):
        lines()


def test_a_large_header_below_the_limit_is_read():
    data = tar_bytes([("n" * 100_000, b"x")], format=tarfile.PAX_FORMAT)
    assert [content for _, content in source("a", data).load_from_tar().read_from_stream()] == [
        b"x"
    ]
