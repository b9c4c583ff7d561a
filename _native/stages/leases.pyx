"""Numbers for live stages that are otherwise alike.

It is compiled because Python drops an exception from a signal that lands in a finalizer.
"""

cimport cython

import _heapq

# Not in the module's dictionary, which may be cleared before the last stage goes.
cdef object heappop = _heapq.heappop, heappush = _heapq.heappush
cdef dict given = {}  # by likeness: how many numbers there are, and those that are free


@cython.final
cdef class Lease:
    """A number is given again once its stage is gone.

    So a pipeline that is rebuilt each epoch keeps its rows, and two side by side get their own.
    """

    cdef readonly Py_ssize_t number
    cdef str likeness
    cdef list state

    def __cinit__(self, str likeness not None):
        self.likeness = likeness
        self.state = given.setdefault(likeness, [0, []])
        if self.state[1]:
            self.number = heappop(self.state[1])
        else:
            self.number, self.state[0] = self.state[0], self.state[0] + 1

    def __del__(self):
        if self.state is not None:
            heappush(self.state[1], self.number)
            if len(self.state[1]) == self.state[0]:
                given.pop(self.likeness, None)
