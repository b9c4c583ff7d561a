"""What a call is, by its frame: a model, a backward pass, an optimizer, or code to look into."""

from __future__ import annotations

import sys
import weakref
from types import CodeType, FrameType
from typing import Any

from _native.lines.steps import Call, Kind
from instrument.adapters.loop import devices
from instrument.base import locations

# Plain integers, as these are combined for every line of a step.
LOADS, FORWARD, BACKWARD = int(Kind.LOADS), int(Kind.FORWARD), int(Kind.BACKWARD)
OPTIMIZER, COLLECTIVE = int(Kind.OPTIMIZER), int(Kind.COLLECTIVE)
MODEL = FORWARD | BACKWARD
WORK = MODEL | OPTIMIZER | COLLECTIVE

GENERATOR, _VARARGS = 0x20, 0x04  # flags of a code
MOST_WRAPPERS = 8
_CLOSED_PACKAGES = ("torch", "jax", "jaxlib", "numpy", "importlib", "logging")
_OPEN_IN_TORCH = ("torch.amp", "torch.optim", "torch.utils._contextlib", "torch.utils.data")

stand_ins: weakref.WeakSet[CodeType] = weakref.WeakSet()  # see `swapping`


def is_ours(code: CodeType) -> bool:
    return locations.is_ours(code.co_filename) or code in stand_ins


def classify(frame: FrameType) -> int:
    code, module = frame.f_code, str(frame.f_globals.get("__name__"))
    name = code.co_name
    if locations.is_ours(code.co_filename):
        return 0 if name == "_module" else Kind.CLOSED  # that one passes a call on: see `signals`
    calls_a_module = module == "torch.nn.modules.module" and name.endswith("_call_impl")
    if (calls_a_module or name == "forward") and is_a_model(_first_argument(frame)):
        return Kind.FORWARD | Kind.CLOSED
    if calls_a_module:  # it may hold a model in some other way
        return 0
    if module == "torch._dynamo.eval_frame" and _runs_compiled_code(code):
        return Kind.FORWARD | Kind.COMPILED | Kind.CLOSED
    if module in ("torch._tensor", "torch.autograd") and name in ("backward", "grad"):
        return Kind.BACKWARD | Kind.CLOSED
    if module == "torch.nn.utils.clip_grad":
        return Kind.OPTIMIZER | Kind.CLOSED
    if module in ("torch.distributed.distributed_c10d", "torch.distributed.c10d_logger"):
        return Kind.COLLECTIVE | Kind.CLOSED
    if module.startswith("torch.optim"):  # open, as a closure may run the model
        return Kind.OPTIMIZER
    is_plumbing = module.partition(".")[0] in _CLOSED_PACKAGES
    is_closed = code in stand_ins or (is_plumbing and not module.startswith(_OPEN_IN_TORCH))
    return Kind.CLOSED if is_closed else 0


def is_a_model(thing: Any) -> bool:
    """A module with no parameters is a transform or a loss."""
    module = getattr(sys.modules.get("torch.nn"), "Module", None)
    if module is None or not issubclass(type(thing), module):
        return False
    parameter = next(module.parameters(thing), None)
    if parameter is not None:
        devices.note_model_on(parameter.device)
    return parameter is not None


def _first_argument(frame: FrameType) -> Any:
    code = frame.f_code
    first = frame.f_locals.get(code.co_varnames[0]) if code.co_varnames else None
    return first if code.co_argcount or not first else first[0]


def _runs_compiled_code(code: CodeType) -> bool:
    """Before torch 2.7 it has the same name as the wrapper that switches compiling off."""
    if code.co_name == "_fn":
        return "on_enter" in code.co_freevars or "_TorchDynamoContext" in name_of(code)
    return code.co_name in ("compile_wrapper", "__call__")


def name_of(code: CodeType) -> str:
    return str(getattr(code, "co_qualname", code.co_name))


def is_plumbing(call: Call) -> bool:
    """It is pipespan's, or a function of a library such as numpy, which is no stage to name."""
    return call.is_leaf or str(call.namespace.get("__name__")).startswith("torch.")


def undecorated(call: Call) -> list[Call]:
    """The call, and those that it only passes its arguments on to."""
    chain = [call]
    while (code := chain[-1].code).co_flags & _VARARGS and code.co_freevars:
        inner = [each for line in chain[-1].lines.values() for each in line.calls.values()]
        if len(inner := [each for each in inner if not is_plumbing(each)]) != 1:
            break
        chain += inner
    return chain


def wrappers_around(frame: FrameType | None) -> tuple[CodeType, ...]:
    """The generators and iterators that lead to `frame`, outermost first."""
    found: list[CodeType] = []
    while frame is not None and len(found) < MOST_WRAPPERS:
        code = frame.f_code
        if is_ours(code):
            pass
        elif code.co_flags & GENERATOR or code.co_name in ("__next__", "next"):
            found.append(code)
        elif frame.f_back is None or frame.f_back.f_code.co_name not in ("__next__", "next"):
            break  # it is not even the `preload` of a prefetcher
        frame = frame.f_back
    return tuple(reversed(found))
