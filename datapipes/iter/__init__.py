"""Pipes that are iterated, a file for each family."""

from datapipes.bases.classes import IterDataPipe
from datapipes.core import catalogue

_modules = catalogue.modules_by_name(catalogue.ITERABLE)
__getattr__, __dir__ = catalogue.on_first_use(__name__, _modules)
__all__ = ["IterDataPipe"]
__all__ += [name for name in _modules if name[0].isupper()]
