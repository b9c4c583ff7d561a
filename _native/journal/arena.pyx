"""The memory of a `.totals` file: entries that never move, mapped from disk while there is room."""

from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_FromStringAndSize
from libc.errno cimport errno
from libc.stdlib cimport free, realloc
from libc.string cimport memcpy
from posix cimport mman

from _native.system cimport platform
from _native.journal.layout cimport PADDING, padded

import mmap

cdef int64_t PAGE = mmap.PAGESIZE
cdef int READ_WRITE = mman.PROT_READ | mman.PROT_WRITE
cdef int PRIVATE = mman.MAP_PRIVATE | mman.MAP_ANON


cdef class Arena:
    """With no `file`, or once the disk fails, it goes on in private memory."""

    def __cinit__(self, Descriptor file):
        self.file = file

    def __dealloc__(self):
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
                start = mman.mmap(NULL, size, READ_WRITE, mman.MAP_SHARED, fd, self.size)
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
        cdef void* start = mman.mmap(NULL, size, READ_WRITE, mman.MAP_SHARED, self.file.get(), 0)
        if start == mman.MAP_FAILED:
            raise OSError(errno, "the journal cannot be mapped")
        self.extents[0] = Extent(<char*>start, size)
        self.header, self.count, self.size = <Header*>start, 1, size
        return 0

    cdef void disown(self) noexcept:
        """After a fork: pointers stay valid, but no longer reach the parent's file."""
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
