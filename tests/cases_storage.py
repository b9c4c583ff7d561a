"""A small pipeline that ends in each caching, saving and remote pipe, for the sweep."""

import hashlib
import os
from functools import partial

import file_server

from datapipes import FSSpecFileLister, IterableWrapper


def with_content(number):
    return str(number), b"content"


def pairs(n):
    return IterableWrapper(range(n)).map(with_content)


def path_in(folder, name):
    return os.path.join(folder, str(name))


def filled(folder, n):
    (folder / "files").mkdir(exist_ok=True)
    for number in range(n):
        (folder / "files" / str(number)).write_bytes(b"content")
    return str(folder / "files")


def cached(folder, n):
    missing = IterableWrapper(range(n)).on_disk_cache(partial(path_in, folder))
    return missing, missing.map(with_content).end_caching(same_filepath_fn=True)


def hash_checker(folder, n):
    digest = hashlib.sha256(b"content").hexdigest()
    return pairs(n).check_hash({str(number): digest for number in range(n)})


def urls(template, n):
    return IterableWrapper(range(n)).map(file_server.shared().url(template).format)


def http_reader(folder, n):
    return urls("echo/{}", n).read_from_http(timeout=60)


def fsspec_opener(folder, n):
    paths = IterableWrapper(range(n)).map(partial(path_in, filled(folder, n)))
    return paths.open_files_by_fsspec("rb")


CASES = {
    "EndOnDiskCacheHolder": lambda folder, n: cached(folder, n)[1],
    "FSSpecFileLister": lambda folder, n: FSSpecFileLister(filled(folder, n)),
    "FSSpecFileOpener": fsspec_opener,
    "FSSpecSaver": lambda folder, n: pairs(n).save_by_fsspec("wb", partial(path_in, folder)),
    "GDriveReader": lambda folder, n: urls("attachment/{}", n).read_from_gdrive(timeout=60),
    "OnlineReader": lambda folder, n: urls("echo/{}", n).read_from_remote(timeout=60),
    "HashChecker": hash_checker,
    "HttpReader": http_reader,
    "InMemoryCacheHolder": lambda folder, n: pairs(n).in_memory_cache(size=0.005),
    "OnDiskCacheHolder": lambda folder, n: cached(folder, n)[0],
    "Saver": lambda folder, n: pairs(n).save_to_disk("wb", partial(path_in, folder)),
}
