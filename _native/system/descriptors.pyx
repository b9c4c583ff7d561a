"""Our open files. The program may close any descriptor, and reuse its number."""

cimport cython
from libc.errno cimport EBADF, errno
from posix.fcntl cimport O_CLOEXEC, O_RDWR, fcntl, open
from posix.stat cimport fstat, struct_stat
from posix.unistd cimport close

import os


cdef extern from "fcntl.h":
    enum: F_DUPFD_CLOEXEC

cdef enum:
    LOWEST = 128  # programs that count on a number, as with dup2(fd, 3), choose a low one


cdef Held hold(int fd) noexcept:
    """Take over `fd`, which may be -1."""
    cdef struct_stat status
    cdef int moved = fcntl(fd, F_DUPFD_CLOEXEC, <int>LOWEST) if 0 <= fd < LOWEST else -1
    if moved >= 0:
        close(fd)
        fd = moved
    if fd < 0 or fstat(fd, &status):
        return Held(-1, 0, 0)
    return Held(fd, status.st_dev, status.st_ino)


cdef int checked(Held* held) noexcept:
    """The number if it still stands for the same file, or else -1."""
    cdef struct_stat status
    if held.fd >= 0 and (
        fstat(held.fd, &status) or status.st_dev != held.device or status.st_ino != held.inode
    ):
        held.fd = -1
    return held.fd


cdef void release(Held* held) noexcept:
    if checked(held) >= 0:
        close(held.fd)
    held.fd = -1


@cython.final
cdef class Descriptor:
    """Takes over `fd`. If that is lost, the same file is opened again at `path`."""

    def __cinit__(self, int fd, path=None):
        self.held = hold(fd)
        self.path = None if path is None else os.fsencode(path)

    def __dealloc__(self):
        release(&self.held)

    cdef int get(self) noexcept:
        """-1 sets `errno`."""
        global errno
        cdef Held again
        if checked(&self.held) < 0 and self.path is not None:
            again = hold(open(self.path, O_RDWR | O_CLOEXEC))
            if again.device == self.held.device and again.inode == self.held.inode:
                self.held = again
            else:
                release(&again)
        if self.held.fd < 0:
            errno = EBADF  # no-cython-lint (it is C's variable)
        return self.held.fd

    cdef void drop(self) noexcept:
        release(&self.held)
        self.path = None

    def fileno(self):
        if self.get() < 0:
            raise OSError(EBADF, "the program has closed one of pipespan's files")
        return self.held.fd
