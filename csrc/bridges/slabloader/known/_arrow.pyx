# distutils: sources = csrc/arrow_rows.c
"""Bridge to arrow_rows.h. A chunk is exported when a row of it is first wanted, so a start costs nothing."""

cimport cython
cimport numpy as cnp
from cpython.mem cimport PyMem_Free, PyMem_Malloc
from cpython.pycapsule cimport PyCapsule_GetPointer
from libc.stdint cimport int64_t, uint8_t
from libc.string cimport memset

import numpy as np

cnp.import_array()

cdef extern from "arrow_rows.h" nogil:
    enum: MOST_LEVELS
    ctypedef struct arrow_array:
        pass
    ctypedef struct arrow_type:
        int depth
        int64_t levels[MOST_LEVELS]
        int64_t item_bytes
    ctypedef struct arrow_cell:
        int64_t count, length
    bint arrow_find(arrow_cell *, const arrow_array *, const arrow_type *, int64_t, int64_t *)
    uint8_t *arrow_copy(uint8_t *, const arrow_cell *, const arrow_type *)

cdef enum:
    KEPT_CHUNKS = 1 << 14  # Each takes about 500 bytes.

MOST_DEPTH = MOST_LEVELS


@cython.final
cdef class ColumnReader:
    cdef arrow_type type
    cdef object dtype, chunk_at
    cdef dict capsules  # Each keeps its chunk's buffers alive.

    def __cinit__(self, chunk_at, levels, dtype):
        if len(levels) > MOST_LEVELS:
            raise ValueError(f"a column can have {MOST_LEVELS} levels of lists, and not {len(levels)}")
        self.chunk_at, self.dtype, self.capsules = chunk_at, np.dtype(dtype), {}
        self.type.depth, self.type.item_bytes = len(levels), 0 if self.dtype == bool else self.dtype.itemsize
        for depth, level in enumerate(levels):
            self.type.levels[depth] = level

    def read(self, list chunks, list rows):
        cdef Py_ssize_t at, count = len(rows), total = 0
        cdef int64_t sizes[MOST_LEVELS]
        cdef cnp.ndarray values, lengths = np.empty(count, np.int64)
        cdef uint8_t *dst
        if len(self.capsules) > KEPT_CHUNKS:
            self.capsules = {}
        cdef dict capsules = self.capsules
        cdef arrow_cell *cells = <arrow_cell *>PyMem_Malloc(count * sizeof(arrow_cell))
        if cells == NULL:
            raise MemoryError
        memset(sizes, 0, sizeof(sizes))
        try:
            for at in range(count):
                if (capsule := capsules.get(chunks[at])) is None:
                    capsule = capsules.setdefault(chunks[at], self.chunk_at(chunks[at]).__arrow_c_array__()[1])
                if not arrow_find(&cells[at], <arrow_array *>PyCapsule_GetPointer(capsule, "arrow_array"), &self.type,
                                  rows[at], sizes):
                    return None
                total += cells[at].count
                (<int64_t *>cnp.PyArray_DATA(lengths))[at] = cells[at].length
            values = np.empty(total, self.dtype)
            dst = <uint8_t *>cnp.PyArray_DATA(values)
            for at in range(count):
                dst = arrow_copy(dst, &cells[at], &self.type)
        finally:
            PyMem_Free(cells)
        if self.type.depth > 1:
            values = values.reshape(-1, *[sizes[at] for at in range(1, self.type.depth)])
        return values, lengths if self.type.depth else None
