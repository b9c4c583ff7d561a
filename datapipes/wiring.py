"""What runs when, after the entries of `instrument.wiring`.

Threads of parallel stages are stopped at exit too. `pools.threads.start_thread` registers that
with the first thread, so that it runs before the libraries which those threads use shut down.
"""

import os
import sys
from types import ModuleType

from _native.stages.stage import forget_outermost
from datapipes import epochs
from datapipes.bases.classes import IterDataPipe, MapDataPipe
from datapipes.core import as_datasets, catalogue, former_names
from datapipes.epoch import ranks
from datapipes.loaders import dataloader
from instrument.base import hooks
from instrument.base.import_hooks import if_loaded, when_imported


def connect() -> None:
    IterDataPipe._declare_methods(catalogue.methods_of(catalogue.ITERABLE))
    MapDataPipe._declare_methods(catalogue.methods_of(catalogue.MAP_STYLE))

    sys.meta_path.append(former_names.Finder)

    when_imported("torch.utils.data", dataloader.accept_pipes)
    when_imported("torch.utils.data", as_datasets.adopt_all)
    when_imported("torchdata.stateful_dataloader", _keep_epochs)
    when_imported("accelerate.data_loader", _stand_aside)
    hooks.workers_starting += [
        epochs.tell_workers,
        ranks.tell_workers,
        dataloader.prepare_for_workers,
    ]
    hooks.divides_among_workers += [dataloader.divides_among_workers]
    hooks.workers_resuming += [dataloader.tell_running_workers]
    hooks.epoch_ordered += [epochs.count_in_parent, dataloader.advance_seeds]
    hooks.epoch_starting += [dataloader.begin_in_process]
    hooks.iterator_made += [dataloader.count_steps]
    hooks.worker_epoch_starting += [epochs.count_in_worker, dataloader.begin_in_worker]

    for handler in (
        forget_outermost,
        if_loaded("datapipes.iter.progress", "after_fork"),
        if_loaded("datapipes.storage.locks", "after_fork"),
        if_loaded("datapipes.pools.budget", "after_fork"),
        if_loaded("datapipes.pools.threads", "after_fork"),
    ):
        os.register_at_fork(after_in_child=handler)


def _keep_epochs(module: ModuleType) -> None:
    from datapipes.loaders.stateful import keep_epochs

    keep_epochs(module)


def _stand_aside(module: ModuleType) -> None:
    from datapipes.loaders.accelerate import stand_aside

    stand_aside(module)
