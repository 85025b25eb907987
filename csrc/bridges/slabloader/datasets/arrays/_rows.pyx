# distutils: sources = csrc/gather.c csrc/convert.c csrc/copy.c
"""Bridge to the gather and convert kernels. Addresses are the caller's word; indices are checked here."""

cimport numpy as cnp
from cpython.number cimport PyNumber_AsSsize_t
from libc.stdint cimport int64_t, uintptr_t

cnp.import_array()

cdef extern from "convert.h" nogil:
    ctypedef struct convert_steps:
        const char *divide
        const char *mean
        const char *std
        const char *table
    ctypedef void (*convert_kernel)()
    ctypedef struct conversion:
        convert_kernel kernel
        convert_steps steps
        size_t item_bytes
        bint per_channel
    convert_kernel convert_by_arithmetic(const char *, const char *)
    convert_kernel convert_by_table(size_t)
    enum: COPY_MAX_DIMS
    ctypedef struct gather_source:
        const char *base
        int64_t length, row_stride
        size_t item_bytes, row_items
        int ndim
        int64_t shape[COPY_MAX_DIMS]
        int64_t strides[COPY_MAX_DIMS]
    void gather_prepare(gather_source *, bint)
    size_t gather_first_bad_index(const int64_t *, size_t, int64_t)
    void gather_rows(char *, const gather_source *, const int64_t *, size_t, int)
    void convert_rows(char *, const gather_source *, const conversion *, const int64_t *, size_t, int)

cdef enum:
    # Winning the GIL back from a busy thread takes 5 ms, which a short copy should not risk.
    RELEASE_GIL_ITEMS = 1 << 16


cdef const int64_t *checked(cnp.ndarray indices, int64_t length) except? NULL:
    if not (
        cnp.PyArray_NDIM(indices) == 1
        and cnp.PyArray_ISSIGNED(indices)
        and cnp.PyArray_ITEMSIZE(indices) == 8
        and cnp.PyArray_ISCARRAY_RO(indices)
    ):
        raise TypeError("indices must be a contiguous 1-D array of int64")
    cdef const int64_t *values = <const int64_t *>cnp.PyArray_DATA(indices)
    cdef size_t count = cnp.PyArray_DIM(indices, 0)
    cdef size_t bad = gather_first_bad_index(values, count, length)
    if bad < count:
        raise IndexError(f"index {values[bad]} is out of range for a dataset of length {length}")
    return values


def check_indices(cnp.ndarray indices not None, int64_t length):
    checked(indices, length)


def look_up(sequence, cnp.ndarray indices not None):
    cdef const int64_t *values = checked(indices, len(sequence))
    cdef cnp.npy_intp at, count = cnp.PyArray_DIM(indices, 0)
    cdef cnp.ndarray result = cnp.PyArray_EMPTY(1, &count, cnp.NPY_INT64, 0)
    cdef int64_t *found = <int64_t *>cnp.PyArray_DATA(result)
    for at in range(count):
        item = sequence[<Py_ssize_t>values[at]]
        if type(item) is not int and not isinstance(item, cnp.integer):  # An array reads True as a mask.
            raise TypeError(f"an index must be an integer, not a {type(item).__name__}")
        found[at] = PyNumber_AsSsize_t(item, IndexError)
    return result


def has_arithmetic(str source_type, str target_type):
    return convert_by_arithmetic(source_type.encode(), target_type.encode()) != NULL


cdef const char *data_of(cnp.ndarray values):
    if values is None:
        return NULL
    return <const char *>cnp.PyArray_DATA(values)


cdef class Rows:
    cdef gather_source source
    cdef conversion how
    cdef object owner, operands

    def __init__(self, owner, uintptr_t address, shape, strides, size_t item_bytes, bint per_channel=False):
        if not 1 + per_channel <= len(shape) <= COPY_MAX_DIMS:
            raise ValueError(f"cannot gather from an array of {len(shape)} dimensions")
        self.owner = owner
        self.source.base = <const char *>address
        self.source.length, self.source.row_stride = shape[0], strides[0]
        self.source.item_bytes = item_bytes
        self.source.ndim = len(shape) - 1
        for axis in range(self.source.ndim):
            self.source.shape[axis], self.source.strides[axis] = shape[axis + 1], strides[axis + 1]
        self.how.per_channel = per_channel
        gather_prepare(&self.source, per_channel)

    def use_arithmetic(self, str source_type, str target_type, divide, mean, std):
        self.operands = divide, mean, std
        self.how.kernel = convert_by_arithmetic(source_type.encode(), target_type.encode())
        self.how.steps = convert_steps(data_of(divide), data_of(mean), data_of(std), NULL)
        self.how.item_bytes = int(target_type[1:])
        if self.how.kernel == NULL:
            raise ValueError(f"no kernel converts {source_type} to {target_type}")

    def use_table(self, cnp.ndarray table not None):
        self.operands = table
        self.how.item_bytes = cnp.PyArray_ITEMSIZE(table)
        self.how.kernel = convert_by_table(self.how.item_bytes)
        self.how.steps = convert_steps(NULL, NULL, NULL, data_of(table))
        if self.how.kernel == NULL:
            raise ValueError(f"no kernel looks up items of {self.how.item_bytes} bytes")

    cdef void run(self, char *dst, const int64_t *indices, size_t count, int threads) noexcept nogil:
        if self.how.kernel == NULL:
            gather_rows(dst, &self.source, indices, count, threads)
        else:
            convert_rows(dst, &self.source, &self.how, indices, count, threads)

    def write(self, cnp.ndarray indices not None, uintptr_t address, int threads):
        cdef const int64_t *values = checked(indices, self.source.length)
        cdef size_t count = cnp.PyArray_DIM(indices, 0)
        if count * self.source.row_items < RELEASE_GIL_ITEMS:
            self.run(<char *>address, values, count, 1)
        else:
            with nogil:
                self.run(<char *>address, values, count, max(threads, 1))
