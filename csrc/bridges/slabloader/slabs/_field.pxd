cimport cython

from slabloader.slabs._pool cimport Lease, Pool


@cython.final
@cython.no_gc
cdef class Dtype:
    cdef readonly object torch_dtype
    cdef int code, numpy_type
    cdef Py_ssize_t size
    cdef bint torch_only


@cython.final
@cython.no_gc
cdef class Field:
    cdef char *start
    cdef void *heap
    cdef readonly Lease lease
    cdef readonly Py_ssize_t nbytes
    cdef readonly tuple shape
    cdef Dtype dtype
    cdef object pool
    cpdef keep_rows(self, Py_ssize_t rows)
    cpdef object array(self)
    cpdef object tensor(self)


cdef Dtype dtype_of_torch(object dtype)
cdef Dtype dtype_of_numpy(int type_number)
cdef Dtype dtype_of_code(int code)
cdef Field describe(tuple shape, Dtype dtype)
cdef Field new_field(Pool pool, tuple shape, Dtype dtype)
