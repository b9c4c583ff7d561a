"""No secret of a URL is stored or shown, and no name drives a terminal."""

import io
import tarfile
import warnings
import zipfile

import made_up
import pytest

import export
import instrument
from datapipes import IterableWrapper
from instrument.base.urls import without_secrets

URL = "https://me:SECRET@example.com/data?signature=SECRET/SECRET"


def tar(**members):
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w") as archive:
        for name, content in members.items():
            header = tarfile.TarInfo(name.replace("_", "."))
            header.size = len(content)
            archive.addfile(header, io.BytesIO(content))
    return file.getvalue()


def zipped():
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        archive.writestr("a.txt", "text")
    return file.getvalue()


def download(content):
    return IterableWrapper([(URL, io.BytesIO(content))], deepcopy=False)


def everything_about(prof, folder):
    export.to_chrome_trace(prof, folder / "trace.json")
    export.to_html(prof, folder / "page.html")
    stored = b"".join(each.read_bytes() for each in folder.rglob("*") if each.is_file())
    return f"{stored}{export.to_arrow(prof).to_pylist()}{prof.report()}{prof.table()}"


READERS = {
    "lines": (b"a\nb\n", lambda pipe: pipe.readlines()),
    "csv": (b"a,b\n1,2\n", lambda pipe: pipe.parse_csv()),
    "json": (b"[1]", lambda pipe: pipe.parse_json_files()),
    "chunks": (b"abc", lambda pipe: pipe.read_from_stream(2)),
    "zip": (zipped(), lambda pipe: pipe.load_from_zip().readlines()),
    "tar": (tar(a_txt=b"1", b_txt=b"2"), lambda pipe: pipe.load_from_tar().webdataset()),
}


@pytest.mark.parametrize("reader", READERS)
def test_keys_lose_a_urls_secrets(reader, tmp_path):
    content, read = READERS[reader]
    with instrument.profile(directory=tmp_path) as prof:
        items = list(read(download(content)).map(str))
    assert items and "SECRET" not in everything_about(prof, tmp_path)
    keys = {event.sample_key for event in prof.events()} - {None}
    assert keys and all("example.com/data?..." in key for key in keys)
    assert reader != "tar" or "https:/example.com/data?.../b" in keys


def test_names_tags_and_arguments_lose_them_too(tmp_path):
    with instrument.profile(directory=tmp_path) as prof, instrument.tags(url=f'"{URL}"'):
        with instrument.record_function(f"get {URL}", URL):
            assert list(IterableWrapper([URL]).named(URL).with_key(str)) == [URL]
        list(instrument.iterate([1], URL))
    assert "SECRET" not in everything_about(prof, tmp_path)


@pytest.mark.parametrize(
    "fail",
    [
        lambda: list(download(b"{").parse_json_files()),
        lambda: list(download(b"no archive").load_from_zip()),
        lambda: list(download(tar(a_json=b"{")).load_from_tar().parse_json_files()),
        lambda: list(download(tar(a=b"")).load_from_tar().webdataset()),
        lambda: list(download(b"\0" * 20).load_from_tfrecord()),
        lambda: export.read_parquet("unknown://me:SECRET@host/a.parquet?token=SECRET"),
        lambda: export.to_parquet(instrument.profile(), "unknown://me:SECRET@host/a.parquet"),
    ],
)
def test_errors_and_warnings_lose_them(fail):
    with warnings.catch_warnings(), pytest.raises((ValueError, UserWarning)) as caught:
        warnings.simplefilter("error")
        fail()
    assert "SECRET" not in str(caught.value)


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("s3://key:se/c@ret@bucket/a", "s3://bucket/a"),
        ("see https://a.b/c#token=1 and ftp://d/e?f", "see https://a.b/c?... and ftp://d/e?..."),
        ("https://a.b:80/me@2x.png#top", None),
        ("/data/what?.jpg", None),
        ("C:/data/what?.jpg", None),
    ],
)
def test_what_is_left_out_of_a_text(text, shown):
    assert without_secrets(text) == (shown or text)


def test_no_repr_has_a_names_control_characters():
    name = "clear\x1b[2J"
    with instrument.profile() as prof, instrument.record_function(name):
        list(IterableWrapper(range(50)).named(name))
    found = made_up.diagnose(made_up.serial(5, cpu=20, label=name))
    ((_, stream),) = IterableWrapper([(name, io.BytesIO(tar(a=b"")))]).load_from_tar()
    shown = [found, found.bottleneck, found.causes, stream, *prof.key_averages(), *prof.events()]
    shown += [prof.diagnose().causes, prof.stages()]
    assert "clear" in repr(found) and "\x1b" not in f"{shown}{prof.key_averages()}{prof}"
    with pytest.raises(ZeroDivisionError) as caught:
        list(IterableWrapper([0]).map(lambda n: 1 / n).named(name))
    assert "\x1b" not in "".join(getattr(caught.value, "__notes__", ()))
