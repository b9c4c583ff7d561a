"""What runs when. No other module of `instrument` registers anything as it is imported.

Each list runs from top to bottom. `datapipes.wiring` adds the pipes' own entries after these.
"""

from __future__ import annotations

import atexit
import os
from collections.abc import Callable
from types import ModuleType
from typing import Any

from _native.recording import recorder
from instrument import adapters
from instrument.adapters.dataloader import iterations
from instrument.api import spans
from instrument.base import hooks, locations, teardown, topology, transform_names, urls
from instrument.base.import_hooks import if_loaded, when_imported
from instrument.writing import inheritance, lines, listener, observers, probes, registry


def connect() -> None:
    # What the core calls.
    recorder.connect(
        resolve=registry.resolve,
        failed=registry.warn_of_lost_span,
        key_failed=registry.warn_of_key_error,
        encode_notes=listener.encode_notes,
        end_on=spans.await_future,
        decorate=spans.decorate,
        inspect_loop=adapters.if_installed("loop.inspection", "inspect_loop"),
        inspect_worker=adapters.if_installed("process.state", "inspect_worker"),
        source_line=locations.source_line,
        transform_name=transform_names.in_a_tally,
        without_secrets=urls.without_secrets,
    )

    # As profiles open and close.
    hooks.sessions_changed += [probes.trace_allocations, adapters.follow, lines.follow]
    hooks.section_started += [adapters.if_installed("torch.events", "begin_section")]
    hooks.section_stopping += [
        adapters.if_installed("ray.calls", "finish_section"),
        adapters.if_installed("torch.events", "finish_section"),
        adapters.if_installed("children", "look_for_deaths"),
        adapters.if_installed("dataloader.wrong_data", "before_profile_ends"),
        if_loaded("instrument.adapters.loop.stalls", "before_profile_ends"),
        lines.store,
    ]
    hooks.probe_makers += [
        adapters.if_installed("torch.events", "probe_for"),
        adapters.if_installed("torch.marks", "probe_for"),
    ]

    # As other libraries are imported, whether or not anything records.
    when_imported("multiprocessing.process", inheritance.send_to_spawned_children)
    when_imported("torch.utils.data", iterations.watch)
    when_imported("torch._dynamo", _introduce_to_compiler)
    when_imported("torchdata.stateful_dataloader", iterations.watch_stateful)

    # As a DataLoader's epoch begins.
    hooks.epoch_starting += [adapters.if_installed("dataloader.sampling", "before_epoch")]
    hooks.iteration_starting += [adapters.if_installed("dataloader.obstacles", "before_epoch")]
    hooks.iteration_starting += [adapters.if_installed("dataloader.wrong_data", "before_epoch")]
    hooks.iteration_started += [adapters.if_installed("dataloader.wrong_data", "after_start")]
    hooks.iterator_made += [adapters.if_installed("dataloader.consumer", "time_its_class")]
    hooks.worker_opened_dataset += [adapters.if_installed("dataloader.startup", "dataset_opened")]

    # As child processes start.
    hooks.workers_starting += [adapters.if_installed("dataloader.consumer", "collect_garbage")]
    hooks.joined_parent += [registry.catch_up, if_loaded("instrument.autostart", "yield_to_parent")]
    os.register_at_fork(before=inheritance.expect_child)
    os.register_at_fork(
        before=if_loaded("instrument.writing.watching", "pause"),
        after_in_parent=if_loaded("instrument.writing.watching", "resume"),
    )
    in_a_forked_child: list[Callable[[], Any]] = [
        observers.reseed,
        topology.after_fork,
        inheritance.after_fork,
        registry.after_fork,
        if_loaded("instrument.writing.watching", "after_fork"),
        if_loaded("instrument.base.after_exit", "after_fork"),
        if_loaded("instrument.adapters.loop.inspection", "stop_tracing"),
        adapters.if_installed("process.state", "after_fork"),
        if_loaded("instrument.adapters.stages", "after_fork"),
        if_loaded("instrument.adapters.torch.events", "after_fork"),
        if_loaded("instrument.adapters.ray.collecting", "after_fork"),
    ]
    for handler in in_a_forked_child:
        os.register_at_fork(after_in_child=handler)

    # At exit. Under PIPESPAN_DIR, `autostart.start` puts the report before this.
    atexit.register(registry.stop_all)
    atexit.register(teardown.ignore_emptied_modules)


def _introduce_to_compiler(dynamo: ModuleType) -> None:
    from instrument.adapters.torch.compiler import introduce

    introduce(dynamo)
