"""Runs a function once a module has been imported, without importing it.

wrapt has such hooks, but importing it would add four fifths to the cost of `import datapipes`.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from instrument.base.warning import describe, warn_once

Hook = Callable[[ModuleType], None]
_waiting: dict[str, list[Hook]] = {}


def when_imported(name: str, hook: Hook) -> None:
    """Call `hook(module)` now if `name` is imported, or else as soon as it is."""
    module = sys.modules.get(name)
    if module is not None and not _is_loading(name, module):
        _run(name, hook, module)
        return
    _waiting.setdefault(name, []).append(hook)
    if _Finder not in sys.meta_path:
        sys.meta_path.insert(0, _Finder)


def cancel(name: str, hook: Hook) -> None:
    """Withdraw a hook that has not run yet."""
    if hook in _waiting.get(name, ()):
        _waiting[name].remove(hook)


def if_loaded(name: str, function: str) -> Callable[..., Any]:
    """Calls that function of the module `name`, or does nothing if the module is not imported."""

    def call(*args: Any) -> Any:
        found = getattr(sys.modules.get(name), function, None)  # it may be half imported
        return None if found is None else found(*args)

    return call


def _is_loading(name: str, module: ModuleType) -> bool:
    return name in _waiting and getattr(module.__spec__, "_initializing", False)


def _run(name: str, hook: Hook, module: ModuleType) -> None:
    try:
        hook(module)
    except Exception as error:
        warn_once(("hook", name), f"cannot work with this version of {name}: {describe(error)}")


class _Finder:
    @classmethod
    def find_spec(
        cls, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if not _waiting.get(name):
            return None
        for finder in sys.meta_path[sys.meta_path.index(cls) + 1 :]:
            spec = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
            if spec is not None:
                if spec.loader is not None:
                    spec.loader = _Loader(spec)  # type: ignore[assignment]
                return spec
        return None


class _Loader:
    """Stands in for a module's loader until the module runs."""

    def __init__(self, spec: ModuleSpec) -> None:
        self.spec = spec
        self.loader: Any = spec.loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self.loader, name)

    def exec_module(self, module: ModuleType) -> None:
        self.spec.loader = module.__loader__ = self.loader
        self.loader.exec_module(module)
        for hook in _waiting.pop(self.spec.name, ()):
            _run(self.spec.name, hook, module)
