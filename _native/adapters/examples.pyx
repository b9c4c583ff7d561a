"""The per-sample path of the adapters for `datasets` and webdataset."""

from libc.stdint cimport int64_t

from _native.system cimport platform
from _native.stages.running cimport waited

from _native.stages.running import set_key


def numbered(examples):
    """The keys of `datasets` start afresh in each shard, so they name no example."""
    set_key("row", 0, counting=True)
    yield from examples


cdef inline int64_t off_cpu_ns() noexcept:
    return platform.read_clock(platform.CLOCK_MONOTONIC) - platform.read_clock(
        platform.CLOCK_THREAD_CPUTIME_ID
    )


def awaited(examples):
    """For a step that reads its sources on threads. Off the CPU, it waits for them."""
    cdef int64_t before
    try:
        while True:
            before = off_cpu_ns()
            try:
                example = next(examples)
            except StopIteration:
                return
            finally:
                waited(max(0, off_cpu_ns() - before))
            yield example
    finally:
        examples.close()


def webdataset_key(sample):
    key = (<dict>sample).get("__key__") if type(sample) is dict else None
    return key if type(key) is str else None
