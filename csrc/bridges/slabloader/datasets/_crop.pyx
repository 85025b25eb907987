# distutils: sources = csrc/crop.c csrc/convert.c csrc/copy.c
"""Bridge to the crop kernel. The destination is the caller's word; what is read is checked here."""

cimport cython
cimport numpy as cnp
from libc.stdint cimport int64_t, uint8_t, uintptr_t

from conversions cimport *

cnp.import_array()

cdef extern from "crop.h" nogil:
    ctypedef struct crop_source:
        const uint8_t *base
        int64_t height, width, image_step, line_step, pixel_step, channel_step
    ctypedef struct crop_window:
        int64_t image, top, left, flip
    ctypedef struct crop_target:
        int64_t channels, height, width
        conversion how
        const uint8_t *fill
    void crop_images(char *, const crop_target *, const crop_source *, const crop_window *, size_t, size_t, int)

cdef int64_t FARTHEST = <int64_t>1 << 62
cdef float FULL = 255

cdef enum:
    RELEASE_GIL_ITEMS = 1 << 20  # winning it back from a busy thread takes 5 ms


cdef const char *data_of(cnp.ndarray values, Py_ssize_t size) except? NULL:
    if values is None:
        return NULL
    if not cnp.PyArray_ISCARRAY_RO(values) or cnp.PyArray_NBYTES(values) != size:
        raise ValueError(f"an operand must be {size} contiguous bytes")
    return <const char *>cnp.PyArray_DATA(values)


@cython.final
cdef class Cropper:
    cdef crop_target target
    cdef object operands, fill

    def __init__(self, size_t channels, size_t height, size_t width):
        self.target.channels, self.target.height, self.target.width = channels, height, width
        self.target.how.item_bytes = 1

    def use_fill(self, cnp.ndarray fill not None):
        self.target.fill = <const uint8_t *>data_of(fill, self.target.channels)
        self.fill = fill

    def use_float32(self, mean, std):
        size = 4 * self.target.channels
        self.target.how.steps = convert_steps(<const char *>&FULL, data_of(mean, size), data_of(std, size), NULL)
        self.target.how.kernel, self.target.how.item_bytes = convert_by_arithmetic(b"u1", b"f4"), 4
        self.operands = mean, std

    def use_table(self, cnp.ndarray table not None):
        cdef size_t item = cnp.PyArray_ITEMSIZE(table)
        if convert_by_table(item) == NULL:
            raise ValueError(f"no kernel looks up items of {item} bytes")
        self.target.how.steps = convert_steps(NULL, NULL, NULL, data_of(table, 256 * item * self.target.channels))
        self.target.how.kernel, self.target.how.item_bytes = convert_by_table(item), item
        self.operands = table

    def write(self, cnp.ndarray images not None, cnp.ndarray windows not None, uintptr_t address,
              size_t batch_bytes, int threads):
        cdef cnp.npy_intp *shape = cnp.PyArray_DIMS(images)
        cdef cnp.npy_intp *steps = cnp.PyArray_STRIDES(images)
        if cnp.PyArray_TYPE(images) != cnp.NPY_UINT8 or images.ndim != 4 or shape[3] != self.target.channels:
            raise ValueError(f"images must be uint8 of shape [N, H, W, {self.target.channels}]")
        if not cnp.PyArray_ISSIGNED(windows) or cnp.PyArray_ITEMSIZE(windows) != 8 or windows.ndim != 2:
            raise ValueError("windows must be int64 of shape [count, 4]")
        cdef size_t at, count = cnp.PyArray_DIM(windows, 0)
        cdef const crop_window *places = <const crop_window *>data_of(windows, count * sizeof(crop_window))
        for at in range(count):
            if not 0 <= places[at].image < shape[0]:
                raise IndexError(f"image {places[at].image} is not one of {shape[0]}")
            if not (-FARTHEST < places[at].top < FARTHEST and -FARTHEST < places[at].left < FARTHEST):
                raise ValueError("a window is too far from its image")
        cdef crop_source source = crop_source(
            <const uint8_t *>cnp.PyArray_DATA(images), shape[1], shape[2], steps[0], steps[1], steps[2], steps[3]
        )
        if count * self.target.channels * self.target.height * self.target.width < RELEASE_GIL_ITEMS:
            crop_images(<char *>address, &self.target, &source, places, count, batch_bytes, 1)
        else:
            with nogil:
                crop_images(<char *>address, &self.target, &source, places, count, batch_bytes, max(threads, 1))
