from array import array
from typing import final

HEADER_SIZE: int

def describe(data: bytes) -> tuple[int, int] | None: ...
def last_time(data: bytes) -> int: ...
def span_ids(data: bytes) -> set[int]: ...

@final
class Links:
    def add_range(self, first_id: int, last_id: int) -> None: ...
    def scan(self, data: bytes) -> None: ...
    def finish(self) -> None: ...
    def step_of(self, root: int) -> int: ...

@final
class Column:
    values: bytearray
    validity: bytearray
    count: int

@final
class Columns:
    rows: int
    capacity: int
    span_id: Column
    parent_id: Column
    site: Column
    start_ns: Column
    duration_ns: Column
    self_ns: Column
    cpu_ns: Column
    outcome: Column
    kind: Column
    item: Column
    step: Column
    thread: Column
    tags: Column
    notes: Column
    key_text: Column
    key_number: Column
    memory_bytes: Column
    link_id: Column
    occupancy: Column
    threads: dict[tuple[int, int, bytes], int]
    tag_texts: dict[bytes, int]
    note_texts: dict[bytes, int]
    key_texts: dict[bytes, int]
    def __init__(self, capacity: int, links: Links) -> None: ...
    def add(self, data: bytes, sites: array[int]) -> None: ...
