"""What a thread or task hands to the spans begun in it: the recording switch, tags and a parent."""

cimport cython
from cpython.contextvars cimport get_value

from _native.system cimport clock

from contextvars import ContextVar


@cython.final
cdef class Ambient:
    """Immutable, so that tasks and threads can share one."""

    def __cinit__(self):
        self.enabled = True

    cdef Ambient copy(self):
        cdef Ambient new = Ambient()
        new.enabled, new.background, new.carried = self.enabled, self.background, self.carried
        new.tags, new.tags_json = self.tags, self.tags_json
        new.parent_id, new.since = self.parent_id, self.since
        new.parent, new.context = self.parent, self.context
        return new

    def with_enabled(self, bint enabled):
        cdef Ambient new = self.copy()
        new.enabled = enabled
        return new

    def with_tags(self, dict tags, bytes as_json):
        cdef Ambient new = self.copy()
        new.tags, new.tags_json = tags, as_json
        return new

    def elsewhere(self, int64_t parent_id, carried, bint background):
        """The same, for use on another thread from now on."""
        cdef Ambient new = self.copy()
        new.parent_id, new.since, new.parent, new.context = parent_id, clock.now(), None, NULL
        new.carried, new.background = carried, background
        return new

    @property
    def tags_as_json(self):
        return self.tags_json


variable = ContextVar("pipespan.ambient", default=Ambient())


cdef Ambient current():
    return <Ambient>get_value(variable)


def get():
    return current()
