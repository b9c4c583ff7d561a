from pathlib import Path

import pytest
from file_server import serving
from torch.utils.data import DataLoader

from datapipes import IterableWrapper


@pytest.mark.parametrize(
    ("context", "shard_first"), [("fork", True), ("fork", False), ("spawn", False)]
)
def test_each_file_is_fetched_once_and_yielded_once_an_epoch(tmp_path, context, shard_first):
    names = list("abcdefg")
    (tmp_path / "c").write_text("c")
    with serving() as server:
        urls = IterableWrapper([server.url(f"echo/{name}") for name in names])
        urls = urls.sharding_filter() if shard_first else urls
        missing = urls.on_disk_cache(lambda url: tmp_path / url[-1])
        paths = missing.read_from_http().end_caching(same_filepath_fn=True).sharding_filter()
        options = {"num_workers": 2, "multiprocessing_context": context, "persistent_workers": True}
        loader = DataLoader(paths.map(Path.read_text), batch_size=None, **options)
        assert list(loader) == list(loader) == names
    assert sorted(path[-1] for path, _, _ in server.requests) == list("abdefg")
