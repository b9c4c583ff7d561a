"""Tells a listener of the calls that a loop makes in each step: of a model, or a backward pass."""

from __future__ import annotations

import contextlib
import functools
import sys
import threading
from collections.abc import Callable
from types import FunctionType, ModuleType
from typing import Any

from _native.stages import running
from instrument.adapters.loop import calls, devices, swapping
from instrument.adapters.loop.calls import BACKWARD, FORWARD
from instrument.adapters.patches import Patches, require
from instrument.base.warning import left_out

# Gets the kind of call, and what was called. Returns whether its loop is known to read a stage.
Listener = Callable[[int, object], bool]
listeners: list[Listener] = []
_for_modules: list[Callable[[], None]] = []


class _Here(threading.local):
    is_in_a_module = False
    is_in_a_known_loop = False


_here = _Here()


def _tell(kind: int, called: object) -> None:
    """A known loop that has taken its next batch is still that loop, which spares most steps."""
    try:
        if running.has_taken_an_item() and kind == BACKWARD and _here.is_in_a_known_loop:
            return
        if not running.is_in_a_stage():
            for listener in listeners:
                _here.is_in_a_known_loop = listener(kind, called)
    except Exception as error:
        left_out("a loop that has no loader", error)
        listeners.clear()


def from_torch(torch: ModuleType, patches: Patches) -> None:
    """A change of code is unseen by torch's compiler, which would notice a hook or a new method."""
    patches.on_undo(swapping.take_over(torch.autograd.backward, _backward))
    _for_modules.append(swapping.take_over(torch.nn.Module.__call__, _module))
    patches.on_undo(stop_hearing_modules)


def stop_hearing_modules() -> None:
    while _for_modules:
        _for_modules.pop()()


def _backward(original: FunctionType, /, *args: Any, **kwargs: Any) -> Any:
    _tell(BACKWARD, None)
    return original(*args, **kwargs)


def _module(original: FunctionType, module: Any, /, *args: Any, **kwargs: Any) -> Any:
    if _here.is_in_a_module or not calls.is_a_model(module):
        return original(module, *args, **kwargs)
    _tell(FORWARD, module)
    _here.is_in_a_module = True
    try:
        return original(module, *args, **kwargs)
    finally:
        _here.is_in_a_module = False


def from_compiler(dynamo: ModuleType, patches: Patches) -> None:
    """Once it compiles, modules are left alone, and the compiled function is heard instead."""

    def starting(*_: object) -> None:
        stop_hearing_modules()
        if not listeners or running.is_in_a_stage():
            return
        frame: Any = sys._getframe()
        outermost = None
        while (frame := frame.f_back) is not None:
            is_its_own = frame.f_globals.get("__name__") == "torch._dynamo.eval_frame"
            if is_its_own and frame.f_code.co_name in ("compile_wrapper", "_fn"):
                outermost = frame if calls.classify(frame) & FORWARD else outermost
        if outermost is not None and outermost.f_code not in calls.stand_ins:
            for function in swapping.functions_of(outermost.f_code, {}):
                patches.on_undo(swapping.take_over(function, _compiled))

    def remove() -> None:
        with contextlib.suppress(ValueError):  # `torch.compiler.reset` has
            dynamo.callback_handler.remove_start_callback(starting)

    require(dynamo, "callback_handler")
    dynamo.callback_handler.register_start_callback(starting)
    patches.on_undo(remove)


def _compiled(original: FunctionType, /, *args: Any, **kwargs: Any) -> Any:
    _tell(FORWARD, original)
    return original(*args, **kwargs)


def from_jax(api: ModuleType, patches: Patches) -> None:
    """A compiled function has no Python frame, but JAX calls a hook after it."""
    resets = "_update_debug_special_global", "_update_debug_special_thread_local"
    require(api, "_post_hook_state", *resets)
    state = api._post_hook_state

    def put(hook: Any, in_place_of: Any) -> None:
        """JAX's own hook, which checks for NaNs, stays."""
        if state.get_global() is in_place_of:
            state.set_global(hook)
        if state.get_local() is in_place_of:
            state.set_local(hook)

    def reset(original: FunctionType, /, *args: Any) -> None:
        original(*args)
        put(_after_jit, None)

    put(_after_jit, None)
    patches.on_undo(functools.partial(put, None, _after_jit))
    for name in resets:
        patches.on_undo(swapping.take_over(getattr(api, name), reset))


def _after_jit(function: Any, args: Any, kwargs: Any, result: Any) -> None:
    # `jnp.stack` and its like are compiled too.
    if str(getattr(function, "__module__", "")).startswith("jax.") or running.is_in_a_stage():
        return
    if not listeners:  # another thread has kept the hook
        return
    jax = sys.modules["jax"]
    leaves = jax.tree_util.tree_leaves(result)
    if leaves and isinstance(leaves[0], jax.Array):  # the first is mostly a state, which is kept
        devices.note_result(leaves[0])
    _tell(FORWARD, function)
