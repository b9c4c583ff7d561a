"""The memory of a `.totals` file: entries that never move, mapped from disk while there is room."""

from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_FromStringAndSize
from cpython.object cimport PyObject
from libc.errno cimport EINTR, ENOSPC, errno
from libc.stdlib cimport free, malloc, realloc
from libc.string cimport memcpy
from posix cimport mman
from posix.unistd cimport pread

from _native.system cimport platform
from _native.system.changes cimport announce
from _native.journal.layout cimport PADDING, padded

import mmap

cdef int64_t PAGE = mmap.PAGESIZE
cdef int READ_WRITE = mman.PROT_READ | mman.PROT_WRITE
cdef int PRIVATE = mman.MAP_PRIVATE | mman.MAP_ANON


cdef extern from "bus_errors.h":
    void catch_bus_errors "ps_catch_bus_errors"(bint (*rescue)(char* address) noexcept) noexcept
    void leave_bus_errors "ps_leave_bus_errors"() noexcept


# Each extent that is mapped from a file. A store to one raises SIGBUS if the file was truncated, or
# if a copy-on-write disk is full: there, blocks that were reserved are not written in place.
cdef struct Mapping:
    Extent extent
    PyObject* arena
    Mapping* older

cdef Mapping* mappings = NULL


cdef void watch_mappings() noexcept:
    """Call it from time to time, as torch's workers and faulthandler install their own handlers."""
    if mappings != NULL:
        catch_bus_errors(rescue)


cdef void* map_file(Arena arena, int fd, int64_t offset, int64_t size) noexcept:
    global mappings
    cdef Mapping* mapping = <Mapping*>malloc(sizeof(Mapping))
    cdef void* start = mman.MAP_FAILED
    if mapping != NULL:
        start = mman.mmap(NULL, size, READ_WRITE, mman.MAP_SHARED, fd, offset)
    if start == mman.MAP_FAILED:
        free(mapping)
        return start
    mapping[0] = Mapping(Extent(<char*>start, size), <PyObject*>arena, mappings)
    mappings = mapping
    watch_mappings()
    return start


cdef void forget_mappings(PyObject* arena) noexcept:
    cdef Mapping** link = &mappings
    cdef Mapping* mapping
    while link[0] != NULL:
        mapping = link[0]
        if mapping.arena == arena:
            link[0] = mapping.older
            free(mapping)
        else:
            link = &mapping.older
    if mappings == NULL:
        leave_bus_errors()


cdef bint rescue(char* address) noexcept:
    """In the signal handler. Only the GIL's holder touches an arena, so on a match it is held."""
    cdef Mapping* each = mappings
    while each != NULL:
        if each.extent.start <= address < each.extent.start + each.extent.size:
            return leave_file(<Arena>each.arena)
        each = each.older
    return False


cdef bint leave_file(Arena arena) noexcept:
    """Go on at the same addresses in private memory. The file stays as a crash would leave it."""
    cdef int fd = -1 if arena.file is None else arena.file.get()
    cdef int64_t offset = 0, done, got
    cdef Extent extent
    for i in range(arena.count):
        extent = arena.extents[i]
        if is_mapped(extent.start):
            if mman.mmap(
                extent.start, extent.size, READ_WRITE, PRIVATE | mman.MAP_FIXED, -1, 0
            ) == mman.MAP_FAILED:
                return False
            done = 0
            while done < extent.size:
                got = pread(fd, extent.start + done, extent.size - done, offset + done)
                if got > 0:
                    done += got
                elif got == 0 or errno != EINTR:
                    break
        offset += extent.size
    arena.error = arena.error or ENOSPC
    announce()
    return True


cdef bint is_mapped(char* start) noexcept:
    cdef Mapping* each = mappings
    while each != NULL and each.extent.start != start:
        each = each.older
    return each != NULL


cdef class Arena:
    """With no `file`, or once the disk fails, it goes on in private memory."""

    def __cinit__(self, Descriptor file):
        self.file = file

    def __dealloc__(self):
        forget_mappings(<PyObject*>self)
        for i in range(self.count):
            mman.munmap(self.extents[i].start, self.extents[i].size)
        free(self.extents)

    cdef bint extend(self, int64_t needed) noexcept:
        cdef int64_t size = padded(max(needed, min(self.size // 4, 1 << 22), 8192), PAGE)
        cdef void* start = mman.MAP_FAILED
        cdef Entry* rest
        cdef int fd
        cdef Extent* extents = <Extent*>realloc(self.extents, (self.count + 1) * sizeof(Extent))
        if extents == NULL:
            return False
        self.extents = extents
        if self.file is not None and not self.error:
            fd = self.file.get()
            self.error = platform.reserve(fd, self.size, size)
            if not self.error:
                start = map_file(self, fd, self.size, size)
                self.error = errno if start == mman.MAP_FAILED else 0
        if start == mman.MAP_FAILED:
            start = mman.mmap(NULL, size, READ_WRITE, PRIVATE, -1, 0)
            if start == mman.MAP_FAILED:
                return False

        if self.count == 0:
            self.header = <Header*>start
        elif self.used < extents[self.count - 1].size:
            rest = <Entry*>(extents[self.count - 1].start + self.used)
            rest.size = extents[self.count - 1].size - self.used - sizeof(Entry)
            platform.publish(&rest.kind, PADDING)
        self.used = 0 if self.count else padded(sizeof(Header), 16)
        extents[self.count] = Extent(<char*>start, size)
        self.count += 1
        self.size += size
        if not self.error:
            self.header.size = self.size
        return True

    cdef Entry* reserve(self, int64_t size) except NULL:
        """Zeroed room for an entry, which readers see once its kind is published."""
        cdef int64_t needed = sizeof(Entry) + padded(size, 16)
        if self.count == 0 or self.used + needed > self.extents[self.count - 1].size:
            if not self.extend(needed + (0 if self.count else padded(sizeof(Header), 16))):
                raise MemoryError()
        cdef Entry* entry = <Entry*>(self.extents[self.count - 1].start + self.used)
        self.used += needed
        entry.size = size
        return entry

    cdef int adopt(self, int64_t size) except -1:
        """Map a file that another process began. The caller sets `used`."""
        self.extents = <Extent*>realloc(NULL, sizeof(Extent))
        if self.extents == NULL:
            raise MemoryError()
        cdef void* start = map_file(self, self.file.get(), 0, size)
        if start == mman.MAP_FAILED:
            raise OSError(errno, "the journal cannot be mapped")
        self.extents[0] = Extent(<char*>start, size)
        self.header, self.count, self.size = <Header*>start, 1, size
        return 0

    cdef void disown(self) noexcept:
        """After a fork: pointers stay valid, but no longer reach the parent's file."""
        forget_mappings(<PyObject*>self)
        for i in range(self.count):
            mman.mmap(
                self.extents[i].start, self.extents[i].size, READ_WRITE,
                PRIVATE | mman.MAP_FIXED, -1, 0,
            )
        if self.file is not None:
            self.file.drop()
        self.file = None

    cdef bytes copy(self):
        cdef bytes whole = PyBytes_FromStringAndSize(NULL, self.size)
        cdef char* target = PyBytes_AS_STRING(whole)
        for i in range(self.count):
            memcpy(target, self.extents[i].start, self.extents[i].size)
            target += self.extents[i].size
        return whole
