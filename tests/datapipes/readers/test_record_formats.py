"""TFRecord and Parquet."""

import gzip
import io
import random
import struct
import sys
import tracemalloc
import zlib

import numpy
import pyarrow
import pyarrow.parquet
import pytest
from cases_readers import (
    Unseekable,
    checksummed,
    example,
    field,
    parquet_bytes,
    source,
    tfrecord_bytes,
    varint,
    written,
)
from hypothesis import given
from hypothesis import strategies as st

from datapipes import FileFormatError
from datapipes.readers import tfrecord

RECORD = example({"id": [7, -1], "x": [0.5], "name": [b"a", b""]}, {"steps": [[1, 2], [3, 4]]})
FILE = tfrecord_bytes([RECORD, RECORD])


def examples(data, **options):
    return list(source("a", data, Unseekable).load_from_tfrecord(**options))


def with_feature(encoded):
    return tfrecord_bytes([field(1, field(1, field(1, b"n") + field(2, encoded)))])


@given(st.lists(st.integers(-(2**63), 2**63 - 1) | st.integers(0, 300), min_size=1, max_size=60))
def test_integers_are_read_packed_or_not(values):
    unpacked = with_feature(field(3, b"".join(b"\x08" + varint(value) for value in values)))
    for data in (tfrecord_bytes([example({"n": values})]), unpacked):
        assert examples(data)[0]["n"].tolist() == values


def test_a_spec_selects_shapes_and_converts():
    spec = {"steps": ((-1,), numpy.float64), "name": ((2, 1), None), "x": None}
    first, _ = examples(FILE, spec=spec)
    assert first.keys() == spec.keys()
    assert first["name"] == [[b"a"], [b""]]
    assert repr(first["steps"].tolist()) == "[1.0, 2.0, 3.0, 4.0]"


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (FILE[:-1], {}, f"record 2 at byte {len(FILE) // 2}: the file is cut off"),
        (FILE + b"\0", {}, "record 3 .*cut off"),
        (FILE[:-5] + b"?" + FILE[-4:], {}, "record 2 .*data's checksum"),
        (b"plain text, not records", {}, "record 1 .*not a TFRecord"),
        (gzip.compress(FILE)[:-30], {}, "gzip data is cut off"),
        (checksummed(struct.pack("<Q", 2**62)), {}, "more than protobuf allows"),
        (with_feature(field(2, field(1, b"abc"))), {}, "floats ends within"),
        (with_feature(field(3, field(1, b"\xff" * 200 + b"\1"))), {}, "more than 10 bytes"),
        (with_feature(b"\x0a" + varint(2**60)), {}, "runs past the end"),
        (with_feature(field(3, field(1, b"\1\xff"))), {}, "integers ends within"),
        (with_feature(b"\x0a"), {}, "runs past the end"),
        (with_feature(b"\x0a" + varint(2**64 - 1)), {}, "runs past the end"),
        (with_feature(b"\x0b\0"), {}, "unknown wire type 3"),
        (with_feature(b"\2\0"), {}, "the number 0"),
        (FILE, {"spec": {"other": None}}, r"lacks \['other'\]"),
        (FILE, {"spec": {"id": ((3,), None)}}, "'id' does not fit"),
        (FILE, {"spec": {"name": (None, "int32")}}, "holds bytes"),
    ],
    ids=range(17),
)
def test_a_bad_tfrecord_is_located(data, options, message):
    with pytest.raises(FileFormatError, match=f"^'a', .*{message}"):
        examples(data, **options)


@pytest.mark.parametrize("compress", [gzip.compress, zlib.compress])
def test_compressed_tfrecords_are_read_under_any_name(compress):
    assert repr(examples(compress(FILE))) == repr(examples(FILE))
    opened = source("a.tfrecord", compress(FILE), Unseekable).decompress().load_from_tfrecord()
    assert repr(list(opened)) == repr(examples(FILE))


@pytest.mark.parametrize(
    ("table", "cause"),
    [
        (
            pyarrow.table({"day": pyarrow.array([2**30], pyarrow.date32())}),
            "from row 1: not readable",
        ),
        (pyarrow.table([[1], [2]], names=["a", "a"]), "two columns are named 'a'"),
    ],
)
def test_parquet_values_that_python_cannot_hold_are_located(table, cause):
    pyarrow.parquet.write_table(table, file := io.BytesIO())
    with pytest.raises(FileFormatError, match=f"^'a.parquet'.*{cause}"):
        list(source("a.parquet", file.getvalue()).read_parquet())


def test_a_claimed_length_is_not_allocated(tmp_path):
    files = written(tmp_path, {"a": checksummed(struct.pack("<Q", 2**28 - 1)) + b"short"})
    tracemalloc.start()
    try:
        with pytest.raises(FileFormatError, match="cut off"):
            list(files.open_files("b").load_from_tfrecord())
        assert tracemalloc.get_traced_memory()[1] < 32 << 20
    finally:
        tracemalloc.stop()


def test_mutated_records_parse_or_are_refused_clearly():
    draw, refused = random.Random(0), 0
    for _ in range(1500):
        record = bytearray(RECORD)
        for _ in range(draw.randint(1, 3)):
            record[draw.randrange(len(record))] = draw.randrange(256)
        try:
            examples(tfrecord_bytes([bytes(record)]))
        except FileFormatError:
            refused += 1
    assert 500 < refused < 1500


def test_checksums_need_no_package_and_can_be_waived(monkeypatch):
    monkeypatch.setitem(sys.modules, "google_crc32c", None)
    assert tfrecord._crc32c.__wrapped__()(b"123456789") == 0xE3069283  # the published check value
    assert len(examples(FILE[:-4] + bytes(4), checksums=False)) == 2


def test_without_torch_numbers_and_images_are_arrays(python):
    python(
        """
        import io, sys
        from datapipes import RoutedDecoder, TFRecordLoader
        (example, _) = TFRecordLoader([("a", io.BytesIO(bytes.fromhex(sys.argv[1])))])
        assert repr(example["x"]) == "array([0.5], dtype=float32)"
        ((_, image),) = RoutedDecoder([("a.PGM", io.BytesIO(b"P5 2 1 255 AB"))])
        assert (image.shape, image.dtype.name) == ((3, 1, 2), "float32")
        assert not {"torch", "google.protobuf"} & set(sys.modules)
        """,
        FILE.hex(),
    )


COLUMNS = {"id": list(range(10)), "point": [{"x": n, "y": None} for n in range(10)]}
PARQUET = parquet_bytes(COLUMNS, row_group_size=3)


def test_parquet_comes_from_paths_and_streams(tmp_path):
    files = written(tmp_path, {"a": PARQUET})
    for pipe in (files, files.open_files("b"), source("a", PARQUET, Unseekable)):
        assert list(pipe.read_parquet()) == [
            {"id": n, "point": COLUMNS["point"][n]} for n in range(10)
        ]
    assert next(iter(files.read_parquet(["point.x"]))) == {"point": {"x": 0}}
    batches = [batch.to_pydict() for batch in files.read_parquet(["id"], batch_size=4)]
    assert batches == [{"id": [0, 1, 2, 3]}, {"id": [4, 5, 6, 7]}, {"id": [8, 9]}]


def test_parquet_is_read_a_row_group_at_a_time():
    class Counted(io.BytesIO):
        total = 0

        def read(self, size=-1):
            Counted.total += len(data := super().read(size))
            return data

    draw = random.Random(0)
    data = parquet_bytes({"a": [draw.randbytes(100) for _ in range(30_000)]}, row_group_size=1500)
    next(iter(source("a", data, Counted).read_parquet()))
    assert 0 < Counted.total < len(data) / 5


@pytest.mark.parametrize(
    ("data", "columns", "message"),
    [
        (PARQUET[:-9], None, "footer: not readable"),
        (b"", None, "footer: not readable"),
        (b"PAR1" + bytes(40) + PARQUET[44:], None, "from row 1: not readable"),
        (PARQUET, ["id", "idd"], r"no column 'idd' among \['id', 'point'\]"),
    ],
    ids=range(4),
)
def test_a_bad_parquet_file_is_located(data, columns, message):
    with pytest.raises(FileFormatError, match=f"^'a'.*{message}"):
        list(source("a", data).read_parquet(columns))
