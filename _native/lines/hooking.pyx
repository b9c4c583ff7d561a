"""Sets a thread's trace function, and loses no signal's exception in doing so."""

from cpython.ref cimport Py_INCREF

from _native.system.errors cimport pass_on_interrupt, put_back, take_error
from _native.system.platform cimport owned


cdef extern from "platform.h":
    int ps_set_trace(Py_tracefunc function, PyObject* argument) noexcept
    int Py_AddPendingCall(int (*function)(void*) noexcept, void* argument) noexcept


cdef void set_trace(Py_tracefunc function) noexcept:
    """With no object, so that `sys.gettrace()` stays None."""
    if ps_set_trace(function, NULL) < 0 and (interrupt := take_interrupt()) is not None:
        set_trace(function)
        raise_soon(interrupt)


cdef object take_interrupt():
    """What a signal raised within an audit hook. None if the hook itself refused."""
    error = take_error()
    try:
        pass_on_interrupt(error)
    except BaseException as interrupt:
        return interrupt
    return error if isinstance(error, KeyboardInterrupt) else None


cdef void raise_soon(error) noexcept:
    """On the main thread, where the signal's handler might have run just as well."""
    Py_INCREF(error)
    Py_AddPendingCall(raise_now, <void*>error)


cdef int raise_now(void* error) noexcept:
    put_back(owned(<PyObject*>error))
    return -1
