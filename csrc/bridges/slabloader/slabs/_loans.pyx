# distutils: sources = csrc/slab_table.c
"""A slab that the pool's owner holds, and that several workers fill, each its own rows.

Ownership: a lent slab has a WRITER hold besides the owner's, in the name of a process that outlives the
borrowers. So no borrower's death frees it, and it is not reused while one could write, even if the owner
drops it. end_loan() lifts that hold, as does the end of that process.
"""

from libc.stdint cimport uint32_t

from kernels cimport SLAB_WRITER, slab_drop, slab_is_lent, slab_lend
from slabloader.slabs._field cimport Field, describe, dtype_of_code, new_field
from slabloader.slabs._pool cimport Mapping, Pool


def blank(Pool pool, int code, tuple shape):
    return new_field(pool, shape, dtype_of_code(code))


def lend(Field field, int guardian):
    """What borrow() needs. None for a field that is not in a slab."""
    if field.lease is None:
        return None
    cdef int index = field.lease.mapping.index
    return index, slab_lend(field.lease.slabs.table, index, guardian), field.dtype.code, field.shape[1:]


def end_loan(Field field):
    if field.lease is not None:
        slab_drop(field.lease.slabs.table, field.lease.mapping.index, SLAB_WRITER)


def borrow(Pool pool, tuple loan, Py_ssize_t start, Py_ssize_t rows):
    """A window on these rows, which is valid until the next borrow() or allocation of the same slab."""
    cdef int index = loan[0]
    cdef uint32_t ticket = loan[1]
    cdef Field window = describe((rows, *loan[3]), dtype_of_code(loan[2]))
    pool.slabs.enter()
    if not slab_is_lent(pool.slabs.table, index, ticket):
        return None
    cdef Mapping mapping = pool.slabs.mapping(index)
    window.start = mapping.start + window.nbytes // rows * start
    return window
