# Lets Python see some items of a pass, and lets the code within it find that pass.
# Part of stage.pyx. An iterator that is not watched pays nothing.

from contextvars import ContextVar

enclosing = ContextVar("enclosing", default=None)
cdef object set_enclosing = enclosing.set, reset_enclosing = enclosing.reset


def watch(StageIterator iterator not None, scope, tap):
    """During each call, `enclosing` is `scope` unless that is None.

    `tap(count, item)` is called after the first item, and returns the count at which to call it
    next, or 0 to end the watch. At the end it is called with the count alone.
    """
    iterator.scope, iterator.tap, iterator.due = scope, tap, 1
    iterator.state = iterator.at_rest = WATCHED


cdef PyObject* watched(StageIterator iterator) noexcept:
    try:
        item = next_watched(iterator)
    except BaseException as error:
        return put_back(error)
    Py_INCREF(item)
    return <PyObject*>item


cdef object next_watched(StageIterator iterator):
    cdef bint was_over = iterator.over
    token = None if iterator.scope is None else set_enclosing(iterator.scope)
    try:
        iterator.state = RESTING
        item = owned(advance(iterator, NULL))
    finally:
        if token is not None:
            reset_enclosing(token)
    if iterator.tap is None or was_over:
        return item
    if item is END:
        iterator.tap(iterator.item)
    elif iterator.item >= iterator.due:
        iterator.due = iterator.tap(iterator.item, item)
        if not iterator.due:
            iterator.scope = iterator.tap = None
            iterator.state = iterator.at_rest = RESTING
    return item
