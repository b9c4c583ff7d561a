"""Ray's workers as a `concurrent.futures.Executor`."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from concurrent import futures
from concurrent.futures import Executor, Future, InvalidStateError
from typing import Any, TypeVar

R = TypeVar("R")


class RayExecutor(Executor):
    """Runs each call as a Ray task, for `parallel_map(fn, executor=RayExecutor())`.

    `options` are those of `ray.remote`, such as `num_cpus`. `max_workers`, by default the
    cluster's CPUs, tells `parallel_map` how many items to keep in flight; Ray decides how many
    run at once. Ray is started if it is not running, and `shutdown` leaves it running.
    docs/adapters.md has an example.
    """

    def __init__(self, max_workers: int | None = None, **options: Any) -> None:
        if max_workers is not None and (type(max_workers) is not int or max_workers < 1):
            raise ValueError(f"max_workers must be a positive int or None, not {max_workers!r}")
        if options.get("num_returns", 1) != 1:
            raise ValueError("num_returns must be 1: a future has one result")
        try:
            import ray
        except ImportError as error:
            raise ImportError("RayExecutor needs Ray: pip install 'pipespan[ray]'") from error
        self._ray = ray
        self._task = ray.remote(num_returns=options.pop("num_returns", 1), **options)(ray_task)
        if not ray.is_initialized():
            ray.init()
        self._max_workers = max_workers or max(1, int(ray.cluster_resources().get("CPU", 1)))
        # No lock: Ray settles futures on the thread that its own calls wait for.
        self._pending: set[Future[Any]] = set()
        self._closed = False

    def submit(self, fn: Callable[..., R], /, *args: Any, **kwargs: Any) -> Future[R]:
        if self._closed:
            raise RuntimeError("cannot schedule new futures after shutdown")
        # Inside a tuple, an argument that is an ObjectRef stays one.
        reference = self._task.remote(fn, args, kwargs)
        future: Future[R] = Future()
        self._pending.add(future)
        future.add_done_callback(functools.partial(self._forget, reference))
        reference.future().add_done_callback(functools.partial(self._settle, future))
        return future

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        self._closed = True
        pending = self._pending.copy()
        for future in pending if cancel_futures else ():
            future.cancel()
        if wait:
            futures.wait(pending)

    def _settle(self, future: Future[Any], rays: Future[Any]) -> None:
        with contextlib.suppress(InvalidStateError):  # it was cancelled meanwhile
            if (error := rays.exception()) is None:
                future.set_result(rays.result())
                return
            if isinstance(error, self._ray.exceptions.RayTaskError):
                # The function's own exception, with its traceback there as the cause.
                error.cause.__cause__, error = RuntimeError(str(error)), error.cause
            future.set_exception(error)

    def _forget(self, reference: Any, future: Future[Any]) -> None:
        if future.cancelled():
            future.set_running_or_notify_cancel()
            if self._ray.is_initialized():
                self._ray.cancel(reference)
        self._pending.discard(future)


def ray_task(fn: Callable[..., R], args: tuple[Any, ...], kwargs: dict[str, Any]) -> R:
    return fn(*args, **kwargs)
