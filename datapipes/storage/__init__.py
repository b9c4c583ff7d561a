"""Pipes that fetch, cache and save files."""

from datapipes.core import catalogue

_modules = catalogue.modules_by_name(catalogue.ITERABLE, "storage")
__getattr__, __dir__ = catalogue.on_first_use(__name__, _modules)
__all__ = list(_modules)
