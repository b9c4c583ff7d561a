"""Reads TFRecord files, with neither TensorFlow nor protobuf."""

from __future__ import annotations

import functools
import importlib
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import count
from typing import Any

from _native.pipes.protobuf import Malformed
from datapipes.bases.classes import functional_datapipe
from datapipes.readers import binary, compression, limits
from datapipes.readers.errors import FileFormatError
from datapipes.readers.files import NominalLength
from datapipes.resuming.expanding import Spot, reading
from datapipes.resuming.place import Place
from instrument import set_key

# For each feature: its shape and its dtype, either of which may be None; or just None.
Spec = Mapping[str, tuple[Sequence[int] | None, Any] | None]


@functional_datapipe("load_from_tfrecord")
class TFRecordLoader(NominalLength[dict[str, Any]]):
    """Yields each Example or SequenceExample of each `(name, stream)` as a dict.

    >>> from io import BytesIO
    >>> record = bytes.fromhex("0f000000000000006d532b090a0d0a0b0a02696412051a030a0107fc181217")
    >>> [example["id"].tolist() for example in TFRecordLoader([("a", BytesIO(record))])]
    [[7]]

    Numbers come as tensors if the program has imported torch, otherwise as numpy arrays. `spec`
    selects features and gives each a `(shape, dtype)`. Checksums are verified unless
    `checksums=False`. A file that is compressed, with GZIP or ZLIB, is read as it is.

    In `spec`, the dtype may be torch's or numpy's, and the shape or the dtype may be None. Bytes
    features come in a list, where torchdata gives protobuf's container.
    """

    _takes_any_items = _holds_items = True
    _yields = "records"

    def __init__(
        self,
        datapipe: Iterable[tuple[str, Any]],
        spec: Spec | None = None,
        length: int = -1,
        *,
        checksums: bool = True,
    ) -> None:
        super().__init__(datapipe, length)
        if spec is not None and not (
            isinstance(spec, Mapping)
            and all(v is None or (isinstance(v, Sequence) and len(v) == 2) for v in spec.values())
        ):
            raise TypeError("spec must map each feature's name to (shape, dtype) or None")
        self.spec, self.checksums = spec, checksums

    def _open_pass(self, at: Place) -> Iterator[dict[str, Any]]:
        return reading(at, self.datapipe, self._read)

    def _read(self, item: object, spot: Spot) -> Iterator[dict[str, Any]]:
        from datapipes.readers import tf_example

        for name, parent, file in binary.sources([item]):
            (offset, first), limit = spot.open(name, parent) or (0, 1), limits.record_bytes()
            file = _uncompressed(name, file)
            binary.skip(file, offset)
            for number in count(first):
                spot.note([offset, number])
                set_key(name, number)
                try:
                    if (record := self._record(file, limit)) is None:
                        break
                    example = self._example(tf_example, record)
                except (Malformed, _Unreadable) as error:
                    place = f"record {number} at byte {offset}"
                    raise FileFormatError.at(name, place, error) from error.__cause__
                offset += len(record) + 16
                yield example
            set_key(None)  # finding the end made no sample

    def _record(self, file: Any, limit: int) -> bytes | None:
        """A record is its length in 8 bytes, their checksum, the data, and its checksum."""
        if not (header := binary.read_up_to(file, 12)):
            return None
        if len(header) < 12:
            raise _Unreadable("the file is cut off")
        if self.checksums and _checksum(header[:8]) != header[8:]:
            raise _Unreadable("the length's checksum is wrong: damaged, or not a TFRecord file")
        size = int.from_bytes(header[:8], "little")
        if size >= 1 << 31:
            raise _Unreadable(f"a length of {size} bytes is more than protobuf allows")
        if size > limit:
            raise _Unreadable(limits.too_large("record", limit))
        record, checksum = binary.read_up_to(file, size), binary.read_up_to(file, 4)
        if len(checksum) < 4:
            raise _Unreadable(f"the file is cut off within the record's {size} bytes")
        if self.checksums and _checksum(record) != checksum:
            raise _Unreadable("the data's checksum is wrong, so the file is damaged")
        return record

    def _example(self, parser: Any, record: bytes) -> dict[str, Any]:
        context, lists = parser.parse(record)
        spec, torch, example = self.spec, sys.modules.get("torch"), {}
        for features, parse in (context, parser.feature), (lists, parser.feature_list):
            for key, message in features.items():
                if spec is not None and key not in spec:
                    continue
                if key in example:
                    raise _Unreadable(f"{key!r} is in both the context and the feature lists")
                value = parse(message)
                if spec is not None and (wanted := spec[key]) is not None:
                    try:
                        value = _conformed(value, *wanted)
                    except (ValueError, TypeError) as error:
                        raise _Unreadable(f"{key!r} does not fit {wanted}: {error}") from error
                example[key] = value if torch is None else _as_tensors(torch, value)
        if spec is not None and len(example) < len(spec):
            raise _Unreadable(f"the example lacks {sorted(spec.keys() - example.keys())}")
        return example


class _Unreadable(Exception):
    pass


def _uncompressed(name: str, file: Any) -> Any:
    """TensorFlow writes GZIP and ZLIB under any name. A length with its checksum is neither."""
    head, file = binary.peek(file, 12)
    if _checksum(head[:8]) == head[8:]:
        return file
    head, file = binary.peek(file, 512)
    kind = compression.detect(head) or ("zlib" if compression.is_zlib(head) else None)
    return file if kind in (None, "tar", "zip") else compression.decompressed(name, file, kind)


def _checksum(data: bytes) -> bytes:
    """CRC-32C, rotated and offset as TFRecord has it."""
    crc = _crc32c()(data)
    return ((crc >> 15 | crc << 17) + 0xA282EAD8 & 0xFFFFFFFF).to_bytes(4, "little")


@functools.cache
def _crc32c() -> Callable[[bytes], int]:
    """google-crc32c's where it is installed. Without it, checking takes most of the time."""
    try:
        return importlib.import_module("google_crc32c").value  # type: ignore[no-any-return]
    except ImportError:
        table = list(range(256))
    for _ in range(8):
        table = [entry >> 1 ^ (0x82F63B78 if entry & 1 else 0) for entry in table]

    def crc32c(data: bytes) -> int:
        crc = 0xFFFFFFFF
        for byte in data:
            crc = table[crc & 0xFF ^ byte] ^ crc >> 8
        return crc ^ 0xFFFFFFFF

    return crc32c


def _conformed(value: Any, shape: Sequence[int] | None, dtype: Any) -> Any:
    import numpy

    parts = value if isinstance(value, list) else [value]
    if all(isinstance(part, bytes | list) for part in parts) and (parts or not _is_numeric(dtype)):
        if _is_numeric(dtype):
            raise TypeError("it holds bytes")
        flat = [each for part in parts for each in ([part] if isinstance(part, bytes) else part)]
        return value if shape is None else numpy.array(flat, object).reshape(shape).tolist()
    if shape is None and dtype is None:
        return value
    array = numpy.asarray(value)  # stacks the steps of a sequence
    array = array if shape is None else array.reshape(shape)
    if type(dtype).__module__ == "torch":
        return sys.modules["torch"].from_numpy(array).to(dtype)
    return array if dtype is None else array.astype(dtype)


def _is_numeric(dtype: Any) -> bool:
    return dtype not in (None, bytes, str)


def _as_tensors(torch: Any, value: Any) -> Any:
    if type(value) is list:
        if value and type(value[0]) is bytes:
            return value
        return [_as_tensors(torch, each) for each in value]
    return torch.from_numpy(value) if type(value).__name__ == "ndarray" else value
