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
        int64_t n_children
        arrow_array **children
    ctypedef struct arrow_type:
        int depth
        int64_t levels[MOST_LEVELS]
        int64_t item_bytes
    ctypedef struct arrow_cell:
        const uint8_t *values
        int64_t start, count, length
    bint arrow_find_text(arrow_cell *, const arrow_array *, int64_t, int64_t)
    bint arrow_find(arrow_cell *, const arrow_array *, const arrow_type *, int64_t, int64_t *)
    uint8_t *arrow_copy(uint8_t *, const arrow_cell *, const arrow_type *)

cdef enum:
    KEPT_ARRAYS = 1 << 15  # Each column of each chunk takes about 500 bytes.

MOST_DEPTH = MOST_LEVELS


@cython.final
cdef class Chunks:
    cdef list batches
    cdef dict capsules
    cdef Py_ssize_t most

    def __cinit__(self, list batches, Py_ssize_t columns):
        self.batches, self.capsules, self.most = batches, {}, KEPT_ARRAYS // max(columns, 1)

    def exported(self, list numbers):
        cdef list found = []
        for number in numbers:
            if (capsule := self.capsules.get(number)) is None:
                capsule = self.batches[number].__arrow_c_array__()[1]
                if len(self.capsules) < self.most:
                    self.capsules[number] = capsule
            found.append(capsule)
        return found


cdef arrow_array *column_of(capsule, Py_ssize_t position) except NULL:
    cdef arrow_array *batch = <arrow_array *>PyCapsule_GetPointer(capsule, "arrow_array")
    if not 0 <= position < batch.n_children:
        raise IndexError(f"a chunk has no column {position}")
    return batch.children[position]


def read_text(list chunks, list rows, Py_ssize_t position, int64_t offsets):
    cdef arrow_cell cell
    cdef list texts = []
    for chunk, row in zip(chunks, rows):
        if not arrow_find_text(&cell, column_of(chunk, position), offsets, row):
            return None
        texts.append((<const char *>cell.values + cell.start)[: cell.count].decode() if cell.count else "")
    return texts


@cython.final
cdef class ColumnReader:
    cdef arrow_type type
    cdef object dtype
    cdef Py_ssize_t position

    def __cinit__(self, Py_ssize_t position, levels, dtype):
        if len(levels) > MOST_LEVELS:
            raise ValueError(f"a column can have {MOST_LEVELS} levels of lists, and not {len(levels)}")
        self.position, self.dtype = position, np.dtype(dtype)
        self.type.depth, self.type.item_bytes = len(levels), 0 if self.dtype == bool else self.dtype.itemsize
        for depth, level in enumerate(levels):
            self.type.levels[depth] = level

    def read(self, list chunks, list rows):
        cdef Py_ssize_t at, count = len(rows), total = 0
        cdef int64_t sizes[MOST_LEVELS]
        cdef cnp.ndarray values, lengths = np.empty(count, np.int64)
        cdef uint8_t *dst
        cdef arrow_cell *cells = <arrow_cell *>PyMem_Malloc(count * sizeof(arrow_cell))
        if cells == NULL:
            raise MemoryError
        memset(sizes, 0, sizeof(sizes))
        try:
            for at in range(count):
                if not arrow_find(&cells[at], column_of(chunks[at], self.position), &self.type, rows[at], sizes):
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
