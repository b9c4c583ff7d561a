"""What the line tracer needs to know of a code object, found out with no Python code."""

from cpython.ref cimport Py_INCREF, Py_XDECREF


cdef extern from "Python.h":
    enum: CO_VARARGS, CO_NESTED, CO_GENERATOR, CO_COROUTINE, CO_ASYNC_GENERATOR


cdef enum:
    PLACES = 1024

cdef Code cache[PLACES]  # owns its objects
cdef tuple foreign = ()


def set_foreign(tuple beginnings not None):
    """How the names of the files begin that are not the program's."""
    global foreign
    if beginnings != foreign:
        foreign = beginnings
        for index in range(<int>PLACES):
            if cache[index].code != NULL:
                cache[index].kind = kind_of(<object>cache[index].code, <object>cache[index].file)


cdef Code* known(PyObject* code) except NULL:
    cdef size_t address = <size_t>code
    cdef Code* place = &cache[(address >> 4 ^ address >> 14) % PLACES]
    cdef Code old = place[0]
    if old.code == code:
        return place
    file = (<object>code).co_filename
    cdef int kind = kind_of(<object>code, str(file))
    Py_INCREF(<object>code)
    place[0] = Code(code, <PyObject*>file, kind)
    Py_XDECREF(old.code)
    return place


cdef int kind_of(code, str file) except -1:
    if "torch/_dynamo/" in file:
        return COMPILER
    cdef int kind = 0
    if not file.startswith(foreign) and (not file.startswith("<") or file.startswith("<ipython")):
        kind = PROGRAMS
    cdef int flags = code.co_flags
    name = code.co_name
    if name in ("<listcomp>", "<setcomp>", "<dictcomp>", "<genexpr>"):
        return kind | COMPREHENSION
    is_decorator = flags & (CO_VARARGS | CO_NESTED) == CO_VARARGS | CO_NESTED
    if is_decorator or flags & (CO_GENERATOR | CO_COROUTINE | CO_ASYNC_GENERATOR):
        kind |= PASSES_ON
    if file.endswith("nn/modules/module.py"):
        return kind | PASSES_ON
    if name not in ("__call__", "forward"):
        return kind
    kind |= PASSES_ON
    if "transforms" in code.co_names or file.endswith("nn/modules/container.py"):
        return kind | CHAIN
    return kind | TRANSFORM
