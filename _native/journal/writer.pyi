from typing import final

from _native.system.descriptors import Descriptor

MAX_NAMES: int
MAX_SITES: int
MAX_DEFINITION_BYTES: int
MAX_KEY_BYTES: int
MAX_TAGS_BYTES: int
MAX_NOTES_BYTES: int
OVERFLOW_KEY: str

@final
class StepCount: ...

@final
class Key: ...

@final
class Site:
    key: str
    def __init__(self, key: str, definition: bytes = b"", is_stage: bool = False) -> None: ...

@final
class Journal:
    tracing: bool
    spans: Descriptor | None
    samples_lines: bool
    overflowed: bool
    def __init__(
        self,
        totals: Descriptor | None,
        spans: Descriptor | None,
        *,
        tracing: bool,
        max_bytes: int,
        info: bytes,
        first_id: int,
        steps: dict[str, StepCount],
        size: int = 0,
    ) -> None: ...
    def set_rank(self, rank: int) -> None: ...
    def snapshot(self) -> bytes: ...
    @property
    def error(self) -> int: ...
