"""A callback for Lightning, under either of its package names."""

from __future__ import annotations

import sys
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from instrument.integrations.training import Recording


def _callback_class() -> Any:
    """A trainer takes only its own package's callbacks."""
    names = [name for name in ("lightning.pytorch", "pytorch_lightning") if name in sys.modules]
    names = names or ["lightning.pytorch" if find_spec("lightning") else "pytorch_lightning"]
    return type("Callback", tuple(import_module(name).Callback for name in names), {})


class LightningCallback(Recording, _callback_class()):  # type: ignore[misc]
    """Records `fit`, logs the metrics every `log_every_n_steps`, and prints the verdict."""

    _logged_at = -1

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if stage == "fit":
            self._begin()

    def on_train_batch_end(self, trainer: Any, *args: Any, **kwargs: Any) -> None:
        step, every = trainer.global_step, trainer.log_every_n_steps
        if every and step // every > max(0, self._logged_at // every):
            self._log(trainer)

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self._log(trainer)
        self._end(trainer.is_global_zero)
        self._logged_at = -1

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._end(trainer.is_global_zero, gather=False)

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if stage == "fit":  # which may have had nothing to train on
            self._end(trainer.is_global_zero, gather=False)

    def _log(self, trainer: Any) -> None:
        self._logged_at = trainer.global_step
        if trainer.loggers and (metrics := self._metrics()):
            for logger in trainer.loggers:
                logger.log_metrics(metrics, step=trainer.global_step)
