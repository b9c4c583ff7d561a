"""Pipes that are read by index."""

from datapipes.base import MapDataPipe
from datapipes.map.indexed import Batcher, Concater, Mapper, SequenceWrapper, Zipper
from datapipes.map.shuffling import Shuffler

__all__ = ["Batcher", "Concater", "MapDataPipe", "Mapper", "SequenceWrapper", "Shuffler", "Zipper"]
