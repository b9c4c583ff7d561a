from typing import TypeVar

from datapipes.methods.catalogue import CatalogueMethods, MapCatalogueMethods
from datapipes.methods.core import CoreMethods, MapCoreMethods
from datapipes.methods.readers import ReaderMethods
from datapipes.methods.storage import MapStorageMethods, StorageMethods

_T_co = TypeVar("_T_co", covariant=True)

class IterMethods(
    CoreMethods[_T_co], CatalogueMethods[_T_co], ReaderMethods[_T_co], StorageMethods[_T_co]
): ...
class MapMethods(MapCoreMethods[_T_co], MapCatalogueMethods[_T_co], MapStorageMethods[_T_co]): ...
