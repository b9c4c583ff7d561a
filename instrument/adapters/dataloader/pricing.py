"""Times on this machine the steps of which passing a batch and forking consist.

It starts no thread or process, and takes a few milliseconds, once.
"""

from __future__ import annotations

import functools
import hmac
import mmap
import os
import pickle
import socket
import statistics
import time
from collections.abc import Callable
from multiprocessing import connection, reduction

from instrument.reading.evidence import Speeds

ROUNDS = 3
MAPPED_BYTES, PIPED_BYTES, OBJECTS = 256 << 10, 4 << 10, 1000


@functools.cache
def speeds() -> Speeds:
    data, numbers = bytes(MAPPED_BYTES), [each / 3 for each in range(OBJECTS)]
    one, other = connection.Pipe()
    with one, other:
        return Speeds(
            handover_ns=_timed(lambda: _hand_over(data[:64])),
            shared_mb_ns=_timed(lambda: _share(data)) * (1 << 20) // MAPPED_BYTES,
            piped_mb_ns=_timed(lambda: _pipe(one, other, data)) * (1 << 20) // (8 * PIPED_BYTES),
            objects_ns=_timed(lambda: pickle.loads(pickle.dumps(numbers))),
        )


def _timed(work: Callable[[], object]) -> int:
    times = []
    for _ in range(ROUNDS):
        start = time.thread_time_ns()
        work()
        times.append(time.thread_time_ns() - start)
    return round(statistics.median(times))


def _share(data: bytes) -> None:
    with mmap.mmap(-1, len(data)) as memory:  # shared, but no part of /dev/shm, which may be full
        memory.write(data)


def _pipe(one: connection.Connection, other: connection.Connection, data: bytes) -> None:
    for _ in range(8):  # in pieces that no socket's buffer is too small for
        one.send(data[:PIPED_BYTES])
        other.recv()


def _hand_over(data: bytes) -> None:
    """For each tensor the two processes connect, challenge each other and pass a descriptor."""
    _share(data)
    one, other = connection.Pipe()
    with one, other:
        for sender, receiver in [(one, other), (other, one)] * 3:
            sender.send_bytes(hmac.new(data, data, "sha256").digest())
            receiver.recv_bytes()
        with socket.socket(fileno=os.dup(one.fileno())) as out:
            socket.send_fds(out, [b"\1"], [one.fileno()])
        os.close(reduction.recv_handle(other))
