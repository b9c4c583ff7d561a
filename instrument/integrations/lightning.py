"""A callback for Lightning, under either of its package names."""

from __future__ import annotations

import sys
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from instrument.base.warning import left_out
from instrument.integrations.training import Recording


def _callback_class() -> Any:
    """A trainer takes only its own package's callbacks."""
    names = [name for name in ("lightning.pytorch", "pytorch_lightning") if name in sys.modules]
    names = names or ["lightning.pytorch" if find_spec("lightning") else "pytorch_lightning"]
    return type("Callback", tuple(import_module(name).Callback for name in names), {})


def _loggers_step(trainer: Any) -> int | None:
    """The step at which Lightning logs this batch; None while it only accumulates gradients.

    That count is not public. `global_step` is ahead of it, and counts each optimizer.
    """
    try:
        loop = trainer.fit_loop.epoch_loop
        return None if loop._should_accumulate() else int(loop._batches_that_stepped)
    except AttributeError as error:
        left_out("the logging of metrics", error)
        return None


class LightningCallback(Recording, _callback_class()):  # type: ignore[misc]
    """Records `fit`, logs the metrics every `log_every_n_steps`, and prints the verdict."""

    _unlogged_step: int | None = None

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if stage == "fit":
            self._unlogged_step = None
            is_new = "lightning.pytorch" in sys.modules
            self._logger = "lightning.pytorch" if is_new else "pytorch_lightning"
            self._begin()

    def on_train_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        self._epoch_begins()

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        self._training_goes_on()

    def on_train_batch_end(self, trainer: Any, *args: Any, **kwargs: Any) -> None:
        self._stepped()
        if (step := _loggers_step(trainer)) is not None:
            self._unlogged_step, every = step, trainer.log_every_n_steps
            if every and (step + 1) % every == 0:
                self._log(trainer)

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        self._log(trainer)
        self._end(trainer.is_global_zero)

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._end(trainer.is_global_zero, gather=False)

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if stage == "fit":  # which may have had nothing to train on
            self._end(trainer.is_global_zero, gather=False)

    def _log(self, trainer: Any) -> None:
        step, self._unlogged_step = self._unlogged_step, None
        if step is not None and trainer.loggers and (metrics := self._metrics()):
            for logger in trainer.loggers:
                logger.log_metrics(metrics, step=step)
