"""Ray's tasks and actor methods: each call takes the caller's profiles and span along with it."""

from __future__ import annotations

import copy
import inspect
import pickle
import uuid
from collections.abc import Callable
from types import ModuleType
from typing import Any

from ray._common.signature import validate_args
from ray._private.client_mode_hook import client_mode_should_convert
from ray._private.worker import global_worker

from _native.recording import ambient, recorder
from instrument.adapters.patches import Patches, require
from instrument.adapters.ray import collecting, entry
from instrument.adapters.ray.worker import TaskCall
from instrument.base import locations
from instrument.base.warning import describe, warn_once
from instrument.base.weak_maps import WeakMap
from instrument.writing import registry

Method = Callable[..., Any]

_ANY_ARGUMENTS = list(inspect.signature(lambda *args, **kwargs: None).parameters.values())
_EXPORTED = (
    *("_function", "_function_signature", "_function_descriptor", "_pickled_function"),
    "_last_export_cluster_and_job",
)
_recorded_copies: WeakMap[Any, tuple[bytes, Any]] = WeakMap()


def install(ray: ModuleType, patches: Patches) -> None:
    require(
        ray.remote_function.RemoteFunction, "_function_name", "_is_cross_language", "_decorator"
    )
    require(ray.remote_function.RemoteFunction, "_uuid", *_EXPORTED)
    require(ray.actor.ActorHandle, "_ray_method_signatures", "_ray_is_cross_language")
    require(ray.actor.ActorHandle, "_ray_actor_creation_function_descriptor")
    patches.wrap(ray.remote_function.RemoteFunction, "_remote", _submit_task)
    patches.wrap(ray.actor.ActorHandle, "_actor_method_call", _submit_method)
    patches.wrap(ray._private.worker, "disconnect", _disconnect)
    patches.on_undo(collecting.finish_all)


finish_section = collecting.finish


class _Becomes:
    """Is unpickled as `function(*args)`."""

    def __init__(self, function: Method, *args: Any) -> None:
        self.recipe = function, args

    def __reduce__(self) -> tuple[Any, ...]:
        return self.recipe


def _call(name: str, signature: Any, args: Any, kwargs: Any) -> tuple[Any, ...] | None:
    """None for a call that is to go as it is."""
    here = ambient.get()
    if not here.enabled or global_worker.load_code_from_local:
        return None
    try:
        validate_args(signature, args or (), kwargs or {})
    except TypeError:  # Ray will say so itself
        return None
    try:
        profiles = [
            (collecting.address_of(session), session.options._asdict())
            for session in registry.covering(here.carried)
        ]
    except Exception as error:
        warn_once("ray call", f"a Ray task is not profiled: {describe(error)}")
        return None
    call = TaskCall(name, recorder.current_span_id(), here.tags_as_json, profiles)
    return tuple(call) if profiles else None


def _is_rays_own(module: str, name: str) -> bool:
    """Ray's libraries run many tasks to keep house. Only Ray Data's maps run the user's code."""
    is_map = module.startswith("ray.data.") and name in ("_map_task", "submit")
    return name.startswith("__ray") or (module.startswith("ray.") and not is_map)


def _submit_task(
    original: Method, task: Any, args: Any = None, kwargs: Any = None, *rest: Any, **options: Any
) -> Any:
    module, _, name = task._function_name.rpartition(".")
    if (
        task._is_cross_language
        or task._decorator is not None
        or client_mode_should_convert()
        or _is_rays_own(module, name)
    ):
        return original(task, args, kwargs, *rest, **options)
    _export(original, task)
    operator = options.get("name") if module.startswith("ray.data.") else None
    name = operator or locations.name_of(task._function)
    if (call := _call(name, task._function_signature, args, kwargs)) is not None:
        task, kwargs = _twin_of(task), {**(kwargs or {}), entry.CALL: call}
    return original(task, args, kwargs, *rest, **options)


def _export(submit: Method, task: Any) -> None:
    """Do what a first call does short of running it, so that globals are captured as early."""
    if global_worker.connected and (
        task._last_export_cluster_and_job == global_worker.current_cluster_and_job
    ):
        return
    idle = copy.copy(task)
    idle._decorator = lambda invocation: lambda args, kwargs: None
    submit(idle)
    vars(task).update({name: getattr(idle, name) for name in _EXPORTED})


def _twin_of(task: Any) -> Any:
    """A remote function with the same name and options, which also takes our keyword."""
    pickled, copied = _recorded_copies.get(task, (None, None))
    if pickled is not task._pickled_function:
        copied = copy.copy(task)
        del copied.remote  # it leads back to `task`, which would then never be freed
        copied._function = entry.as_task(_Becomes(pickle.loads, task._pickled_function))
        for name in ("__module__", "__name__", "__qualname__"):
            setattr(copied._function, name, getattr(task._function, name, ""))
        copied._function_signature = copied._last_export_cluster_and_job = None
        copied._uuid = uuid.uuid4()
        _recorded_copies[task] = task._pickled_function, copied
    return copied


class _LenientHandle:
    """An actor's handle, but one whose method takes our keyword."""

    def __init__(self, handle: Any, method: str) -> None:
        self._handle, self._ray_method_signatures = handle, {method: _ANY_ARGUMENTS}

    def __getattr__(self, name: str) -> Any:
        return getattr(self._handle, name)


def _submit_method(
    original: Method, handle: Any, method: str, args: Any = None, kwargs: Any = None, **options: Any
) -> Any:
    actor = handle._ray_actor_creation_function_descriptor
    if not handle._ray_is_cross_language and not _is_rays_own(actor.module_name, method):
        name = f"{actor.class_name.rpartition('<locals>.')[2]}.{method}"
        if (call := _call(name, handle._ray_method_signatures[method], args, kwargs)) is not None:
            handle = _LenientHandle(handle, method)
            kwargs = {**(kwargs or {}), entry.CALL: _Becomes(entry.arrive, method, call)}
    return original(handle, method, args, kwargs, **options)


def _disconnect(original: Method, *args: Any, **kwargs: Any) -> Any:
    collecting.finish_all()
    return original(*args, **kwargs)
