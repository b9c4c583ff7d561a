"""Composable data loading, in which every item of every stage is a span.

>>> list(IterableWrapper(range(2)).mux(IterableWrapper(range(4, 6))).batch(2))
[[0, 4], [1, 5]]

Where an iterable and a map-style pipe share a name, the one here is the iterable one.
"""

from typing import TYPE_CHECKING

from datapipes import dataloader as _dataloader  # noqa: F401 (it hooks itself in)
from datapipes.base import DataChunk as DataChunk
from datapipes.base import MapDataPipe as MapDataPipe
from datapipes.base import functional_datapipe as functional_datapipe
from datapipes.iter import *  # noqa: F403
from datapipes.map import IterToMapConverter as IterToMapConverter
from datapipes.map import SequenceWrapper as SequenceWrapper
from datapipes.streams import StreamWrapper as StreamWrapper

# Without the packages `iter` and `map`, which `import *` would put in place of the builtins.
if not TYPE_CHECKING:
    __all__ = [name for name in dir() if name[0].isupper() and name != "TYPE_CHECKING"]
    __all__ += ["functional_datapipe"]
