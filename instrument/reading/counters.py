"""The exact sums that the core keeps for each site. `_native/journal/layout.pxd` explains each."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from _native.journal.totals import HISTORY_COUNTERS


class Counters(NamedTuple):
    items: int = 0
    total_ns: int = 0
    self_ns: int = 0
    exhausted: int = 0
    errors: int = 0
    cancelled: int = 0
    inner_ns: int = 0
    first_ns: int = 0
    first_items: int = 0
    measured_ns: int = 0
    off_cpu_ns: int = 0
    blocked_ns: int = 0
    gil_ns: int = 0
    no_core_ns: int = 0
    held_up_ns: int = 0
    memory_bytes: int = 0
    self_memory_bytes: int = 0
    device_ns: int = 0
    steps: int = 0
    wait_ns: int = 0
    first_steps: int = 0
    first_wait_ns: int = 0
    last_wait_ns: int = 0
    loop_ns: int = 0
    loop_wait_ns: int = 0
    loop_blocked_ns: int = 0
    loop_gil_ns: int = 0
    loop_no_core_ns: int = 0
    deliveries: int = 0
    queue_wait_ns: int = 0
    queue_full_ns: int = 0
    occupancy: int = 0
    early_wait_ns: int = 0
    early_calls: int = 0
    process_cpu_ns: int = 0
    process_wall_ns: int = 0
    taker_ns: int = 0
    taker_wait_ns: int = 0
    held_back_ns: int = 0
    worker_starts: int = 0
    init_ns: int = 0
    open_ns: int = 0
    gc_ns: int = 0
    full_gcs: int = 0
    full_gc_ns: int = 0
    overhead_ns: int = 0
    traced_calls: int = 0
    traced_ns: int = 0
    slowed_ns: int = 0
    tracing_ns: int = 0
    loaders: int = 0
    looks: int = 0
    looks_while_main_ran: int = 0
    looks_with_cuda: int = 0
    gpu_checked_ns: int = 0
    gpu_idle_ns: int = 0
    weighed: int = 0
    tensors: int = 0
    tensor_bytes: int = 0
    pickled_bytes: int = 0
    objects: int = 0
    gaps: int = 0
    gaps_ns: int = 0
    wrapper_ns: int = 0
    gaps_with_training: int = 0
    gaps_with_a_module: int = 0

    @classmethod
    def summed(cls, parts: Iterable[Counters]) -> Counters:
        return cls(*map(sum, zip(*parts, strict=True)))

    def less(self, earlier: Counters) -> Counters:
        """The gain since then. The samples stand for the whole run, and stay as they are."""
        count = len(HISTORY_COUNTERS)
        gains = (max(0, now - then) for now, then in zip(self[:count], earlier, strict=False))
        return Counters(*gains, *self[count:])
