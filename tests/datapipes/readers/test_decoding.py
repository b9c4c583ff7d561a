"""Decoding runs no code from a file, and loses none of an image's values."""

import io
import os
import pickle
import struct
import zlib

import numpy
import PIL.Image
import pytest

from datapipes import FileFormatError, IterableWrapper
from datapipes.readers import basichandlers, handle_extension, imagehandler

DEPTHS = numpy.array([[0, 300, 3000, 65535]], "uint16")


def decoded(name, data, *handlers):
    [(_, value)] = IterableWrapper([(name, data)]).routed_decode(*handlers)
    return value


class MakesFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


@pytest.mark.parametrize("name", ["a.pickle", "a.PYD"])
def test_a_pickle_is_loaded_only_on_request(name, tmp_path):
    with pytest.raises(FileFormatError, match=r"handle_extension\('pickle pyd', pickle.loads\)"):
        decoded(name, pickle.dumps(MakesFolder(tmp_path / "made")))
    assert not (tmp_path / "made").exists()
    trusting = handle_extension("pickle pyd", pickle.loads)
    assert decoded(name, pickle.dumps({1}), basichandlers, trusting) == {1}


def test_a_pt_file_runs_no_code_whatever_torchs_default(tmp_path, monkeypatch):
    torch = pytest.importorskip("torch")
    monkeypatch.setenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", "1")
    torch.save(MakesFolder(tmp_path / "made"), file := io.BytesIO())
    with pytest.raises(FileFormatError, match="weights_only=False"):
        decoded("a.pt", file.getvalue())
    assert not (tmp_path / "made").exists()


def saved(image, kind):
    image.save(file := io.BytesIO(), kind)
    return file.getvalue()


def test_postscript_under_an_images_name_is_not_run():
    image = PIL.Image.new("RGB", (2, 2))
    with pytest.raises(FileFormatError, match="EPS format"):
        decoded("a.jpg", saved(image, "EPS"))
    assert decoded("a.jpg", saved(image, "GIF")).shape == (3, 2, 2)


@pytest.mark.parametrize("extension", ["png", "pgm"])
def test_grey_images_of_16_bits_keep_their_values(extension):
    pgm = b"P5 4 1 65535 " + DEPTHS.astype(">u2").tobytes()
    data = pgm if extension == "pgm" else saved(PIL.Image.fromarray(DEPTHS), "PNG")

    def values(spec):
        return numpy.asarray(imagehandler(spec)(extension, data))

    assert (numpy.rint(values("l") * 65535) == DEPTHS).all()
    assert (values("torchrgb") == values("l")).all() and values("torchrgb").shape == (3, 1, 4)
    assert values("rgba")[0, :, 3].tolist() == [1] * 4
    assert values("l8").tolist() == values("pill").tolist() == [[0, 1, 12, 255]]


def deep_png(pixel):
    def chunk(data):
        return struct.pack(">I", len(data) - 4) + data + struct.pack(">I", zlib.crc32(data))

    header = b"IHDR" + struct.pack(">IIBBBBB", 1, 1, 16, 2, 0, 0, 0)
    parts = header, b"IDAT" + zlib.compress(b"\0" + pixel), b"IEND"
    return b"\x89PNG\r\n\x1a\n" + b"".join(map(chunk, parts))


@pytest.mark.parametrize("encode", [deep_png, b"P6\n# made\n1 1\n65535\n".__add__])
def test_colour_of_16_bits_is_cut_to_8_only_on_request(encode):
    data = encode(struct.pack(">3H", 0, 257, 65535))
    with pytest.raises(FileFormatError, match="8 bits"):
        decoded("a.png", data)
    assert decoded("a.png", data, imagehandler("rgb8")).tolist() == [[[0, 1, 255]]]


def test_an_empty_file_is_a_sample_too():
    files = IterableWrapper([("1.txt", io.BytesIO()), ("2.txt", io.BytesIO(b"b"))], deepcopy=False)
    assert [sample[".txt"] for sample in files.read_from_stream().webdataset()] == [b"", b"b"]


def test_a_json_null_is_a_value():
    assert decoded("a.JSON", b"null") is None


@pytest.mark.parametrize("dtype", ["int32", "float32"])
def test_an_image_of_32_bits_needs_a_handler(dtype):
    PIL.Image.fromarray(numpy.array([[70_000, -5]], dtype)).save(file := io.BytesIO(), "TIFF")
    with pytest.raises(FileFormatError, match="handler of your own"):
        decoded("a.png", file.getvalue())


@pytest.mark.parametrize("sample", [{"__key__": "a", ".cls": b"1"}, {"__key__": "a"}])
def test_decoding_after_grouping_says_which_comes_first(sample):
    with pytest.raises(TypeError, match=r"before \.webdataset\(\)"):
        list(IterableWrapper([sample]).routed_decode())
