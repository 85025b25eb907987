"""The loop over samples: it reads each, writes it into the batch, beats, and keeps time."""

from slabloader.loader import pulse as words

cimport cython
from libc.stdint cimport int64_t
from posix.time cimport CLOCK_MONOTONIC, clock_gettime, timespec

from slabloader.collate._builder cimport Builder

cdef enum:
    WRITE_TIMED_EVERY = 32  # a second look at the clock for every sample would cost tiny ones 5%

cdef int PROGRESS = words.PROGRESS, ALLOWANCE = words.ALLOWANCE, POSITION = words.POSITION
cdef int STOP = words.STOP, WHOLE_BATCH = words.WHOLE_BATCH


cdef inline int64_t now_ns() noexcept:
    cdef timespec time
    clock_gettime(CLOCK_MONOTONIC, &time)
    return time.tv_sec * 1_000_000_000 + time.tv_nsec


@cython.final
cdef class Reader:
    """See PlainReader, which does the same in Python."""

    cdef int64_t[::1] memory
    cdef volatile int64_t *pulse
    cdef bint none_is_bad
    cdef object error, timings
    cdef int64_t slow_ns
    cdef public double fetch_s

    def __init__(self, pulse, timings, bint none_is_bad):
        self.memory, self.timings, self.none_is_bad = pulse, timings, none_is_bad
        self.pulse = &self.memory[0]

    def take_error(self):
        error, self.error = self.error, None
        return error

    cpdef work_on_batch(self, Py_ssize_t samples):
        self.pulse[POSITION], self.pulse[ALLOWANCE] = WHOLE_BATCH, max(samples, 1)
        self.pulse[PROGRESS] += 1

    def timed(self, load, indices):
        cdef int64_t began = now_ns()
        try:
            return load(indices)
        finally:
            self.fetch_s += (now_ns() - began) * 1e-9

    def read(self, source, list indices, Py_ssize_t start, Py_ssize_t stop, sink, Py_ssize_t offset=0):
        cdef Builder builder = sink if type(sink) is Builder else None
        cdef int64_t began = now_ns(), loaded = 0, ended, write_ns = 0
        cdef Py_ssize_t at
        cdef bint timed
        self.pulse[ALLOWANCE] = 1
        for at in range(start, stop):
            if self.pulse[STOP]:
                raise words.Stopped
            self.pulse[POSITION] = offset + at
            self.pulse[PROGRESS] += 1
            try:
                sample = next(source) if indices is None else source[indices[at]]
            except Exception as error:
                self.error = error
                break
            if sample is None and self.none_is_bad:
                break
            timed = at - start < 2 or at % WRITE_TIMED_EVERY == 0  # the first row also allocates
            if timed:
                loaded = now_ns()
            if builder is None:
                sink.append(sample)
            else:
                builder.append(sample)
            sample = None
            ended = now_ns()
            if timed:
                write_ns = ended - loaded
            else:
                loaded = max(ended - write_ns, began)
            self.fetch_s += (loaded - began) * 1e-9
            if loaded - began > self.slow_ns:
                index = at if indices is None else indices[at]
                self.slow_ns = <int64_t>(self.timings.note(index, (loaded - began) * 1e-9) * 1e9)
                ended = now_ns()
            began = ended
        else:
            self.work_on_batch(stop - start)
            return stop
        self.fetch_s += (now_ns() - began) * 1e-9
        return at
