"""What runs when, after the entries of `instrument.wiring`.

Threads of parallel stages are stopped at exit too. `pools.threads.start_thread` registers that
with the first thread, so that it runs before the libraries which those threads use shut down.
"""

import functools
import os
import sys

from _native.stages.stage import enclosing
from datapipes.bases.classes import IterDataPipe, MapDataPipe
from datapipes.core import as_datasets, catalogue, former_names
from datapipes.loaders import patches
from instrument.base import hooks
from instrument.base.import_hooks import if_loaded, when_imported


def connect() -> None:
    IterDataPipe._declare_methods(catalogue.methods_of(catalogue.ITERABLE))
    MapDataPipe._declare_methods(catalogue.methods_of(catalogue.MAP_STYLE))

    sys.meta_path.append(former_names.Finder)

    when_imported("torch.utils.data", lambda data: data.IterableDataset.register(IterDataPipe))
    when_imported("torch.utils.data", as_datasets.adopt_all)
    for library in patches.PATCHES:
        when_imported(library, functools.partial(patches.apply, library))
    hooks.divides_among_workers += [if_loaded("datapipes.loaders.torch", "divides_among_workers")]

    for handler in (
        functools.partial(enclosing.set, None),
        if_loaded("datapipes.iter.progress", "after_fork"),
        if_loaded("datapipes.storage.locks", "after_fork"),
        if_loaded("datapipes.pools.budget", "after_fork"),
        if_loaded("datapipes.pools.threads", "after_fork"),
    ):
        os.register_at_fork(after_in_child=handler)
