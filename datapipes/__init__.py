"""Composable data loading, in which every item of every stage is a span.

>>> list(IterableWrapper(range(2)).mux(IterableWrapper(range(4, 6))).batch(2))
[[0, 4], [1, 5]]

Where an iterable and a map-style pipe share a name, the one here is the iterable one.
"""

from datapipes import iter, map, wiring  # noqa: F401
from datapipes.bases.classes import DataChunk, IterDataPipe, MapDataPipe, functional_datapipe
from datapipes.core import catalogue

_modules = {
    **catalogue.modules_by_name(catalogue.MAP_STYLE),
    **catalogue.modules_by_name(catalogue.ITERABLE),
    "StreamWrapper": "datapipes.core.streams",
    "ResumeError": "datapipes.resuming.demand",
    "accepting": "datapipes.resuming.accepting",
    "JobState": "datapipes.loaders.gathering",
    "merge_states": "datapipes.loaders.gathering",
    "ShardingError": "datapipes.epoch.value",
    "set_data_parallel": "datapipes.epoch.jobs",
    "DataLoader": "datapipes.loading.loader",
    "get_worker_info": "datapipes.loading.loader",
    **dict.fromkeys(
        ("find_dps", "list_dps", "remove_dp", "replace_dp", "traverse_dps"),
        "datapipes.loaders.rewiring",
    ),
}
__getattr__, __dir__ = catalogue.on_first_use(__name__, _modules)
# Without the packages `iter` and `map`, which `import *` would put in place of the builtins.
__all__ = ["DataChunk", "IterDataPipe", "MapDataPipe", "functional_datapipe", "set_data_parallel"]
# The loader would import torch, and take the place of torch's.
__all__ += [name for name in _modules if name[0].isupper() and name != "DataLoader"]

wiring.connect()
