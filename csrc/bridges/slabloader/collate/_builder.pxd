cimport cython

from slabloader.collate._columns cimport Node, Plan


@cython.final
cdef class Builder:
    cdef Plan plan
    cdef Node root
    cdef object pad
    cdef bint as_tuple
    cpdef int append(self, object sample) except -1
