"""Whether `torch.compile` is tracing the caller. It cannot follow a call into the core."""

from collections.abc import Callable


def _never() -> bool:
    return False


is_tracing: Callable[[], bool] = _never  # torch's own function, once its compiler is loaded
