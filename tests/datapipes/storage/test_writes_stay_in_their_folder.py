import io
import os
import tarfile
import zipfile
from pathlib import Path

import pytest

from datapipes import IterableWrapper

WRITERS = {
    "save_to_disk": lambda source, make, fn: make(source).save_to_disk("wb", fn),
    "save_by_fsspec": lambda source, make, fn: make(source).save_by_fsspec("wb", fn),
    "end_caching": lambda source, make, fn: make(
        source.on_disk_cache(lambda _: "out/entry")
    ).end_caching("wb", fn),
}


@pytest.fixture(params=WRITERS)
def write(request, tmp_path, monkeypatch):
    """Works in a folder deep enough that even a write that got out would stay in `tmp_path`."""
    (tmp_path / "deep" / "work" / "out").mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "deep" / "work")

    def write(item, fn, make=lambda names: names.map(lambda name: (name, b"data"))):
        return list(WRITERS[request.param](IterableWrapper([item]), make, fn))

    return write


def into_out(name):
    return os.path.join("out", name)


def archive_with(kind, member):
    if kind == "zip":
        with zipfile.ZipFile("in.zip", "w") as archive:
            archive.writestr(member, "data")
    else:
        with tarfile.open("in.tar", "w") as archive:
            (info := tarfile.TarInfo(member)).size = 4
            archive.addfile(info, io.BytesIO(b"data"))
    return f"in.{kind}"


@pytest.mark.parametrize("fn", [into_out, Path("out").joinpath], ids=["join", "Path"])
@pytest.mark.parametrize("name", ["../x", "a/../../x", "../../x", "{}/x", "{}/deep/./x"])
def test_a_name_cannot_leave_the_folder_it_is_joined_to(write, tmp_path, name, fn):
    with pytest.raises(ValueError, match="leads out of the folder"):
        write(name.format(tmp_path), fn)
    assert not list(tmp_path.rglob("x"))


def test_a_name_cannot_climb_out_of_an_archives_path(write, tmp_path):
    with pytest.raises(ValueError, match="leads out of the folder"):
        write("in.tar/../../x", None)
    assert not list(tmp_path.rglob("x"))


@pytest.mark.parametrize(
    ("name", "fn"),
    [
        ("../x", None),
        ("out/../x", "{}.copy".format),
        ("../data/x", lambda name: f"../cache/{os.path.basename(name)}"),
        ("../x", lambda name: into_out(os.path.basename(name))),
        ("a..b/..x", into_out),
        ("{}/x", None),
        ("{}/x", str),
        ("{}/x", os.path.abspath),
        ("{}/deep/work/out/x", into_out),
    ],
)
def test_the_callers_own_paths_are_followed(write, tmp_path, name, fn):
    (path,) = write(name.format(tmp_path), fn)
    assert Path(path).read_bytes() == b"data"


@pytest.mark.parametrize("kind", ["tar", "zip"])
def test_an_archives_member_cannot_leave(write, tmp_path, kind):
    def extract(member):
        return write(archive_with(kind, member), into_out, members)

    def members(paths):
        return getattr(paths.open_files("b"), f"load_from_{kind}")()

    for member in "../x", "a/../../x":
        with pytest.raises(ValueError, match="/x"):
            extract(member)
    assert not list(tmp_path.rglob("x"))
    assert extract(f"{tmp_path}/x") == [f"out/in.{kind}{tmp_path}/x"]
    assert not (tmp_path / "x").exists()
