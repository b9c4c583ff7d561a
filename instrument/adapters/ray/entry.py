"""The first code of ours that a Ray worker runs.

It is all local functions, which pickle by value and use no global of this module. A worker that
lacks pipespan can therefore still run its task, unrecorded.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

Function = Callable[..., Any]
CALL = "_pipespan_call"  # the keyword under which a task gets its `worker.TaskCall`


def _define(keyword: str) -> tuple[Function, Function, Function]:
    def run(function: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if (call := kwargs.pop(keyword, None)) is not None:
            try:
                from instrument.adapters.ray.worker import recorded
            except Exception as error:
                import warnings

                warnings.warn(f"pipespan: this Ray worker is not profiled: {error}", stacklevel=1)
            else:
                function = recorded(call, function)
        return function(*args, **kwargs)

    def as_task(function: Function) -> Function:
        return lambda *args, **kwargs: run(function, args, kwargs)

    def arrive(method_name: str, call: tuple[Any, ...]) -> tuple[Any, ...]:
        """Runs as an actor unpickles `call`, and readies the method to take it.

        Ray has looked up the method's executor by now, so that is changed in place.
        """
        import inspect

        from ray._private.worker import global_worker

        for info in list(global_worker.function_actor_manager._function_execution_info.values()):
            executor = info.function
            if info.function_name != method_name or not hasattr(executor, "method"):
                continue
            cell = executor.__closure__[executor.__code__.co_freevars.index("method")]
            if cell.cell_contents is executor.method:
                method = as_task(executor.method)
                if inspect.ismethod(executor.method):  # Ray gives a class method no actor
                    unbound = as_task(executor.method.__func__)
                    method = unbound.__get__(executor.method.__self__)
                cell.cell_contents = method
        return call

    def timed(function: Function, name: str, yields: bool) -> Function:
        """`function` with a span for each call. `yields` says that it returns a generator."""
        try:
            from instrument.api.decorating import decorate
        except Exception:
            return function

        def drained(item: Any) -> Any:
            yield from function(item)

        return decorate(name, None, drained if yields else function)  # type: ignore[no-any-return]

    return as_task, arrive, timed


as_task, arrive, timed = _define(CALL)
