"""Who ran a span. A pid alone does not say: hosts and containers repeat them."""

from __future__ import annotations

from typing import NamedTuple

import pyarrow as pa

from export.numbering import Numbering, distinct


class ProcessId(NamedTuple):
    host: str
    rank: int | None
    worker: int | None
    pid: int

    def order(self) -> tuple[int, str, int, int]:
        rank, worker = (-1 if number is None else number for number in (self.rank, self.worker))
        return rank, self.host or "", worker, self.pid

    def __str__(self) -> str:
        """
        >>> print(ProcessId("node-7", 3, 0, 4242))
        rank 3 worker 0 (node-7, pid 4242)
        """
        parts = (("rank", self.rank), ("worker", self.worker))
        role = " ".join(f"{name} {number}" for name, number in parts if number is not None)
        return f"{role} ({self.host}, pid {self.pid})" if role else f"{self.host}, pid {self.pid}"


class Thread(NamedTuple):
    place: ProcessId
    tid: int
    # torch times its operators by another clock, so they need not nest with the thread's spans.
    torch: bool


class Threads(Numbering):
    def __init__(self) -> None:
        super().__init__()
        self._names: dict[int, str] = {}

    def of(self, batch: pa.RecordBatch) -> pa.Array:
        """The number of each span's thread."""
        columns = ("host", "rank", "worker", "pid", "tid", "thread_name", "scope")
        rows, places = distinct(*(batch[name] for name in columns))
        numbers = []
        for host, rank, worker, pid, tid, name, scope in rows:
            number = self.number(Thread(ProcessId(host, rank, worker, pid), tid, scope == "torch"))
            self._names[number] = self._names.get(number) or name  # an open span may lack it
            numbers.append(number)
        return pa.array(numbers, pa.int64()).take(places)

    def name(self, number: int) -> str:
        thread: Thread = self.values[number]
        return (self._names[number] or f"thread {thread.tid}") + " (torch)" * thread.torch
