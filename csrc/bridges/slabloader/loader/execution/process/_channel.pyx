"""Whole messages over a stream socket. A message that a dying peer cut short is never seen.

The trainer's end never blocks: what the socket cannot take waits in a backlog. The descriptor is
borrowed from the WorkerGroup.
"""

cimport cython
from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_FromStringAndSize
from cpython.exc cimport PyErr_CheckSignals
from libc.errno cimport EAGAIN, EINTR, errno
from libc.stdint cimport uint64_t
from libc.stdlib cimport free, realloc
from libc.string cimport memcpy, memmove


cdef extern from "<sys/socket.h>" nogil:
    enum: MSG_DONTWAIT, MSG_NOSIGNAL, SOL_SOCKET, SO_SNDBUF
    ssize_t recv(int fd, void *data, size_t size, int flags)
    ssize_t send(int fd, const void *data, size_t size, int flags)
    int setsockopt(int fd, int level, int name, const void *value, unsigned size)

cdef enum:
    HEADER = 8
    READ_BYTES = 128 << 10
    SOCKET_BYTES = 4 << 20  # the kernel lowers it to its own limit


cdef struct Buffer:
    char *data
    size_t start, end, capacity


cdef int make_room(Buffer *buffer, size_t size) except -1:
    cdef char *grown
    if buffer.start == buffer.end:
        buffer.start = buffer.end = 0
    if buffer.capacity - buffer.end < size and buffer.start:
        memmove(buffer.data, buffer.data + buffer.start, buffer.end - buffer.start)
        buffer.start, buffer.end = 0, buffer.end - buffer.start
    if buffer.capacity - buffer.end < size:
        grown = <char *>realloc(buffer.data, 2 * buffer.end + size)
        if not grown:
            raise MemoryError()
        buffer.data, buffer.capacity = grown, 2 * buffer.end + size
    return 0


@cython.final
@cython.no_gc
cdef class Channel:
    cdef readonly int fd
    cdef readonly bint ended
    cdef int flags
    cdef Buffer incoming, outgoing

    def __init__(self, int fd, bint blocking):
        cdef int size = SOCKET_BYTES
        self.fd, self.flags = fd, 0 if blocking else MSG_DONTWAIT
        setsockopt(fd, SOL_SOCKET, SO_SNDBUF, &size, sizeof(size))

    def __dealloc__(self):
        free(self.incoming.data)
        free(self.outgoing.data)

    def send(self, bytes message):
        """As flush()."""
        cdef uint64_t size = len(message)
        cdef Buffer *out = &self.outgoing
        make_room(out, HEADER + size)
        memcpy(out.data + out.end, &size, HEADER)
        memcpy(out.data + out.end + HEADER, PyBytes_AS_STRING(message), size)
        out.end += HEADER + size
        return self.flush()

    cpdef bint flush(self) except -1:
        """False while a backlog is left. What is meant for a peer that has gone is dropped."""
        cdef Buffer *out = &self.outgoing
        cdef ssize_t sent
        cdef int failure
        while out.start < out.end:
            with nogil:
                sent = send(self.fd, out.data + out.start, out.end - out.start, self.flags | MSG_NOSIGNAL)
                failure = errno
            if sent >= 0:
                out.start += sent
            elif failure == EAGAIN:
                return False
            elif failure != EINTR:
                out.start = out.end
        return True

    def receive(self, bint waits=True):
        """The next message. None if there is none yet, or if the peer has `ended`."""
        cdef int flags = self.flags if waits else MSG_DONTWAIT
        cdef Buffer *buffer = &self.incoming
        cdef uint64_t size
        cdef ssize_t count
        cdef int failure
        while True:
            if buffer.end - buffer.start >= HEADER:
                memcpy(&size, buffer.data + buffer.start, HEADER)
                if buffer.end - buffer.start - HEADER >= size:
                    message = PyBytes_FromStringAndSize(buffer.data + buffer.start + HEADER, size)
                    buffer.start += HEADER + size
                    return message
            if self.ended:
                return None
            make_room(buffer, READ_BYTES)
            with nogil:
                count = recv(self.fd, buffer.data + buffer.end, buffer.capacity - buffer.end, flags)
                failure = errno
            if count > 0:
                buffer.end += count
            elif count < 0 and failure == EAGAIN:
                return None
            elif count < 0 and failure == EINTR:
                PyErr_CheckSignals()
            else:
                self.ended = True
