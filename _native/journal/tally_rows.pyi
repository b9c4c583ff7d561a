from collections.abc import Iterable

from _native.journal.writer import Journal

def add_to_process(journal: Journal, name: str, numbers: Iterable[int]) -> None: ...
