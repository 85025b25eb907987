"""The loop over samples: it reads each, writes it into the batch, beats, and keeps time."""

from slabloader.loader.fetch import heartbeat as words

cimport cython
from cpython.long cimport PyLong_AsLongAndOverflow
from libc.stdint cimport int64_t
from posix.time cimport CLOCK_MONOTONIC, CLOCK_MONOTONIC_COARSE, clock_getres, clock_gettime, timespec
from posix.types cimport clockid_t

from slabloader.collate._builder cimport Builder

cdef enum:
    # The exact clock stalls the processor, which costs quick samples a tenth. So while samples are quick,
    # it times only some. The coarse clock is a plain read, and still shows a slow one among the others.
    QUICK_NS = 20_000
    TIMED_EVERY = 32
    LOOK_AHEAD = 3  # samples, for the collator's guess of where one will lie

cdef int PROGRESS = words.PROGRESS, ALLOWANCE = words.ALLOWANCE, POSITION = words.POSITION
cdef int STOP = words.STOP, WHOLE_BATCH = words.WHOLE_BATCH


cdef inline int64_t now_ns(clockid_t clock=CLOCK_MONOTONIC) noexcept:
    cdef timespec time
    clock_gettime(clock, &time)
    return time.tv_sec * 1_000_000_000 + time.tv_nsec


cdef timespec resolution
clock_getres(CLOCK_MONOTONIC_COARSE, &resolution)
cdef int64_t two_ticks_ns = 3 * resolution.tv_nsec // 2


cdef inline Py_ssize_t plain_index(list indices, Py_ssize_t at) noexcept:
    """-1 unless there is one, and it is a small int."""
    cdef int overflow = 0
    if at >= len(indices) or type(indices[at]) is not int:
        return -1
    return PyLong_AsLongAndOverflow(indices[at], &overflow)


@cython.final
cdef class Reader:
    """See PlainReader, which does the same in Python."""

    cdef int64_t[::1] memory
    cdef volatile int64_t *heartbeat
    cdef bint none_is_bad, is_quick
    cdef object error, timings
    cdef double slow_ns
    cdef public double fetch_s
    cdef public object before_sample

    def __init__(self, heartbeat, timings, bint none_is_bad):
        self.memory, self.timings, self.none_is_bad = heartbeat, timings, none_is_bad
        self.heartbeat = &self.memory[0]

    def take_error(self):
        error, self.error = self.error, None
        return error

    cpdef work_on_batch(self, Py_ssize_t samples):
        self.heartbeat[POSITION], self.heartbeat[ALLOWANCE] = WHOLE_BATCH, max(samples, 1)
        self.heartbeat[PROGRESS] += 1

    def timed(self, load, indices):
        cdef int64_t began = now_ns()
        try:
            return load(indices)
        finally:
            self.fetch_s += (now_ns() - began) * 1e-9

    def read(self, source, list indices, Py_ssize_t start, Py_ssize_t stop, sink, Py_ssize_t offset=0):
        cdef Builder builder = sink if type(sink) is Builder else None
        cdef int64_t opened = now_ns(), began = 0, loaded = 0, writing_ns = 0, write_ns = 0
        cdef int64_t tick, last_tick = now_ns(CLOCK_MONOTONIC_COARSE)
        cdef Py_ssize_t at
        cdef bint timed
        self.heartbeat[ALLOWANCE] = 1
        for at in range(start, stop):
            if self.heartbeat[STOP]:
                raise words.Stopped
            self.heartbeat[POSITION] = offset + at
            self.heartbeat[PROGRESS] += 1
            if self.before_sample is not None:
                self.before_sample(offset + at)
            if timed := not self.is_quick or at - start < 2 or at % TIMED_EVERY == 0:  # the first row allocates
                began = now_ns()
            try:
                sample = next(source) if indices is None else source[indices[at]]
            except Exception as error:
                self.error = error
                break
            if sample is None and self.none_is_bad:
                break
            tick = now_ns(CLOCK_MONOTONIC_COARSE)
            if timed:
                loaded = now_ns()
                self.note(indices, at, loaded - began)
            elif tick - last_tick > two_ticks_ns:
                self.note(indices, at, tick - last_tick)
            last_tick = tick
            if builder is None:
                sink.append(sample)
            else:
                if indices is not None:
                    builder.plan.index = plain_index(indices, at)
                    builder.plan.coming_index = plain_index(indices, at + LOOK_AHEAD)
                builder.append(sample)
            sample = None
            if timed:
                write_ns = now_ns() - loaded
                last_tick += write_ns
                self.is_quick &= write_ns < QUICK_NS
            writing_ns += write_ns
        else:
            at = stop
            self.work_on_batch(stop - start)
        self.fetch_s += max(now_ns() - opened - writing_ns, 0) * 1e-9
        return at

    cdef int note(self, list indices, Py_ssize_t at, int64_t load_ns) except -1:
        self.is_quick = load_ns < QUICK_NS
        if load_ns > self.slow_ns:
            self.slow_ns = self.timings.note(at if indices is None else indices[at], load_ns * 1e-9) * 1e9
        return 0
