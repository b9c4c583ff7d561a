"""On clean files, the same pipeline gives the same items and the same `len()` in both."""

import bz2
import gzip
import inspect
import io
import lzma

import numpy
import PIL.Image
import pytest
import torch
from cases_readers import tar_bytes, tfrecord_bytes, written, zip_bytes
from oracle import torchdata_iter
from oracle_tfrecord import messages
from torch.utils.data.datapipes.utils import decoder

import datapipes

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning", "ignore::DeprecationWarning")


def saved(save):
    save(file := io.BytesIO())
    return file.getvalue()


def sequence_example(number):
    message = messages.SequenceExample()
    message.context.feature["ids"].int64_list.value.extend([number, -5, 2**40] * 50)
    message.context.feature["x"].float_list.value.extend([0.1, number, 3, 4])
    message.context.feature["text"].bytes_list.value.extend([b"a", b"\xff" * 200])
    message.context.feature["none"].float_list.SetInParent()
    for step in range(2):
        lists = message.feature_lists.feature_list
        lists["steps"].feature.add().int64_list.value.extend([step, number])
        lists["words"].feature.add().bytes_list.value.extend([b"w"])
    return message.SerializeToString()


PIXELS = numpy.random.default_rng(0).integers(0, 256, (4, 5, 3), "uint8")
PNG = saved(lambda file: PIL.Image.fromarray(PIXELS).save(file, "PNG"))
TEXT = "first\r\n\n  Zoë \nlast".encode()
MEMBERS = [("d.1/0.txt", TEXT), ("d.1/0.seg.png", PNG), ("./1.cls", b"3"), ("2.json", b"[]")]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")
    files = {
        "a.txt": TEXT,
        "empty.txt": b"",
        "a.csv": b'id,text\r\n1,"a, ""b"""\r\n2,"two\r\nlines"\r\n3,\r\n',
        "a.json": b'{"a": [1.5, null]}',
        "a.png": PNG,
        "a.cls": b"7\n",
        "a.tar": tar_bytes(MEMBERS),
        "a.tar.gz": tar_bytes(MEMBERS, "w:gz"),
        "a.zip": zip_bytes([("d.1/", b""), *MEMBERS]),
        "a.txt.gz": gzip.compress(TEXT),
        "a.txt.bz2": bz2.compress(TEXT),
        "a.txt.xz": lzma.compress(TEXT),
        "a.tfrecord": tfrecord_bytes(map(sequence_example, range(3))),
    }
    written(folder, files)
    written(folder / "sub", {"b.txt": b"b"})
    return str(folder)


def plain(value):
    if isinstance(value, torch.Tensor | numpy.ndarray):
        return type(value), value.dtype, value.tolist()
    if isinstance(value, PIL.Image.Image):
        return value.mode, value.tobytes()
    if hasattr(value, "read"):
        return "stream", value.read()
    if isinstance(value, dict):
        return {key: plain(each) for key, each in value.items()}
    if isinstance(value, tuple):
        return tuple(map(plain, value))
    if isinstance(value, list) or "Repeated" in type(value).__name__:
        return list(map(plain, value))
    return value


def outcome(pipe):
    try:
        length = len(pipe)
    except TypeError:
        length = None
    return length, [plain(item) for item in pipe]


SPEC = {"x": ((2, -1), torch.float64), "steps": ((4,), torch.int32), "words": ((2,), None)}
PIPELINES = [
    ("*.txt", "r", lambda p: p),
    ("a.txt", "b", lambda p: p.read_from_stream()),  # theirs loses an empty file
    ("*.txt", "t", lambda p: p.read_from_stream(3)),
    ("*.txt", "r", lambda p: p.readlines()),
    ("*.txt", "r", lambda p: p.readlines(strip_newline=False, skip_lines=1)),
    ("*.txt", "b", lambda p: p.readlines(strip_newline=False, return_path=False)),
    ("*.txt", "b", lambda p: p.readlines(decode=True, encoding="latin-1", skip_lines=2)),
    ("*.csv", "r", lambda p: p.parse_csv()),
    ("*.csv", "b", lambda p: p.parse_csv(skip_lines=1, as_tuple=True, return_path=True)),
    ("*.csv", "b", lambda p: p.parse_csv(delimiter=" ", quotechar="'")),
    ("*.csv", "r", lambda p: p.parse_csv_as_dict(return_path=True)),
    ("*.csv", "b", lambda p: p.parse_csv_as_dict(fieldnames=["a"], restkey="rest")),
    ("*.json", "r", lambda p: p.parse_json_files(parse_float=str)),
    ("*", "b", lambda p: p.routed_decode()),
    ("*.tar*", "b", lambda p: p.load_from_tar(length=8)),
    ("*.tar.gz", "b", lambda p: p.load_from_tar("r:gz").routed_decode().webdataset()),
    ("*.tar*", "b", lambda p: p.decompress().load_from_tar()),
    ("*.zip", "b", lambda p: p.load_from_zip()),
    ("*.bz2", "b", lambda p: p.load_from_bz2(length=1)),
    ("*.xz", "b", lambda p: p.load_from_xz()),
    ("*.txt.*", "b", lambda p: p.decompress()),
    ("*.tar.gz", "b", lambda p: p.extract(file_type="GZIP")),
    ("*.tfrecord", "b", lambda p: p.load_from_tfrecord()),
    ("*.tfrecord", "b", lambda p: p.load_from_tfrecord(SPEC, 3)),
]


@pytest.mark.parametrize(("mask", "mode", "rest"), PIPELINES)
def test_pipelines(folder, mask, mode, rest):
    ours, theirs = (
        outcome(rest(library.FileLister(folder, mask).open_files(mode, length=5)))
        for library in (datapipes, torchdata_iter)
    )
    assert ours == theirs
    assert ours[1]


@pytest.mark.parametrize(
    "options",
    [{}, {"recursive": True, "length": 2}, {"masks": ["b*", "*.csv"], "abspath": True}],
)
def test_listing(folder, monkeypatch, options):
    monkeypatch.chdir(folder)
    roots = [".", "sub/", "a.csv"]
    ours, theirs = (lib.IterableWrapper(roots) for lib in (datapipes, torchdata_iter))
    assert outcome(ours.list_files(**options)) == outcome(theirs.list_files(**options))


@pytest.mark.parametrize("spec", sorted(decoder.imagespecs.keys() - {"torchl", "torchl8"}))
def test_image_specs(spec):
    ours, theirs = (lib.imagehandler(spec)("png", PNG) for lib in (datapipes.readers, decoder))
    assert plain(ours) == plain(theirs)


def test_pt_files_which_torch_takes_for_text_are_loaded():
    data = saved(lambda file: torch.save(torch.ones(2), file))
    assert datapipes.readers.basichandlers("pt", data).tolist() == [1, 1]


def test_grey_tensors_which_torch_fails_to_make_have_one_channel():
    assert datapipes.readers.imagehandler("torchl8")("png", PNG).shape == (1, 4, 5)


@pytest.mark.parametrize("name", sorted({*datapipes.readers.__all__} & {*torchdata_iter.__all__}))
def test_every_argument_is_accepted_in_the_same_position(name):
    def parameters(library):
        cls = getattr(library, "Decompressor" if name == "Extractor" else name)
        return [(p.name, p.kind) for p in inspect.signature(cls.__init__).parameters.values()]

    theirs = parameters(torchdata_iter)
    assert [each for each in parameters(datapipes) if each in theirs] == theirs
