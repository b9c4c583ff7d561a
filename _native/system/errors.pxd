from cpython.object cimport PyObject


cdef object take_error()
cdef PyObject* put_back(error) noexcept
cpdef void add_note(error, str name, item) noexcept
cpdef int pass_on_interrupt(error) except -1
