"""What the cache needs and Python may lack: a memfd, a mapping, atomic words, and a finalizer in C."""

from cpython.buffer cimport PyBuffer_FillInfo
from cpython.exc cimport PyErr_SetFromErrno
from libc.stdint cimport uint64_t
from posix.mman cimport MAP_FAILED, MAP_SHARED, PROT_READ, mmap, munmap
from posix.unistd cimport _SC_PAGESIZE, close, sysconf

cdef extern from *:
    enum: SEQUENTIAL "__ATOMIC_SEQ_CST"
    uint64_t atomic_load "__atomic_load_n"(uint64_t *, int)
    void atomic_store "__atomic_store_n"(uint64_t *, uint64_t, int)
    uint64_t atomic_add "__atomic_fetch_add"(uint64_t *, uint64_t, int)
    void atomic_fence "__atomic_thread_fence"(int)
    bint atomic_swap_if "__atomic_compare_exchange_n"(uint64_t *, uint64_t *, uint64_t, bint, int, int)

cdef extern from "<sys/mman.h>":
    enum: MFD_CLOEXEC, MFD_ALLOW_SEALING
    int memfd_create(const char *name, unsigned flags)


def sealable_memfd(bytes name):
    cdef int fd = memfd_create(name, MFD_CLOEXEC | MFD_ALLOW_SEALING)
    if fd < 0:
        PyErr_SetFromErrno(OSError)
    return fd


cdef class Descriptor:
    cdef readonly int number

    def __cinit__(self, number):
        self.number = -1  # __dealloc__ runs even if the next line raises
        self.number = number

    def __dealloc__(self):
        close(self.number)


cdef class View:
    cdef char *pages
    cdef size_t skipped, size

    def __cinit__(self, int fd, size_t offset, size_t size):
        self.skipped, self.size = offset % sysconf(_SC_PAGESIZE), size
        cdef void *pages = mmap(NULL, self.skipped + size, PROT_READ, MAP_SHARED, fd, offset - self.skipped)
        if pages == MAP_FAILED:
            PyErr_SetFromErrno(OSError)
        self.pages = <char *>pages

    def __getbuffer__(self, Py_buffer *buffer, int flags):
        PyBuffer_FillInfo(buffer, self, self.pages + self.skipped, self.size, True, flags)

    def __dealloc__(self):
        if self.pages != NULL:
            munmap(self.pages, self.skipped + self.size)


cdef class Words:
    cdef uint64_t[::1] words

    def __cinit__(self, memory):
        self.words = memoryview(memory).cast("Q")

    def __getitem__(self, size_t at):
        return atomic_load(&self.words[at], SEQUENTIAL)

    def __setitem__(self, size_t at, uint64_t value):
        atomic_store(&self.words[at], value, SEQUENTIAL)
        atomic_fence(SEQUENTIAL)  # on Arm a plain load could pass the store, and the rendezvous looks with read()

    def add(self, size_t at, uint64_t amount):
        atomic_add(&self.words[at], amount, SEQUENTIAL)

    def replace(self, size_t at, uint64_t expected, uint64_t value):
        return atomic_swap_if(&self.words[at], &expected, value, False, SEQUENTIAL, SEQUENTIAL)
