from typing import Any

from _native.journal.writer import Journal

def record_finished(
    journal: Journal,
    scope: str,
    name: str,
    start: int,
    duration: int,
    self_ns: int,
    *,
    parent: int = 0,
    tid: int = 0,
    thread_name: str = "",
    step: int = -1,
    notes: dict[str, Any] | None = None,
) -> int: ...
