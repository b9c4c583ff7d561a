from datapipes.storage import indexed_cache as indexed_cache
from datapipes.storage.disk_cache import EndOnDiskCacheHolder, OnDiskCacheHolder
from datapipes.storage.filesystems import FSSpecFileLister, FSSpecFileOpener, FSSpecSaver
from datapipes.storage.gdrive import GDriveReader, OnlineReader
from datapipes.storage.hashing import HashChecker
from datapipes.storage.http import HttpReader
from datapipes.storage.memory_cache import InMemoryCacheHolder
from datapipes.storage.saving import Saver

__all__ = [
    "EndOnDiskCacheHolder",
    "FSSpecFileLister",
    "FSSpecFileOpener",
    "FSSpecSaver",
    "GDriveReader",
    "HashChecker",
    "HttpReader",
    "InMemoryCacheHolder",
    "OnDiskCacheHolder",
    "OnlineReader",
    "Saver",
]
