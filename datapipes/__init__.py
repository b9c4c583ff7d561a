"""Composable data loading, in which every item of every stage is a span.

>>> list(IterableWrapper(range(2)).mux(IterableWrapper(range(4, 6))).batch(2))
[[0, 4], [1, 5]]

Where an iterable and a map-style pipe share a name, the one here is the iterable one.
"""

from datapipes import dataloader as _dataloader  # noqa: F401 (it hooks itself in)
from datapipes import iter as iter
from datapipes import map as map
from datapipes.base import DataChunk, MapDataPipe, functional_datapipe
from datapipes.iter import *  # noqa: F403
from datapipes.map import SequenceWrapper
from datapipes.streams import StreamWrapper

__all__ = ["DataChunk", "MapDataPipe", "SequenceWrapper", "StreamWrapper", "functional_datapipe"]
__all__ += iter.__all__
