# distutils: sources = csrc/copy.c
"""Where the bytes of an array or a tensor are. A View borrows them from a sample that its user holds."""

import torch

from slabloader.collate.tensor_layout import probe

cimport numpy as cnp
from cpython.exc cimport PyErr_Clear
from cpython.object cimport PyObject_TypeCheck, PyTypeObject
from cpython.pycapsule cimport PyCapsule_GetPointer, PyCapsule_IsValid
from libc.stdint cimport uint8_t, uint16_t, uint64_t
from libc.string cimport memcpy

from kernels cimport copy_fence, copy_kernel_name, copy_prefetch, copy_streaming, copy_strided
from slabloader.slabs._field cimport dtype_of_numpy, dtype_of_torch

cnp.import_array()


cdef extern from "dlpack_exchange.h":
    enum: DLPACK_MAJOR, DLPACK_CPU, DLPACK_INT, DLPACK_UINT, DLPACK_COMPLEX, DLPACK_BOOL
    ctypedef struct dlpack_tensor:
        void *data
        int device_type, ndim
        uint8_t code, bits
        uint16_t lanes
        int64_t *shape
        int64_t *strides
        uint64_t byte_offset
    ctypedef struct dlpack_exchange:
        unsigned major
        int (*describe)(void *item, dlpack_tensor *out) noexcept

cdef extern from "tensor_flags.h":
    ctypedef struct tensor_layout:
        int impl, keys, autograd
        uint64_t plain_keys
    const uint64_t *tensor_impl(const tensor_layout *layout, const void *tensor)
    bint tensor_is_surely_plain(const tensor_layout *layout, const void *tensor)

cdef enum:
    GIL_FREE_BYTES = 64 << 10  # handing the GIL over can cost as much as copying this

cdef object Tensor = torch.Tensor
cdef object is_neg = Tensor.is_neg, is_conj = Tensor.is_conj
cdef dlpack_exchange *exchange = NULL
cdef tensor_layout layout
layout.impl, layout.keys, layout.autograd, layout.plain_keys = probe()


def use_exchange_api(bint wanted):
    """Chooses between torch's C API and ordinary attributes, and says whether the former is in use."""
    global exchange
    capsule = getattr(Tensor, "__dlpack_c_exchange_api__", None)
    exchange = NULL
    if wanted and PyCapsule_IsValid(capsule, "dlpack_exchange_api"):
        exchange = <dlpack_exchange *>PyCapsule_GetPointer(capsule, "dlpack_exchange_api")
        if exchange.major != DLPACK_MAJOR or not exchange.describe:
            exchange = NULL
    return exchange != NULL


use_exchange_api(True)


def uses_exchange_api():
    return exchange != NULL


def reads_flags_in_place(tensor=None):
    """Whether this tensor, or else a plain one, is known to be plain without asking torch."""
    if tensor is None:
        tensor = torch.zeros(1, device="cpu")
    return type(tensor) is Tensor and tensor_is_surely_plain(&layout, <void *>tensor)


def kernel_name():
    return copy_kernel_name().decode()


cdef inline void note_contiguity(View *view) noexcept:
    cdef int64_t expected = view.item_bytes
    cdef int axis
    view.contiguous = True
    for axis in range(view.ndim - 1, -1, -1):
        if view.strides[axis] != expected and view.shape[axis] != 1:
            view.contiguous = False
        expected *= view.shape[axis]


cdef inline bint read_array(cnp.ndarray array, View *view) noexcept:
    cdef int axis
    view.data, view.kind = cnp.PyArray_BYTES(array), cnp.PyArray_TYPE(array)
    view.ndim, view.item_bytes = cnp.PyArray_NDIM(array), cnp.PyArray_ITEMSIZE(array)
    if view.ndim > MAX_VIEW_DIMS or not cnp.PyArray_ISNOTSWAPPED(array):
        return False
    for axis in range(view.ndim):
        view.shape[axis], view.strides[axis] = cnp.PyArray_DIM(array, axis), cnp.PyArray_STRIDE(array, axis)
        if view.strides[axis] < 0 or view.strides[axis] & (view.item_bytes - 1):
            return False  # torch refuses these, and the fallback raises its error
    return True


cdef inline bint read_exchanged(object tensor, View *view, bint raw) except -1:
    cdef dlpack_tensor described
    cdef int axis
    if exchange.describe(<void *>tensor, &described):
        PyErr_Clear()
        return False
    if described.device_type != DLPACK_CPU or described.ndim > MAX_VIEW_DIMS or described.lanes != 1:
        return False
    if not described.data:
        if raw or tensor.numel():
            return False
    else:
        view.data = <char *>described.data + described.byte_offset
    view.kind = 1 << 16 | described.code << 8 | described.bits
    view.ndim, view.item_bytes = described.ndim, described.bits // 8
    for axis in range(view.ndim):
        view.shape[axis], view.strides[axis] = described.shape[axis], described.strides[axis] * view.item_bytes
    if raw or tensor_is_surely_plain(&layout, <void *>tensor):
        return True
    # The API exports these without complaint, though their bytes are not the whole truth.
    if described.code not in (DLPACK_INT, DLPACK_UINT, DLPACK_BOOL) and tensor.requires_grad:
        return False
    return not (is_neg(tensor) or described.code == DLPACK_COMPLEX and is_conj(tensor))


cdef bint read_attributes(object tensor, View *view) except -1:
    cdef Dtype dtype = dtype_of_torch(tensor.dtype)
    cdef int axis
    if dtype is None or not tensor.is_cpu or tensor.layout is not torch.strided or tensor.is_nested:
        return False
    if tensor.requires_grad or is_neg(tensor) or is_conj(tensor) or tensor.ndim > MAX_VIEW_DIMS:
        return False
    view.data, view.kind = <char *><size_t>tensor.data_ptr(), 1 << 16 | dtype.code
    view.ndim, view.item_bytes = tensor.ndim, dtype.size
    for axis, (size, stride) in enumerate(zip(tensor.shape, tensor.stride())):
        view.shape[axis], view.strides[axis] = size, stride * dtype.size
    return view.data != NULL or not tensor.numel()


cdef bint read_view(object item, View *view) except -1:
    """False unless the item is an array or a plain CPU tensor whose bytes are its values."""
    cdef bint readable = False
    view.data = NULL
    if type(item) is Tensor:
        readable = read_exchanged(item, view, False) if exchange else read_attributes(item, view)
    elif cnp.PyArray_Check(item):
        readable = read_array(<cnp.ndarray>item, view)
    if readable:
        note_contiguity(view)
    return readable


cdef bint read_raw_view(object item, View *view) except -1:
    """Also for a tensor that is more than its bytes, such as a subclass's, or one that requires grad."""
    if not exchange or not PyObject_TypeCheck(item, <PyTypeObject *>Tensor):
        return read_view(item, view)
    if not read_exchanged(item, view, True):
        return False
    note_contiguity(view)
    return True


cdef void prefetch_tensor(object item) noexcept:
    if type(item) is Tensor and layout.impl:
        copy_prefetch(tensor_impl(&layout, <void *>item), 8 * layout.keys)


cdef Dtype dtype_of(object item):
    """None for a dtype that a batch cannot hold."""
    if cnp.PyArray_Check(item):
        return dtype_of_numpy(cnp.PyArray_TYPE(<cnp.ndarray>item))
    return dtype_of_torch(item.dtype)


cdef void move_channels_last(View *view) noexcept:
    cdef int64_t size = view.shape[1], stride = view.strides[1]
    cdef int axis
    for axis in range(1, view.ndim - 1):
        view.shape[axis], view.strides[axis] = view.shape[axis + 1], view.strides[axis + 1]
    view.shape[view.ndim - 1], view.strides[view.ndim - 1] = size, stride
    note_contiguity(view)


cdef inline void copy_now(char *target, View *view, Py_ssize_t size, bint stream, void *next) noexcept nogil:
    if not view.contiguous:
        copy_strided(target, view.data, view.ndim, view.shape, view.strides, view.item_bytes)
    elif stream:
        copy_streaming(target, view.data, size, next)
    else:
        if next:
            copy_prefetch(next, size)
        memcpy(target, view.data, size)


cdef void copy_view(char *target, View *view, Py_ssize_t size, bint stream, void *next) noexcept:
    """With `stream`, the caller fences before the batch is read. `next` is as for copy_streaming."""
    if size >= GIL_FREE_BYTES:
        with nogil:
            copy_now(target, view, size, stream, next)
    elif size:
        copy_now(target, view, size, stream, next)
