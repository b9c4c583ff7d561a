from datapipes.bases.classes import MapDataPipe
from datapipes.map.converting import IterToMapConverter
from datapipes.map.indexed import Batcher, Concater, Mapper, SequenceWrapper, Zipper
from datapipes.map.shuffling import Shuffler
from datapipes.map.splitting import UnZipper
from datapipes.storage.indexed_cache import InMemoryCacheHolder

__all__ = [
    "Batcher",
    "Concater",
    "InMemoryCacheHolder",
    "IterToMapConverter",
    "MapDataPipe",
    "Mapper",
    "SequenceWrapper",
    "Shuffler",
    "UnZipper",
    "Zipper",
]
