from _native.journal.writer cimport Site


cdef dict user_sites
cdef Site named_site(str scope, str name)
