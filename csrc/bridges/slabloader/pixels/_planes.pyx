# distutils: sources = csrc/copy.c csrc/pixels/affine.c csrc/pixels/colours.c csrc/pixels/filters.c csrc/pixels/kernels.c csrc/pixels/kernels_avx2.c csrc/pixels/kernels_avx512.c csrc/pixels/kernels_neon.c
# distutils: libraries = m
# distutils: extra_compile_args = -fno-trapping-math
"""Bridge to planes.h. Each function checks its arrays, and returns a new one."""

cimport numpy as cnp
from libc.stdint cimport int64_t, uint8_t

import numpy as np

cnp.import_array()

cdef extern from "pixels/planes.h" nogil:
    enum: WIDEST_BLUR
    ctypedef struct image:
        const uint8_t *base
        int64_t height, width, channels, line_step, pixel_step, channel_step
    void planes_grey(uint8_t *, const uint8_t *, int64_t)
    void planes_to_hsv(uint8_t *, const uint8_t *, int64_t)
    void planes_from_hsv(uint8_t *, const uint8_t *, int64_t)
    void plane_blend(uint8_t *, const uint8_t *, const uint8_t *, int64_t, float)
    void plane_look_up(uint8_t *, const uint8_t *, int64_t, const uint8_t *)
    void plane_histogram(int64_t *, const uint8_t *, int64_t)
    void plane_normalize(float *, const float *, int64_t, float, float)
    void plane_smooth(uint8_t *, const uint8_t *, int64_t, int64_t)
    bint plane_blur(uint8_t *, const uint8_t *, int64_t, int64_t, float)
    bint planes_affine(uint8_t *, int64_t, int64_t, image, const double *, bint)

cdef enum:
    LONGEST = 1 << 14  # Positions within a plane then fit 32 bits.

LONGEST_SIDE, LARGEST_RADIUS = LONGEST, WIDEST_BLUR


cdef image planes_of(cnp.ndarray array, int channels=0) except *:
    if array is None or cnp.PyArray_TYPE(array) != cnp.NPY_UINT8 or array.ndim != 3 or not cnp.PyArray_ISCARRAY_RO(array):
        raise ValueError("planes must be a contiguous array of [C, H, W]")
    cdef int64_t height = array.shape[1], width = array.shape[2]
    if not (0 < height <= LONGEST and 0 < width <= LONGEST) or channels and array.shape[0] != channels:
        raise ValueError(f"planes cannot have the shape {(<object>array).shape} here")
    return image(bytes_of(array), height, width, array.shape[0], width, 1, height * width)


cdef inline uint8_t *bytes_of(cnp.ndarray array) noexcept nogil:
    return <uint8_t *>cnp.PyArray_DATA(array)


cdef cnp.ndarray like(image planes, int64_t channels):
    cdef cnp.npy_intp[3] shape = [channels, planes.height, planes.width]
    return cnp.PyArray_EMPTY(3, shape, cnp.NPY_UINT8, 0)


def grey(planes):
    cdef image src = planes_of(planes, 3)
    planes_grey(bytes_of(result := like(src, 1)), src.base, src.channel_step)
    return result


def to_hsv(planes):
    cdef image src = planes_of(planes, 3)
    planes_to_hsv(bytes_of(result := like(src, 3)), src.base, src.channel_step)
    return result


def from_hsv(planes):
    cdef image src = planes_of(planes, 3)
    planes_from_hsv(bytes_of(result := like(src, 3)), src.base, src.channel_step)
    return result


def blend(first, second, double alpha):
    cdef image src = planes_of(first), other = planes_of(second)
    if first.shape != second.shape or not -1e6 < alpha < 1e6:
        raise ValueError(f"planes of {first.shape} and {second.shape} cannot be blended by {alpha}")
    plane_blend(bytes_of(result := like(src, src.channels)), src.base, other.base, src.channels * src.channel_step, alpha)
    return result


def look_up(planes, bytes tables not None):
    cdef image src = planes_of(planes)
    cdef int64_t at, size = src.channel_step
    if len(tables) != 256 * src.channels:
        raise ValueError(f"{src.channels} planes need {256 * src.channels} levels, and not {len(tables)}")
    cdef cnp.ndarray result = like(src, src.channels)
    for at in range(src.channels):
        plane_look_up(bytes_of(result) + at * size, src.base + at * size, size, <const uint8_t *>tables + 256 * at)
    return result


def histogram(planes):
    cdef image src = planes_of(planes)
    cdef cnp.ndarray counts = np.empty(256 * src.channels, np.int64)
    cdef int64_t at
    for at in range(src.channels):
        plane_histogram(<int64_t *>bytes_of(counts) + 256 * at, src.base + at * src.channel_step, src.channel_step)
    return counts.tolist()


def normalize(size_t dst, size_t src, int64_t size, means, deviations):
    cdef int64_t at
    for at in range(len(means)):
        plane_normalize(<float *>dst + at * size, <const float *>src + at * size, size, means[at], deviations[at])


def smooth(planes):
    cdef image src = planes_of(planes)
    cdef cnp.ndarray result = like(src, src.channels)
    cdef int64_t at, size = src.channel_step
    for at in range(src.channels):
        plane_smooth(bytes_of(result) + at * size, src.base + at * size, src.height, src.width)
    return result


def blur(planes, double radius):
    cdef image src = planes_of(planes)
    cdef cnp.ndarray result = like(src, src.channels)
    cdef uint8_t *dst = bytes_of(result)
    cdef int64_t at, size = src.channel_step
    cdef bint has_memory = True
    if not 0 <= radius <= WIDEST_BLUR:
        raise ValueError(f"a blur cannot have the radius {radius}")
    with nogil:
        for at in range(src.channels):
            has_memory &= plane_blur(dst + at * size, src.base + at * size, src.height, src.width, radius)
    if not has_memory:
        raise MemoryError
    return result


def affine(planes, size, coefficients, bint is_bicubic, fill):
    cdef image src = planes_of(planes)
    cdef double[6] matrix = coefficients
    cdef cnp.ndarray result = np.empty((src.channels, *size), np.uint8)
    cdef image dst = planes_of(result)
    cdef bint has_memory
    result[:] = np.array(fill, np.uint8)[:, None, None]
    with nogil:
        has_memory = planes_affine(<uint8_t *>dst.base, dst.height, dst.width, src, matrix, is_bicubic)
    if not has_memory:
        raise MemoryError
    return result
