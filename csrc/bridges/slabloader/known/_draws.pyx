# distutils: sources = csrc/draws.c
# distutils: libraries = m
"""Bridge to draws.c. See _draws.pyi."""

import torch

cimport cython
cimport numpy as cnp
from libc.math cimport NAN
from libc.stdint cimport int32_t, int64_t, uint32_t, uint64_t
from libc.string cimport memcpy

cnp.import_array()

cdef extern from "draws.h":
    enum: TWISTER_WORDS, PLAN_COLUMNS
    ctypedef struct twister:
        uint32_t state[TWISTER_WORDS]
        int position
        int64_t taken
        uint32_t last
        bint is_fused
    ctypedef enum move_kind:
        MOVE_PAD, MOVE_CENTER_CROP, MOVE_RANDOM_CROP, MOVE_RANDOM_BOX, MOVE_GIVEN_BOX
        MOVE_RESIZE, MOVE_RESIZE_SHORT, MOVE_FLIP, MOVE_TO_TENSOR, MOVE_END_STAGE
    ctypedef enum padding_rule:
        PADS_NEVER, PADS_ONCE, PADS_AGAIN
    ctypedef struct move:
        move_kind kind
        padding_rule pads
        int whole[4]
        double real[6]
    ctypedef struct chain:
        const move *moves
        int count
        float (*exp)(float) noexcept
        int given[4]
    void twister_seed(twister *, uint32_t)
    float twister_uniform(twister *, float, float)
    bint chain_plan(const chain *, twister *, int, int, int32_t *, int64_t, int32_t *, uint64_t *)

cdef enum:
    # In the bytes of torch.Generator.get_state(): one more than the words left, and the words in 64 bits each.
    LEFT_AT = 8
    WORDS_AT = 24

cdef dict KINDS = {
    "pad": MOVE_PAD,
    "center_crop": MOVE_CENTER_CROP,
    "random_crop": MOVE_RANDOM_CROP,
    "random_box": MOVE_RANDOM_BOX,
    "given_box": MOVE_GIVEN_BOX,
    "resize": MOVE_RESIZE,
    "resize_short": MOVE_RESIZE_SHORT,
    "flip": MOVE_FLIP,
    "to_tensor": MOVE_TO_TENSOR,
    "end_stage": MOVE_END_STAGE,
}
cdef dict RULES = {"never": PADS_NEVER, "once": PADS_ONCE, "again": PADS_AGAIN}
cdef list interruption = []  # what torchs_exp() could not raise through C


cdef float torchs_exp(float value) noexcept:
    try:
        return torch.exp(torch.full((1,), value, dtype=torch.float32)).item()
    except BaseException as error:
        interruption.append(error)
        return NAN


@cython.final
cdef class Twister:
    cdef twister own

    def __init__(self, bint is_fused):
        self.own.is_fused = is_fused

    @property
    def taken(self):
        return self.own.taken

    @property
    def last(self):
        return self.own.last

    def seed(self, uint32_t seed):
        twister_seed(&self.own, seed)

    def load(self, const unsigned char[::1] state):
        cdef int32_t left = 0
        cdef uint64_t word
        cdef int at
        if state.shape[0] >= WORDS_AT + 8 * TWISTER_WORDS:
            memcpy(&left, &state[LEFT_AT], sizeof(left))
        if not 1 <= left <= TWISTER_WORDS:
            raise ValueError("this is not the state of a Mersenne Twister as torch stores it")
        cdef const unsigned char *words = &state[WORDS_AT]
        for at in range(<int>TWISTER_WORDS):
            memcpy(&word, words + 8 * at, sizeof(word))
            self.own.state[at] = <uint32_t>word
        self.own.position = TWISTER_WORDS + 1 - left

    def uniform(self, float low, float high):
        return twister_uniform(&self.own, low, high)


@cython.final
cdef class Planner:
    cdef bytearray memory
    cdef chain own
    cdef int stages

    def __init__(self, moves):
        self.memory = bytearray(len(moves) * sizeof(move))
        cdef move *step = <move *><char *>self.memory
        self.own.moves, self.own.count, self.own.exp = step, len(moves), torchs_exp
        for kind, whole, real, pads in moves:
            step.kind, step.pads = KINDS[kind], RULES[pads]
            step.whole = [*whole, 0, 0, 0, 0][:4]
            step.real = [*real, 0, 0, 0, 0, 0, 0][:6]
            self.stages += step.kind == MOVE_END_STAGE
            step += 1
        if not self.stages or step[-1].kind != MOVE_END_STAGE:
            raise ValueError("the last move must end a stage")

    def plan(self, Twister random not None, int height, int width, sources, seeds=None, box=None):
        cdef const int64_t[::1] rows = sources
        cdef cnp.npy_intp[3] shape = [self.stages, rows.shape[0], PLAN_COLUMNS]
        cdef cnp.ndarray plans = cnp.PyArray_ZEROS(3, shape, cnp.NPY_INT32, 0)
        cdef cnp.npy_intp[2] sizes_shape = [self.stages, 2]
        cdef cnp.ndarray sizes = cnp.PyArray_ZEROS(2, sizes_shape, cnp.NPY_INT32, 0)
        cdef int32_t *plan = <int32_t *>cnp.PyArray_DATA(plans)
        cdef int32_t *size = <int32_t *>cnp.PyArray_DATA(sizes)
        cdef uint64_t history = 0
        cdef chain steps = self.own
        cdef Py_ssize_t row
        if box is not None:
            steps.given = box
        for row in range(rows.shape[0]):
            if seeds is not None:
                twister_seed(&random.own, seeds[row])
            if not chain_plan(&steps, &random.own, height, width, plan, shape[1] * PLAN_COLUMNS, size, &history):
                if interruption:
                    raise interruption.pop()
                return None
            plan[0] = rows[row]
            plan += PLAN_COLUMNS
        return plans, sizes.tolist(), history
