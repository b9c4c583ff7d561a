"""Where a container's members lie in memory. No other thread can resize it during a call."""

from cpython.bytes cimport PyBytes_FromStringAndSize
from libc.stdint cimport uintptr_t


cdef extern from "Python.h":
    """
    #define ps_list_items(list) (((PyListObject *)(list))->ob_item)
    #define ps_dict_keys(dict) (((PyDictObject *)(dict))->ma_keys)
    #define ps_dict_is_split(dict) (((PyDictObject *)(dict))->ma_values != NULL)
    #define ps_set_table(set) (((PySetObject *)(set))->table)
    #define ps_set_bytes(set) ((((PySetObject *)(set))->mask + 1) * sizeof(setentry))
    """
    void* ps_list_items(object)
    void* ps_dict_keys(object)
    bint ps_dict_is_split(object)
    void* ps_set_table(object)
    Py_ssize_t ps_set_bytes(object)


cdef enum:
    KEYS_HEADER = 48  # Python changes this part of a dict's table when the dict is only read


cpdef tuple extent_at(uintptr_t start, Py_ssize_t size, Py_ssize_t edge):
    """The address, the size, and a copy of the first and last `edge` bytes."""
    cdef Py_ssize_t head = min(size, edge), tail = min(size - head, edge)
    first = PyBytes_FromStringAndSize(<char*>start, head)
    return start, size, first, PyBytes_FromStringAndSize(<char*>start + size - tail, tail)


def extent_of(container, Py_ssize_t edge):
    """The same for a list, a set or a dict."""
    cdef Py_ssize_t size
    if isinstance(container, list):
        size = list.__len__(container) * sizeof(void*)
        return extent_at(<uintptr_t>ps_list_items(container), size, edge)
    if isinstance(container, set):
        return extent_at(<uintptr_t>ps_set_table(container), ps_set_bytes(container), edge)
    size = -type(container).__basicsize__ - KEYS_HEADER
    size += dict.__sizeof__(container)
    if size <= 0 or ps_dict_is_split(container):
        return extent_at(0, 0, edge)
    return extent_at(<uintptr_t>ps_dict_keys(container) + KEYS_HEADER, size, edge)
