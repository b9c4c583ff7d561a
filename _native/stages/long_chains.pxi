# Keeps a very long chain of stages from overflowing the C stack, as it runs and as it is freed.
# Part of stage.pyx, as it and StageIterator need each other.

from cpython.exc cimport PyErr_SetString


cdef enum:
    STACK_MARGIN = 96 * 1024

cdef list doomed = []
cdef int freeing = 0


cdef void free_later(source) noexcept:
    """For an iterator's `__dealloc__` to call on whatever may hold another iterator.

    Freeing a long chain by recursion would overflow the C stack. CPython's trashcan does not
    prevent that for derived types on 3.13.
    """
    doomed.append(source)


cdef void free_doomed() noexcept:
    global freeing
    if freeing < 32:
        freeing += 1
        while doomed:
            doomed.pop()
        freeing -= 1


cdef bint refuse(StageIterator iterator) noexcept:
    """Raise if the iterator is running already or the C stack is nearly used up."""
    cdef uintptr_t here = platform.stack_address(), low = 0, high = 0
    cdef PyObject* found
    if iterator.state == RUNNING:
        PyErr_SetString(ValueError, "iterator already executing")
        return True
    found = this_thread()
    if found == NULL:
        return False
    if not (<Thread>found).stack_known:
        platform.stack_bounds(&(<Thread>found).stack_low, &(<Thread>found).stack_high)
        (<Thread>found).stack_known = True
    low, high = (<Thread>found).stack_low, (<Thread>found).stack_high
    if not low < here < high:  # unknown, or a coroutine library's own stack
        return False
    low += min(<uintptr_t>STACK_MARGIN, (high - low) // 4)
    if here < low:
        PyErr_SetString(RecursionError, "the pipeline has too many stages for this thread's stack")
        return True
    shared.stack_low, shared.stack_room = low, high - low
    return False
