"""The fsspec pipes against moto on loopback."""

import pytest
import s3fs
from moto.server import ThreadedMotoServer

from datapipes import FSSpecFileLister, IterableWrapper


@pytest.fixture(scope="module")
def options():
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    address = "http://127.0.0.1:{1}".format(*server.get_host_and_port())
    options = {"key": "a", "secret": "b", "endpoint_url": address, "config_kwargs": {"proxies": {}}}
    s3fs.S3FileSystem(**options).mkdir("data")
    yield options
    server.stop()


def put(options, keys):
    from moto.s3.models import s3_backends

    backend = next(iter(next(iter(s3_backends.values())).values()))
    for key in keys:
        backend.put_object("data", key, b"" if key.endswith(("/", "$")) else key.encode())
    s3fs.S3FileSystem(**options).invalidate_cache()


@pytest.mark.parametrize("root", ["s3://data/marked", "s3://data/marked/"])
def test_folder_markers_are_not_files(options, root):
    put(options, ["marked/", "marked/a", "marked/b", "marked/old_$folder$"])
    files = FSSpecFileLister(root, **options).open_files_by_fsspec("rb", **options)
    assert [data for _, data in files.read_from_stream()] == [b"marked/a", b"marked/b"]
    put(options, ["empty/"])
    assert list(FSSpecFileLister(root.replace("marked", "empty"), **options)) == []


def test_a_listing_of_several_pages_is_complete(options):
    put(options, keys := [f"many/{number:04}" for number in range(2050)])
    assert list(FSSpecFileLister("s3://data/many", **options)) == [f"s3://data/{k}" for k in keys]


def test_what_is_saved_is_listed_and_read(options):
    saved = list(IterableWrapper([("s3://data/saved/é.txt", "text")]).save_by_fsspec(**options))
    listed = FSSpecFileLister("s3://data/saved", **options)
    assert list(listed.open_files_by_fsspec(**options).read_from_stream()) == [(saved[0], "text")]
