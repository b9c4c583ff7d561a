"""Each pipeline is built from both libraries, and run twice in a folder of its own."""

import hashlib
import inspect
import io
import os
import tarfile
from functools import partial
from pathlib import Path

import file_server
import fsspec
import pytest
from oracle import torchdata_iter, torchdata_map

import datapipes
from datapipes import storage

DATA = {"a.txt": b"one\ntwo\n", "b.bin": bytes(range(256)), "c.txt": b""}


def source(lib, items):
    return lib.IterableWrapper(list(items))


def in_folder(folder, name):
    return os.path.join(folder, os.path.basename(name))


def urls(lib, names=DATA):
    server = file_server.shared()
    server.files.update(DATA)
    with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w") as archive:
        for name, data in DATA.items():
            (info := tarfile.TarInfo(name)).size = len(data)
            archive.addfile(info, io.BytesIO(data))
    server.files["all.tar"] = packed.getvalue()
    return source(lib, [server.url(f"files/{name}") for name in names])


def hashes(kind, folder=""):
    return {os.path.join(folder, name): hashlib.new(kind, DATA[name]).hexdigest() for name in DATA}


def local_files():
    os.makedirs("in/folder")
    for name, data in DATA.items():
        Path("in", name).write_bytes(data)
    return [f"in/{name}" for name in DATA]


def downloaded(lib, names=DATA, **options):
    missing = urls(lib, names).on_disk_cache(partial(in_folder, "cache"), **options)
    return missing.read_from_http().end_caching(same_filepath_fn=True)


def extracted(lib):
    missing = downloaded(lib, ["all.tar"]).on_disk_cache("{}.extracted".format)
    members = missing.open_files("b").load_from_tar()
    return members.end_caching(filepath_fn=partial(in_folder, "cache/all.tar.extracted"))


def one_member(lib):
    missing = downloaded(lib, ["all.tar"]).on_disk_cache(lambda _: "cache/a.txt")
    members = missing.open_files("b").load_from_tar().filter(lambda item: "a.txt" in item[0])
    return members.end_caching(same_filepath_fn=True)


PIPELINES = {
    "memory": lambda lib: source(lib, range(5)).in_memory_cache(),
    "memory, sized": lambda lib: source(lib, range(5)).filter(bool).in_memory_cache(size=1),
    "memory, full": lambda lib: source(lib, range(5)).in_memory_cache(size=0),
    "hash": lambda lib: source(lib, DATA.items()).check_hash(hashes("md5"), "md5"),
    "hash, streams": lambda lib: (
        source(lib, local_files()).open_files("b").check_hash(hashes("sha256", "in"))
    ),
    "hash, wrong": lambda lib: source(lib, DATA.items()).check_hash(hashes("md5")),
    "hash, unknown": lambda lib: source(lib, DATA.items()).check_hash({}),
    "save": lambda lib: source(lib, DATA.items()).save_to_disk("b", partial(in_folder, "out")),
    "save, text": lambda lib: source(lib, [(Path("out/a"), "one\r\n")]).save_to_disk(),
    "http": lambda lib: urls(lib).read_from_http(timeout=60, headers={"A": "1"}),
    "http, lines": lambda lib: urls(lib, ["a.txt"]).read_from_http().readlines(),
    "http, 404": lambda lib: urls(lib, ["nothing"]).read_from_http(),
    "http, skip": lambda lib: urls(lib, ["nothing", "a.txt"]).read_from_http(skip_on_error=True),
    "cache": downloaded,
    "cache, hashed": lambda lib: downloaded(lib, hash_dict=hashes("md5", "cache"), hash_type="md5"),
    "cache, checked": lambda lib: downloaded(lib, extra_check_fn=os.path.isfile),
    "cache, text": lambda lib: (
        source(lib, ["out/a"])
        .on_disk_cache(str)
        .map(lambda name: (name, "text"))
        .end_caching("wt", skip_read=True)
    ),
    "cache, extracted": extracted,
    "cache, one member": one_member,
    "open": lambda lib: source(lib, local_files()).open_files_by_fsspec("rb"),
    "open, text": lambda lib: source(lib, local_files()[:1]).open_files_by_fsspec(),
    "save by fsspec": lambda lib: source(lib, DATA.items()).save_by_fsspec("wb", "x{}".format),
}


def attempt(action):
    try:
        return action()
    except Exception as error:
        return type(error)


def plain(item):
    if isinstance(item, tuple) and hasattr(item[1], "read"):
        return item[0], item[1].read()
    return item


def observe(build, lib, folder, monkeypatch):
    folder.mkdir()
    monkeypatch.chdir(folder)
    pipe = build(lib)
    seen = []
    for _ in range(2):
        seen += [attempt(lambda: len(pipe)), attempt(lambda: [plain(item) for item in pipe])]
    files = [p for p in Path().rglob("*") if p.suffix not in (".files", ".torchdata_list")]
    return seen, {path: path.read_bytes() for path in files if path.is_file()}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", PIPELINES)
def test_results_lengths_errors_and_files_agree(name, tmp_path, monkeypatch):
    theirs = observe(PIPELINES[name], torchdata_iter, tmp_path / "theirs", monkeypatch)
    assert observe(PIPELINES[name], datapipes, tmp_path / "ours", monkeypatch) == theirs
    assert isinstance(theirs[0][1], list) != name.endswith(("wrong", "unknown", "404"))


@pytest.mark.parametrize("masks", ["", "*.txt", ["*.bin", "*/a.*"]])
@pytest.mark.parametrize("root", ["in", "in/", "in/a.txt", "file://{}/in", "memory://listing"])
def test_listings_agree(root, masks, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    local_files()
    fsspec.filesystem("memory").pipe({f"/listing/{name}": data for name, data in DATA.items()})
    ours, theirs = (
        list(lib.FSSpecFileLister(root.format(tmp_path), masks))
        for lib in (datapipes, torchdata_iter)
    )
    assert ours == sorted(theirs) != []


def test_the_map_style_cache_agrees():
    ours, theirs = (
        lib.SequenceWrapper({"a": 1, "b": 2}).map(str).in_memory_cache()
        for lib in (datapipes, torchdata_map)
    )
    assert (ours["b"], len(ours), ours.cache) == (theirs["b"], len(theirs), theirs.cache)


@pytest.mark.parametrize("name", storage.__all__)
def test_arguments_and_methods_agree(name):
    def arguments(function):
        return [
            (p.name, p.kind, p.default) for p in inspect.signature(function).parameters.values()
        ]

    ours, theirs = getattr(datapipes, name), getattr(torchdata_iter, name)
    constructor = theirs.__init__ if "__init__" in vars(theirs) else theirs.__new__
    shared = [each for each in arguments(ours.__init__)[1:] if each[0] != "retries"]
    assert shared == arguments(constructor)[1:]
    (method,) = (m for m, f in torchdata_iter.IterDataPipe.functions.items() if f.args[0] is theirs)
    assert datapipes.IterDataPipe.functions[method] is ours
