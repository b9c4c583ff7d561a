"""A closer look at a loader's first few fetches."""

from __future__ import annotations

from instrument.stage import Stage


class FirstFetches:
    @classmethod
    def begin(cls, loader: Stage, dataset: object, in_a_worker: bool) -> FirstFetches | None:
        return None

    def before(self, dataset: object) -> None: ...

    def note_samples(self, samples: object) -> None: ...

    def after(self, dataset: object) -> bool:
        return True
