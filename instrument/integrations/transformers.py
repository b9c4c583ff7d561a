"""A callback for the Hugging Face Trainer."""

from __future__ import annotations

import sys
from typing import Any

import transformers

from instrument.integrations.training import Recording


class TrainerCallback(Recording, transformers.TrainerCallback):  # type: ignore[misc]
    """Records `train`, adds the metrics to each of its logs, and prints the verdict."""

    _logger = "transformers"

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        # The loggers are callbacks too, and by default come first. Only the caller has the list.
        callbacks = getattr(sys._getframe(1).f_locals.get("self"), "callbacks", None)
        if type(callbacks) is list and self in callbacks:
            callbacks.insert(0, callbacks.pop(callbacks.index(self)))
        self._begin()

    def on_epoch_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._epoch_begins()

    def on_evaluate(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._training_goes_on()

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._stepped()

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **kwargs: Any) -> None:
        if logs is not None and ("loss" in logs or "train_loss" in logs):
            metrics = self._metrics()
            if state.log_history:  # it has a copy of `logs`
                state.log_history[-1].update(metrics)
            if "loss" in logs:  # the last one is also what `train` returns
                logs.update(metrics)

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        self._end(state.is_world_process_zero)
