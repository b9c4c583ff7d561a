"""torchdata's StatefulDataLoader, which has its own copy of torch's iterator with workers."""

from __future__ import annotations

from types import ModuleType

from instrument.adapters.dataloader import pinning, startup
from instrument.adapters.patches import Patches


def install(module: ModuleType, patches: Patches) -> None:
    parallel = module.stateful_dataloader._StatefulMultiProcessingDataLoaderIter
    startup.time_shutdown(parallel, patches)
    pinning.follow_epochs(parallel, patches)
