from cpython.object cimport PyObject


cdef enum CodeKind:
    PROGRAMS = 1  # neither pipespan's, Python's nor an installed package's
    CHAIN = 2  # runs one transform after another
    TRANSFORM = 4  # an object is called, as each of a chain's members is
    COMPILER = 8
    PASSES_ON = 16  # it may well call the program's code, or its frame may outlive the call
    COMPREHENSION = 32


cdef struct Code:
    PyObject* code
    PyObject* file
    int kind


cdef Code* known(PyObject* code) except NULL
