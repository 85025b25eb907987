# distutils: sources = csrc/copy.c
"""A Field is the memory of one tensor of a batch: a slab, or the heap when it is small.

Ownership: the tensor's storage owns the Field, and the Field owns its lease. Pickling a Field sends
its slab to the pool's owner, so only the transport may pickle one.
"""

from weakref import ref

import numpy
import torch

from slabloader.slabs.storage_layout import probe

cimport cython
cimport numpy as cnp
from cpython.bytes cimport PyBytes_FromStringAndSize
from libc.stdlib cimport free, malloc
from libc.string cimport memcpy
from posix.mman cimport MAP_ANONYMOUS, MAP_FAILED, MAP_FIXED, MAP_PRIVATE, PROT_READ, PROT_WRITE, mmap

from kernels cimport copy_fence, copy_streaming
from slabloader.slabs._pool cimport find_pool, too_many_leases

cnp.import_array()

cdef enum:
    ALIGNMENT = 64  # torch's own, which its vector kernels like
    MAX_DIMS = 32  # NumPy 1's

cdef int PRIVATE_AT_ADDRESS = MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED
SMALL_BYTES = 64 << 10  # up to here, a copy is cheaper than a slab, and lets labels be kept for free
cdef Py_ssize_t small_bytes = SMALL_BYTES
cdef object from_numpy = torch.from_numpy
cdef size_t resizable_at, allocator_at, cpu_allocator
resizable_at, allocator_at, cpu_allocator = probe()
CAN_GROW = cpu_allocator != 0  # whether resize_ and out= can move a tensor out of its field


@cython.final
@cython.no_gc
cdef class Dtype:
    """A torch dtype. NumPy holds one that is `torch_only` in integers of its size."""


cdef list dtypes = []
cdef dict by_torch = {}
cdef list by_numpy = [None] * 32

cdef Dtype entry
for name in (
    "bool uint8 int8 uint16 int16 uint32 int32 uint64 int64 float16 float32 float64 complex64 complex128 "
    "bfloat16 complex32 float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz float8_e8m0fnu"
).split():
    if hasattr(torch, name):
        entry = Dtype()
        entry.torch_dtype, entry.code = getattr(torch, name), len(dtypes)
        entry.size = entry.torch_dtype.itemsize
        entry.torch_only = name.startswith(("bfloat", "complex32", "float8"))
        entry.numpy_type = numpy.dtype(f"i{entry.size}" if entry.torch_only else name).num
        dtypes.append(entry)
        by_torch[entry.torch_dtype] = entry
        if not entry.torch_only:
            by_numpy[entry.numpy_type] = entry
by_numpy[numpy.dtype(numpy.longlong).num] = by_torch[torch.int64]

DTYPES = frozenset(by_torch)


cdef Dtype dtype_of_torch(object dtype):
    return by_torch.get(dtype)


cdef Dtype dtype_of_code(int code):
    return dtypes[code]


cdef Dtype dtype_of_numpy(int type_number):
    return by_numpy[type_number] if 0 <= type_number < 32 else None


@cython.final
@cython.no_gc
cdef class Field:
    """C-contiguous and, when new, uninitialised."""

    def __dealloc__(self):
        free(self.heap)

    @property
    def address(self):
        return <size_t>self.start

    @property
    def code(self):
        return self.dtype.code

    cpdef keep_rows(self, Py_ssize_t rows):
        cdef Py_ssize_t capacity = self.shape[0]
        if rows != capacity:
            self.nbytes = self.nbytes // capacity * rows
            self.shape = (rows,) + self.shape[1:]

    cpdef object array(self):
        cdef cnp.npy_intp sizes[MAX_DIMS]
        cdef int axis, ndim = len(self.shape)
        if ndim > MAX_DIMS:
            ndim, sizes[0] = 1, self.nbytes // self.dtype.size
        else:
            for axis in range(ndim):
                sizes[axis] = self.shape[axis]
        array = cnp.PyArray_SimpleNewFromData(ndim, sizes, self.dtype.numpy_type, self.start)
        cnp.set_array_base(array, self)
        return array

    cpdef object tensor(self):
        cdef char *impl
        if not self.nbytes:
            return torch.empty(self.shape, dtype=self.dtype.torch_dtype, device="cpu")
        tensor = from_numpy(self.array())
        if self.dtype.torch_only:
            tensor = tensor.view(self.dtype.torch_dtype)
        if len(self.shape) > MAX_DIMS:
            tensor = tensor.view(self.shape)
        # share_memory_() and mp.Queue move the storage and drop the array, under any .numpy() view.
        storage = tensor.untyped_storage()
        storage.slab_field = self
        if cpu_allocator:
            impl = <char *><size_t>storage._cdata
            (<size_t *>(impl + allocator_at))[0], impl[resizable_at] = cpu_allocator, True
        return tensor

    def contents(self):
        return PyBytes_FromStringAndSize(self.start, self.nbytes)

    def leave_slab(self, bytes contents):
        """For a forked child: puts private memory with these contents at the slab's address."""
        if self.lease is not None:
            if mmap(self.start, self.nbytes, PROT_READ | PROT_WRITE, PRIVATE_AT_ADDRESS, -1, 0) == MAP_FAILED:
                raise MemoryError(f"Cannot allocate {self.nbytes} bytes for a forked process's copy of a batch.")
            memcpy(self.start, <char *>contents, min(self.nbytes, len(contents)))

    def travel(self, Pool pool):
        """The arguments with which `received` rebuilds this field in the pool's owner."""
        cdef Field copy = self
        reference = None
        if pool is not None and self.nbytes > small_bytes:
            if self.lease is not None:
                reference = pool.send(self.lease)
            if reference is None:
                copy = copy_of(self, pool)
                if copy.lease is not None:
                    reference = pool.send(copy.lease)
        if reference is None:
            return self.dtype.code, self.shape, self.contents()
        return self.dtype.code, self.shape, (pool.token, *reference)

    def __reduce__(self):
        """A bare Field in a batch stands for its tensor."""
        return received_tensor, self.travel(self.pool and self.pool())


cdef Field describe(tuple shape, Dtype dtype):
    cdef Field field = Field.__new__(Field)
    cdef Py_ssize_t size
    field.shape, field.dtype, field.nbytes = shape, dtype, dtype.size
    try:
        for size in shape:
            with cython.overflowcheck(True):
                field.nbytes = field.nbytes * size  # Cython does not check `*=`
    except OverflowError:
        raise MemoryError(f"A batch of shape {shape} is larger than any memory. Use a smaller one.") from None
    return field


cdef Field new_field(Pool pool, tuple shape, Dtype dtype):
    cdef Field field = describe(shape, dtype)
    if pool is not None and field.nbytes > small_bytes:
        field.lease = pool.take(field.nbytes)
        field.pool = ref(pool)
    if field.lease is not None:
        field.start = field.lease.mapping.start
        return field
    field.heap = malloc(<size_t>field.nbytes + ALIGNMENT)
    if not field.heap:
        raise MemoryError(f"Cannot allocate {field.nbytes} bytes for a batch. Hold fewer batches.")
    field.start = <char *>field.heap + -<size_t>field.heap % ALIGNMENT
    return field


cdef Field copy_of(Field field, Pool pool):
    cdef Field copy = new_field(pool, field.shape, field.dtype)
    with nogil:
        memcpy(copy.start, field.start, field.nbytes)
    return copy


def copy_of_tensor(Pool pool, tensor):
    """For a contiguous CPU tensor whose bytes are its values."""
    cdef Field field = new_field(pool, tuple(tensor.shape), by_torch[tensor.dtype])
    cdef char *source = <char *><size_t>tensor.data_ptr()
    if field.lease is not None:
        with nogil:
            copy_streaming(field.start, source, field.nbytes, NULL)
            copy_fence()
    elif field.nbytes:
        memcpy(field.start, source, field.nbytes)
    return field


def allocate(Pool pool, shape, dtype):
    return new_field(pool, tuple(shape), by_torch[dtype])


cpdef Field received(int code, tuple shape, source):
    cdef Field field
    cdef Pool pool
    if type(source) is bytes:
        field = new_field(None, shape, dtypes[code])
        memcpy(field.start, <char *>source, min(field.nbytes, len(source)))
        return field
    token, index, ticket = source
    pool = find_pool(token)
    if pool is None:
        raise RuntimeError("This batch belongs to a Collator or loader that no longer exists.")
    field = describe(shape, dtypes[code])
    field.lease = pool.receive(index, ticket)
    field.start = field.lease.mapping.start
    return copy_of(field, None) if too_many_leases() else field


def received_tensor(int code, tuple shape, source):
    return received(code, shape, source).tensor()
