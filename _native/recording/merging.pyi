from _native.journal.writer import Journal

LOST_SPANS: str

def absorb(journal: Journal, data: bytes) -> None: ...
