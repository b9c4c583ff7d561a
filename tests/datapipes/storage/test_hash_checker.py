import hashlib
import io

import pytest

from datapipes import HashChecker, StreamWrapper

DATA = "é".encode() * 100_000
HASHES = {"a": hashlib.sha256(DATA).hexdigest()}


@pytest.mark.parametrize("data", [DATA, bytearray(DATA), DATA.decode()], ids=type)
def test_data_in_memory_passes_untouched(data):
    ((_, passed),) = HashChecker([("a", data)], {"a": HASHES["a"].upper()})
    assert passed is data


@pytest.mark.parametrize(("rewind", "left"), [(True, DATA), (False, b"")], ids=["rewind", "not"])
def test_a_stream_is_rewound_on_request(rewind, left):
    ((_, stream),) = HashChecker([("a", io.BytesIO(DATA))], HASHES, rewind=rewind)
    assert stream.read() == left


def test_what_cannot_seek_is_copied():
    ((_, stream),) = HashChecker([("a", iter([DATA[:7], DATA[7:]]))], HASHES)
    assert stream.read() == DATA


def test_a_mismatch_shows_both_hashes_and_closes_the_stream():
    stream = StreamWrapper(io.BytesIO(b""))
    found = hashlib.sha256().hexdigest()
    with pytest.raises(RuntimeError, match=f"of a is {found}.* expected {HASHES['a']}"):
        list(HashChecker([("a", stream)], HASHES))
    assert stream.closed


def test_misuse_is_explained():
    with pytest.raises(RuntimeError, match="Unspecified hash for file b"):
        list(HashChecker([("b", DATA)], HASHES))
    with pytest.raises(TypeError, match="open a in binary mode"):
        list(HashChecker([("a", io.StringIO("text"))], HASHES))
    with pytest.raises(ValueError, match="hash_type"):
        HashChecker([], HASHES, "crc")
    with pytest.raises(TypeError, match="hash of a must be a str"):
        HashChecker([], {"a": b"digest"})
