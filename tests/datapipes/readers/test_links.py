"""Links in archives and among folders."""

import io
import stat
import tarfile
import zipfile
from itertools import islice

import pytest
from cases_readers import Unseekable, source, written

from datapipes import FileFormatError, FileLister
from datapipes.readers import members, tar_reading

# Bytes are a file's content, and text is a link's target. `=` makes it a hard link.
LINKED = {
    "ahead": "d/b",
    "./d/a": b"A" * 200,
    "d/b": b"B",
    "d/near": "a",
    "folder": "d",
    "e/through": "../folder/near",
    "last": b"C",
}
CONTENTS = [b"B", b"A" * 200, b"B", b"A" * 200, b"A" * 200, b"C"]
KINDS = ["tar", "tar.gz", "zip"]


def archive_of(kind, entries):
    file = io.BytesIO()
    if kind == "zip":
        with zipfile.ZipFile(file, "w") as archive:
            for name, value in entries.items():
                header = zipfile.ZipInfo(name)
                header.external_attr = (stat.S_IFLNK if type(value) is str else stat.S_IFREG) << 16
                archive.writestr(header, value)
        return file.getvalue()
    with tarfile.open(fileobj=file, mode=f"w:{kind[4:]}") as archive:
        for name, value in entries.items():
            header = tarfile.TarInfo(name)
            if type(value) is str:
                header.type = tarfile.LNKTYPE if value[0] == "=" else tarfile.SYMTYPE
                header.linkname, value = value.removeprefix("="), b""
            header.size = len(value)
            archive.addfile(header, io.BytesIO(value))
    return file.getvalue()


def unpacked(kind, pipe):
    return pipe.load_from_zip() if kind == "zip" else pipe.load_from_tar()


def loaded(kind, entries, stream=io.BytesIO):
    return unpacked(kind, source("x", archive_of(kind, entries), stream))


def contents(pipe):
    return [data for _, data in pipe.read_from_stream()]


@pytest.mark.parametrize("small", [100, 1000])
@pytest.mark.parametrize("kind", KINDS)
def test_a_link_has_its_targets_content(kind, small, monkeypatch):
    monkeypatch.setattr(members, "SMALL", small)
    monkeypatch.setattr(tar_reading, "_SMALL_IF_COMPRESSED", small)
    assert contents(loaded(kind, LINKED)) == CONTENTS
    later = list(loaded(kind, LINKED))
    assert [stream.read() for _, stream in reversed(later)] == CONTENTS[::-1]
    assert [name for name, _ in later][3:5] == ["x/d/near", "x/e/through"]


@pytest.mark.parametrize("kind", ["tar", "tar.gz"])
def test_a_hard_link_means_the_file_that_came_before_it(kind):
    joined = b"".join(archive_of(kind, {"a": data, "b": "=a", "c": "b"}) for data in (b"1", b"2"))
    found = contents(source("x", joined).load_from_tar())
    assert found[:2] == [b"1", b"1"] and found[3:] == [b"2"] * 3


@pytest.mark.parametrize("target", ["missing", "../a", "/a", "link"])
@pytest.mark.parametrize("kind", KINDS)
def test_a_link_to_nothing_fails_when_read_and_can_be_left_out(kind, target):
    entries = {"a": b"1", "link": target}
    with pytest.raises(FileFormatError, match=f"member 'link': it is a link to '{target}'.*filter"):
        contents(loaded(kind, entries))
    assert contents(loaded(kind, entries).filter(lambda pair: pair[0] == "x/a")) == [b"1"]


def test_a_link_in_a_stream_that_cannot_seek_names_the_fix():
    with pytest.raises(FileFormatError, match=r"cannot seek.*--hard-dereference"):
        contents(loaded("tar", {"a": b"1", "b": "=a"}, Unseekable))


def test_links_do_not_make_a_compressed_archive_start_again_each():
    class Counting(io.BytesIO):
        def read(self, size=-1):
            counted.append(len(data := super().read(size)))
            return data

    entries = {"a": b"1", "filler": bytes(1 << 20)}
    for number in range(20):
        entries |= {f"link{number}": "=a", f"filler{number}": bytes(1 << 17)}
    counted = []
    assert contents(loaded("tar.gz", entries, Counting)).count(b"1") == 21
    assert sum(counted) < 8 * len(archive_of("tar.gz", entries))


@pytest.mark.parametrize("kind", KINDS)
def test_an_archive_with_links_resumes_anywhere(kind, tmp_path):
    files = written(tmp_path, {"x": archive_of(kind, LINKED)})
    pipe = unpacked(kind, files.open_files("b")).read_from_stream()
    for taken in range(len(CONTENTS)):
        first, resumed = iter(pipe), iter(pipe)
        before = list(islice(first, taken))
        resumed.load_state_dict(first.state_dict())
        assert [data for _, data in [*before, *resumed]] == CONTENTS


def test_linked_folders_are_listed_and_no_folder_twice(tmp_path):
    for folder in ("root/real", "far/inner", "far/other", "beside"):
        written(tmp_path / folder, {"file": b""})
    links = {
        "root/a": "far/inner",
        "root/b": "far",
        "root/c": "far/other",
        "root/latest": "root/real",
        "root/real/up": ".",
        "far/other/back": "root",
    }
    for link, target in links.items():
        (tmp_path / link).symlink_to(tmp_path / target)
    found = FileLister(tmp_path / "root", recursive=True)
    expected = ["a/file", "b/other/file", "real/file"]
    assert list(found) == [f"{tmp_path}/root/{name}" for name in expected]
