from typing import final

@final
class Lease:
    number: int
    def __init__(self, likeness: str) -> None: ...
