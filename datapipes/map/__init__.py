"""Pipes that are read by index."""

from datapipes.bases.classes import MapDataPipe
from datapipes.core import catalogue

_modules = catalogue.modules_by_name(catalogue.MAP_STYLE)
__getattr__, __dir__ = catalogue.on_first_use(__name__, _modules)
__all__ = ["MapDataPipe"]
__all__ += _modules
