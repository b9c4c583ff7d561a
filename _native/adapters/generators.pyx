"""Lets a running generator change its class, as any Python object may.

It is often held only by a `for` statement, where nothing else could be put in its place.
"""

from cpython.object cimport Py_TPFLAGS_BASETYPE, PyObject, PyTypeObject, Py_TYPE
from cpython.ref cimport Py_DECREF, Py_INCREF

from types import GeneratorType


cdef extern from *:
    """
    #if PY_VERSION_HEX < 0x030B0000
    #define PyFrame_GetGenerator(frame) Py_XNewRef((frame)->f_gen)
    #include <frameobject.h>
    #endif
    """
    ctypedef struct PyFrameObject
    PyObject* PyFrame_GetGenerator(PyFrameObject* frame)
    void Py_SET_TYPE(object value, PyTypeObject* kind)


def subclass(dict methods not None):
    """A class of generators with these methods, and with the same layout."""
    cdef PyTypeObject* base = <PyTypeObject*>GeneratorType
    cdef unsigned long flags = base.tp_flags
    base.tp_flags |= Py_TPFLAGS_BASETYPE
    try:
        return type("generator", (GeneratorType,), {"__slots__": (), **methods})
    finally:
        base.tp_flags = flags


def set_class(generator, kind):
    if not (issubclass(type(generator), GeneratorType) and issubclass(kind, GeneratorType)):
        raise TypeError("both must be of generators")
    before = <object>Py_TYPE(generator)
    if kind is not GeneratorType:  # an object holds its class, unless that is built in
        Py_INCREF(kind)
    Py_SET_TYPE(generator, <PyTypeObject*>kind)
    if before is not GeneratorType:
        Py_DECREF(before)


def owner_of(frame):
    """The generator that runs in `frame`, if one does."""
    cdef PyObject* found = PyFrame_GetGenerator(<PyFrameObject*>frame)
    if found == NULL:
        return None
    generator = <object>found
    Py_DECREF(generator)
    return generator
