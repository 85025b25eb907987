"""What the cache needs and Python may lack: a memfd, atomic words, a finalizer in C, and a quick watch."""

cimport cython
from cpython.dict cimport PyDict_Check, PyDict_Next, PyDict_Size, PyDict_Values
from cpython.exc cimport PyErr_SetFromErrno
from cpython.list cimport PyList_Check, PyList_GET_SIZE, PyList_GetSlice
from cpython.object cimport PyObject
from cpython.sequence cimport PySequence_Fast_ITEMS
from libc.stdint cimport uint64_t
from libc.string cimport memcmp
from posix.unistd cimport close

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


@cython.final
cdef class Watch:
    cdef list containers, lengths, values  # holding the values keeps their addresses from being reused
    cdef Py_ssize_t most_items

    def __cinit__(self, list containers not None, Py_ssize_t most_items):
        self.containers = [each for each in containers if PyDict_Check(each) or PyList_Check(each)]
        self.most_items = most_items
        self.record()

    cdef record(self):
        cdef list lengths = [], values = []
        for container in self.containers:
            lengths.append(length_of(container))
            if length_of(container) > self.most_items:
                continue
            if PyDict_Check(container):
                values += PyDict_Values(container)
            else:
                values += PyList_GetSlice(container, 0, self.most_items)
        self.lengths, self.values = lengths, values

    cpdef bint has_changed(self) except -1:
        cdef Py_ssize_t number, length, position, at = 0
        cdef PyObject *value
        cdef PyObject **recorded = PySequence_Fast_ITEMS(self.values)
        for number in range(len(self.containers)):
            container = self.containers[number]
            length, position = length_of(container), 0
            if length != <Py_ssize_t>self.lengths[number]:
                return True
            if length > self.most_items:
                continue
            if at + length > len(self.values):  # it grew while it was being recorded
                return True
            if PyDict_Check(container):
                while PyDict_Next(container, &position, NULL, &value):
                    if value != recorded[at]:
                        return True
                    at += 1
            elif length:
                if memcmp(PySequence_Fast_ITEMS(container), recorded + at, length * sizeof(PyObject *)):
                    return True
                at += length
        return False

    def accept(self):
        if self.has_changed():
            self.record()


cdef inline Py_ssize_t length_of(container) noexcept:
    return PyDict_Size(container) if PyDict_Check(container) else PyList_GET_SIZE(container)
