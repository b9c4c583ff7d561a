from cpython.object cimport PyObject


cdef extern from "platform.h":
    ctypedef struct PyFrameObject
    ctypedef int (*Py_tracefunc)(PyObject*, PyFrameObject*, int, PyObject*) noexcept
    enum: PyTrace_CALL, PyTrace_EXCEPTION, PyTrace_LINE, PyTrace_RETURN
    void* PyFrame_GetCode(PyFrameObject* frame)
    Py_tracefunc trace_function "ps_trace_function"() noexcept
    Py_tracefunc profile_function "ps_profile_function"() noexcept


cdef void set_trace(Py_tracefunc function) noexcept
cdef object take_interrupt()
cdef void raise_soon(error) noexcept
