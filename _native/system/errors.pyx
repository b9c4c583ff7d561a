"""The user's exception on its way through a stage: set aside, given a note, and put back."""

from cpython.exc cimport PyErr_Fetch, PyErr_NormalizeException, PyErr_Restore
from cpython.ref cimport Py_INCREF, Py_XDECREF

from _native.system.platform cimport owned

import _signal
from types import FunctionType, MethodType


cdef extern from "Python.h":
    int CO_VARARGS
    void* PyEval_GetFrame()
    int PyException_SetTraceback(PyObject* error, PyObject* traceback)
    PyObject* PyException_GetTraceback(object error)
    bytes PyUnicode_AsUnicodeEscapeString(str text)
    str PyUnicode_FromFormat(const char* format, ...)


NOTE_PREFIX = "pipespan: raised in stage "


cdef object take_error():
    """Take the pending exception, with its traceback."""
    cdef PyObject* kind = NULL
    cdef PyObject* error = NULL
    cdef PyObject* traceback = NULL
    PyErr_Fetch(&kind, &error, &traceback)
    if kind == NULL:
        return None
    PyErr_NormalizeException(&kind, &error, &traceback)
    if traceback != NULL:
        PyException_SetTraceback(error, traceback)
    Py_XDECREF(kind)
    Py_XDECREF(traceback)
    return owned(error)


cdef PyObject* put_back(error) noexcept:
    """Make `error` pending again. Unlike `raise`, this leaves its context and traceback alone."""
    kind = type(error)
    Py_INCREF(kind)
    Py_INCREF(error)
    PyErr_Restore(<PyObject*>kind, <PyObject*>error, PyException_GetTraceback(error))
    return NULL


cpdef int pass_on_interrupt(error) except -1:
    """Raise `error` again if a signal handler raised it: it is the program's, wherever it lands.

    A handler is known by having been given the frame that it interrupted.
    """
    cdef PyObject* found = PyException_GetTraceback(error)
    traceback = None if found == NULL else owned(found)
    while traceback is not None:
        frame, traceback = traceback.tb_frame, traceback.tb_next
        if frame.f_back is not None and not is_running(frame) and is_handler(frame):
            raise error
    return 0


cdef bint is_running(frame) except -1:
    """A running frame's `f_locals` would keep the error that it caught, and so the whole stack."""
    cdef void* innermost = PyEval_GetFrame()
    current = None if innermost == NULL else <object>innermost
    while current is not None and current is not frame:
        current = current.f_back
    return current is not None


cdef bint is_handler(frame) except -1:
    code, variables, given = frame.f_code, frame.f_locals, []
    for name in code.co_varnames[:code.co_argcount + bool(code.co_flags & CO_VARARGS)]:
        value = variables.get(name)
        given += value if type(value) is tuple else [value]
    for index in range(1, len(given)):
        if given[index] is frame.f_back and isinstance(given[index - 1], int):
            return True
    for number in range(1, _signal.NSIG):  # it may have deleted its arguments
        handler = _signal.getsignal(number)
        handler = handler.__func__ if type(handler) is MethodType else handler
        if type(handler) is FunctionType and handler.__code__ is code:
            return True
    return False


cpdef void add_note(error, str name, item) noexcept:
    """Name the innermost stage, recording or not. Before Python 3.11 there are no notes.

    `str`, `repr` and formatting run pending signal handlers, whose errors would be lost here.
    """
    try:
        if isinstance(error, Exception) and not any([
            type(note) is str and note.startswith(NOTE_PREFIX)
            for note in vars(error).get("__notes__", ())
        ]):
            fits = type(item) is int and item.bit_length() < 64
            place = PyUnicode_FromFormat(", item %lld", <long long>item) if fits else ""
            shown = name if name.isprintable() else PyUnicode_AsUnicodeEscapeString(name).decode()
            BaseException.add_note(error, f"{NOTE_PREFIX}{shown}{place}")
    except Exception:  # the user's exception matters more than our note
        pass
