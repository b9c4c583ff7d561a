"""An error on its way from another thread or process."""

from __future__ import annotations

import pickle
import traceback
from typing import Any


class RemoteTraceback(Exception):
    """The cause of an error raised in another process: its traceback there."""


class Failure:
    """Travels apart from data, so that an exception that is an item stays one."""

    def __init__(self, error: BaseException) -> None:
        self.error = error

    def __reduce__(self) -> tuple[Any, ...]:
        from instrument.base import by_value

        text = "".join(traceback.format_exception(self.error))
        try:
            data = by_value.dumps(self.error)
        except Exception:
            data = b""
        return _remote_failure, (data, text)


def _remote_failure(data: bytes, text: str) -> Failure:
    try:
        error = pickle.loads(data)
    except Exception:
        error = RuntimeError(f"a worker raised an error that cannot be pickled:\n{text}")
    error.__cause__ = RemoteTraceback(f"\n{text}")
    return Failure(error)
