"""A pipeline for each reader, and the writers of the files that the readers' tests share."""

import bz2
import gzip
import io
import json
import lzma
import struct
import tarfile
import zipfile

import google_crc32c
import pyarrow
import pyarrow.parquet

from datapipes import FileLister, IterableWrapper


def tar_bytes(members, mode="w", **options):
    with tarfile.open(fileobj=(file := io.BytesIO()), mode=mode, **options) as archive:
        for name, content in members:
            header = tarfile.TarInfo(name)
            header.size = len(content)
            archive.addfile(header, io.BytesIO(content))
    return file.getvalue()


def zip_bytes(members, compression=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(file := io.BytesIO(), "w", compression) as archive:
        for name, content in members:
            archive.writestr(zipfile.ZipInfo(name), content, compression)  # with a fixed date
    return file.getvalue()


def parquet_bytes(columns, **options):
    pyarrow.parquet.write_table(pyarrow.table(columns), file := io.BytesIO(), **options)
    return file.getvalue()


def varint(number):
    number &= 2**64 - 1
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)


def field(number, content):
    return varint(number << 3 | 2) + varint(len(content)) + content


def feature(values):
    if isinstance(values[0], bytes):
        return field(1, b"".join(field(1, value) for value in values))
    if isinstance(values[0], float):
        return field(2, field(1, struct.pack(f"<{len(values)}f", *values)))
    return field(3, field(1, b"".join(map(varint, values))))


def example(context, sequences=None):
    def entries(pairs):
        return b"".join(field(1, field(1, key.encode()) + field(2, value)) for key, value in pairs)

    steps = {k: b"".join(field(1, feature(s)) for s in v) for k, v in (sequences or {}).items()}
    encoded = field(1, entries((key, feature(values)) for key, values in context.items()))
    return encoded + (field(2, entries(steps.items())) if steps else b"")


def checksummed(data):
    crc = google_crc32c.value(data)
    return data + struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32)


def tfrecord_bytes(records):
    return b"".join(checksummed(struct.pack("<Q", len(r))) + checksummed(r) for r in records)


class Unseekable:
    """Like a socket: it has only `read`, which may return less than was asked for."""

    closed = False

    def __init__(self, data, most=1000):
        self.file, self.most = io.BytesIO(data), most

    def read(self, size=-1):
        return self.file.read(size if size < 0 else min(size, self.most))

    def close(self):
        self.closed = True


def source(name, data, kind=io.BytesIO):
    """A pipe of one stream, for one pass."""
    return IterableWrapper([(name, kind(data))], deepcopy=False)


def written(folder, files):
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        (folder / name).write_bytes(content)
    return FileLister(str(folder))


def _many(folder, n, extension, encode=bytes):
    files = {f"{i:06}{extension}": encode(b"%d" % i) for i in range(n)}
    return written(folder / "many", files)


def _two(folder, n, extension, encode):
    halves = range(n // 2), range(n // 2, n)
    files = {f"{i}{extension}": encode(half) for i, half in enumerate(halves)}
    return written(folder / "two", files).open_files("b")


def _lines(folder, n, line, header=""):
    return _two(folder, n, ".txt", lambda ids: (header + "".join(map(line, ids))).encode())


def _members(ids):
    return [(f"{i:06}.cls", b"%d" % i) for i in ids]


def _tars(folder, n):
    return _two(folder, n, ".tar", lambda ids: tar_bytes(_members(ids))).load_from_tar()


def _zips(folder, n):
    return _two(folder, n, ".zip", lambda ids: zip_bytes(_members(ids))).load_from_zip()


def _tfrecords(ids):
    return tfrecord_bytes(example({"id": [b"%d" % i]}) for i in ids)


def _gzip(data):
    return gzip.compress(data, mtime=0)  # so that a case writes the same file each time


def _xz(data):
    return lzma.compress(data, preset=0)


def _parquet(ids):
    return parquet_bytes({"id": list(ids)}, row_group_size=100)


CASES = {
    "FileLister": lambda folder, n: _many(folder, n, ".txt"),
    "FileOpener": lambda folder, n: _many(folder, n, ".txt").open_files(),
    "StreamReader": lambda folder, n: _lines(folder, n, "{:07}\n".format).read_from_stream(8),
    "RoutedDecoder": lambda folder, n: _many(folder, n, ".cls").open_files("b").routed_decode(),
    "LineReader": lambda folder, n: _lines(folder, n, "line {}\n".format).readlines(decode=True),
    "CSVParser": lambda folder, n: _lines(folder, n, "{},a\n".format).parse_csv(),
    "CSVDictParser": lambda f, n: _lines(f, n, "{},a\n".format, "id,text\n").parse_csv_as_dict(),
    "JsonParser": lambda folder, n: _many(folder, n, ".json").open_files().parse_json_files(),
    "JsonLinesParser": lambda f, n: _lines(f, n, lambda i: json.dumps([i]) + "\n").parse_jsonl(),
    "TarArchiveLoader": _tars,
    "ZipArchiveLoader": _zips,
    "Bz2FileLoader": lambda f, n: _many(f, n, ".bz2", bz2.compress).open_files("b").load_from_bz2(),
    "XzFileLoader": lambda f, n: _many(f, n, ".xz", _xz).open_files("b").load_from_xz(),
    "Decompressor": lambda f, n: _many(f, n, ".gz", _gzip).open_files("b").decompress(),
    "WebDataset": lambda folder, n: _tars(folder, n).read_from_stream().webdataset(),
    "TFRecordLoader": lambda f, n: _two(f, n, ".tfrecord", _tfrecords).load_from_tfrecord(),
    "ParquetReader": lambda folder, n: _two(folder, n, ".parquet", _parquet).read_parquet(),
}
