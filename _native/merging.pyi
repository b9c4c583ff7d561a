from _native.journal import Journal

LOST_SPANS: str

def absorb(journal: Journal, data: bytes) -> None: ...
