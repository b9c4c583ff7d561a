"""Export to and from S3, against moto on loopback."""

import urllib.request

import pyarrow.fs
import pytest
from moto.server import ThreadedMotoServer
from workloads import identity

import export
import instrument
from datapipes import IterableWrapper


@pytest.fixture(scope="module")
def endpoint():
    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    address = "127.0.0.1:{1}".format(*server.get_host_and_port())
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    direct.open(urllib.request.Request(f"http://{address}/runs", method="PUT")).close()
    yield address
    server.stop()


def uri(endpoint, path):
    return f"s3://key:SECRET@{path}?endpoint_override={endpoint}&scheme=http&region=us-east-1"


@pytest.mark.parametrize(("path", "files"), [("runs/one.parquet", 1), ("runs/dataset", 2)])
def test_a_profile_comes_back_whole(endpoint, path, files):
    with instrument.profile() as prof:
        list(IterableWrapper(range(50)).parallel_map(identity, workers=1, kind="process"))
    for _ in range(2):
        written = export.to_parquet(prof, uri(endpoint, path))
    stored = export.read_parquet(written)
    assert stored.report() == prof.report() and len(stored.events()) == len(prof.events())
    filesystem, _ = pyarrow.fs.FileSystem.from_uri(written)
    found = filesystem.get_file_info(pyarrow.fs.FileSelector("runs", recursive=True))
    assert sum(each.is_file and path[5:] in each.path for each in found) == files
    assert (filesystem.get_file_info(path).is_file) == (files == 1)


def test_what_is_missing_is_named_without_the_password(endpoint):
    with pytest.raises(FileNotFoundError, match="runs/none") as reading:
        export.read_parquet(uri(endpoint, "runs/none"))
    with pytest.raises(OSError, match="nowhere") as writing:
        export.to_parquet(instrument.profile(), uri(endpoint, "nowhere/a.parquet"))
    assert "SECRET" not in f"{reading.value}{writing.value}"
