"""A trial of `datapipes.DataLoader` in place of torch's."""

from __future__ import annotations

import multiprocessing
from collections.abc import Iterable
from time import monotonic
from typing import Any

from instrument.tuning.readers import Reader
from instrument.tuning.settings import Setting

_KEPT = ("collate_fn", "worker_init_fn", "pin_memory", "generator", "multiprocessing_context")


class OwnReader(Reader):
    def __init__(
        self, loader: Any, setting: Setting, indices: Iterable[Any], patience: float | None
    ) -> None:
        from datapipes import DataLoader

        self.setting, self.taken, self.began, self.first_batch_s = setting, 0, monotonic(), 0.0
        options = {name: getattr(loader, name) for name in _KEPT}
        options |= setting.options(loader.worker_init_fn) | {"timeout": patience or loader.timeout}
        if loader._auto_collation:
            self._loader = DataLoader(loader.dataset, batch_sampler=indices, **options)
        else:
            self._loader = DataLoader(loader.dataset, None, sampler=indices, **options)
        before = set(multiprocessing.active_children())
        self.iterator = iter(self._loader)
        self._workers = list(set(multiprocessing.active_children()) - before)
        self.opening_s = monotonic() - self.began

    @property
    def workers(self) -> list[Any]:
        """Those that have not left yet."""
        return [each for each in multiprocessing.active_children() if each in self._workers]

    def restart(self) -> None:
        self.iterator = iter(self._loader)
        self.taken, self.began = 0, monotonic()

    def close(self) -> None:
        iterator, self.iterator = self.iterator, None
        if iterator is not None:
            iterator.close()
        self._loader = None

    def abort(self) -> None:
        for each in self.workers:
            each.kill()
        self.close()
