"""torch.distributed.rpc: a span on the caller for each call, which lasts until the answer comes."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from _native.recording.span import Span, begin
from _native.system.errors import pass_on_interrupt
from instrument.adapters.patches import Patches, require
from instrument.base import locations
from instrument.base.warning import describe, warn_once


def install(api: ModuleType, patches: Patches) -> None:
    require(api, "_to_worker_info")
    # The public functions look these up at each call, however they were imported themselves.
    patches.wrap(api, "_invoke_rpc", functools.partial(_invoke, api))
    for name in ("builtin", "torchscript", "python_udf"):
        patches.wrap(api, f"_invoke_remote_{name}", functools.partial(_invoke_remote, api))


def _invoke(
    api: ModuleType, original: Callable[..., Any], to: Any, func: Any, mode: Any, *rest: Any
) -> Any:
    span = _begin(api, mode.value, func, to)
    with span:
        return span.end_on(original(to, func, mode, *rest))


def _invoke_remote(
    api: ModuleType, original: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    # The function is pickled by now; `remote` alone still has it.
    caller = sys._getframe(2).f_locals
    span = _begin(api, "remote", caller.get("func"), caller.get("to"))
    with span:
        reference = original(*args, **kwargs)
        try:
            span.end_on(reference._get_future())
        except Exception as error:
            warn_once("rpc remote", f"the span of rpc.remote ends early: {describe(error)}")
        return reference


def _begin(api: ModuleType, mode: str, func: Any, to: Any) -> Span:
    """Named as torch's own profiler names it."""
    torch = sys.modules["torch"]
    try:
        if isinstance(func, torch.jit.ScriptFunction):
            name = func.qualified_name
        else:
            name = torch.jit._builtins._find_builtin(func) or getattr(func, "__qualname__", None)
        route = f"{api.get_worker_info().name} -> {api._to_worker_info(to).name}"
    except Exception as error:  # torch is about to say what is wrong with the call
        pass_on_interrupt(error)
        name, route = None, "?"
    return begin(f"rpc_{mode}#{name or locations.name_of(func)}({route})")
