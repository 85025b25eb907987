"""Fills a Mersenne Twister ten times sooner than Python or NumPy seed one. seeds.py has the same in NumPy."""

from cpython.bytes cimport PyBytes_FromStringAndSize
from libc.stdint cimport uint64_t

cdef enum:
    WORDS = 312


cdef inline uint64_t scramble(uint64_t value) noexcept:
    value = (value ^ value >> 30) * 0xBF58476D1CE4E5B9ULL
    value = (value ^ value >> 27) * 0x94D049BB133111EBULL
    return value ^ value >> 31


def twister_words(uint64_t key, uint64_t position):
    cdef uint64_t words[WORDS]
    cdef uint64_t at
    for at in range(<uint64_t>WORDS):
        words[at] = scramble(key + (position * WORDS + at) * 0x9E3779B97F4A7C15ULL)
    return PyBytes_FromStringAndSize(<char *>words, sizeof(words))
