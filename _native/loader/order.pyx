"""The order of an epoch. It is computed where it is needed, so it takes no memory however long the epoch."""

import numpy as np

from libc.string cimport memcmp, memcpy
from libcpp.algorithm cimport upper_bound

from aiotensor._native.kernels.permutation cimport permute, seed_permutation

cdef extern from * nogil:
    """
    struct RecentRows { unsigned long long asked[7]; unsigned long long rows[256]; };
    static thread_local RecentRows recent_rows;
    """
    struct RecentRows:
        unsigned long long asked[7]
        unsigned long long rows[256]
    RecentRows recent_rows


cdef inline uint64_t position_of(const OrderState* state, uint64_t step) noexcept nogil:
    """Where a sample stands in the epoch of all ranks together. Ranks take the positions in turn."""
    while state.outer != NULL:
        state = state.outer
    if not state.given_positions.empty():
        return state.given_positions[step]
    return step * state.world_size + state.rank


cdef inline uint64_t combine(uint64_t key, uint64_t value) noexcept nogil:
    cdef uint64_t state = next_random(&key) ^ value
    return next_random(&state)


cdef uint64_t random_key(const OrderState* state, uint64_t step) noexcept nogil:
    return combine(state.key, position_of(state, step))


cdef uint64_t draw_row(const OrderState* state, uint64_t position) noexcept nogil:
    cdef const double* sums = state.cumulative_weights
    cdef uint64_t key = combine(~state.key, position)  # not the sample's own, which its crop is drawn from
    return upper_bound(sums, sums + state.length, next_uniform(&key)) - sums


cdef void rows_in_order(const OrderState* state, uint64_t step, uint64_t* rows, size_t count) noexcept nogil:
    cdef size_t i
    for i in range(count):
        rows[i] = (step + i) * state.world_size + state.rank
        if rows[i] >= state.length:  # the padding of uneven="repeat"
            rows[i] %= state.length


cdef void shuffled_rows(const OrderState* state, uint64_t step, uint64_t* rows, size_t count) noexcept nogil:
    # A thread gathers the columns of a batch one after another, so it keeps its last answer for the next.
    cdef RecentRows* recent = &recent_rows
    cdef unsigned long long asked[7]
    asked[:] = [state.length, state.seed, state.epoch, state.rank, state.world_size, step, count]
    cdef size_t nbytes = count * sizeof(uint64_t)
    if memcmp(asked, recent.asked, sizeof(asked)) == 0:
        memcpy(rows, recent.rows, nbytes)
        return
    rows_in_order(state, step, rows, count)
    permute(&state.permutation, rows, count)
    if nbytes <= sizeof(recent.rows):
        memcpy(recent.asked, asked, sizeof(asked))
        memcpy(recent.rows, rows, nbytes)


cdef void locate(const OrderState* state, uint64_t step, uint64_t* rows, size_t count) noexcept nogil:
    cdef size_t i
    if state.outer != NULL:
        locate(state.outer, step, rows, count)
        for i in range(count if state.selection != NULL else 0):
            rows[i] = state.selection[rows[i]]
    elif not state.given_rows.empty():
        for i in range(count):
            rows[i] = state.given_rows[step + i]
    elif state.cumulative_weights != NULL:
        for i in range(count):
            rows[i] = draw_row(state, (step + i) * state.world_size + state.rank)
    elif state.shuffled:
        shuffled_rows(state, step, rows, count)
    else:
        rows_in_order(state, step, rows, count)


cdef class SampleOrder:
    """One rank's order in one epoch. `cumulative_weights` rise to exactly 1."""

    def __init__(
        self, uint64_t length, uint64_t rank=0, uint64_t world_size=1, bint shuffled=False, uint64_t seed=0,
        uint64_t epoch=0, const double[::1] cumulative_weights=None,
    ):
        self.state.length = length
        self.state.rank = rank
        self.state.world_size = world_size
        self.state.seed = seed
        self.state.epoch = epoch
        self.state.key = combine(seed, epoch)
        if cumulative_weights is not None and length:
            self.kept = cumulative_weights
            self.state.cumulative_weights = &cumulative_weights[0]
        elif shuffled and length > 1:
            self.state.shuffled = True
            seed_permutation(&self.state.permutation, length, seed, epoch)

    def of_rows(self, rows, positions):
        """An order of just these rows, which stand at these positions of the same epoch."""
        cdef SampleOrder order = SampleOrder.__new__(SampleOrder)
        order.state.key = self.state.key
        order.state.given_rows = rows
        order.state.given_positions = positions
        return order

    def through(self, const int64_t[::1] selection not None):
        """The order that has row `selection[row]` wherever this one has `row`."""
        cdef SampleOrder order = SampleOrder.__new__(SampleOrder)
        order.kept = (self, selection)
        order.state.key = self.state.key
        order.state.outer = &self.state
        order.state.selection = &selection[0]
        return order

    def redrawn(self, uint64_t number):
        """The same rows, with other random choices for each `number`."""
        cdef SampleOrder order = SampleOrder.__new__(SampleOrder)
        order.kept = self
        order.state.key = combine(self.state.key, number)
        order.state.outer = &self.state
        return order

    def rows(self, uint64_t step, size_t count):
        rows = np.empty(count, np.int64)
        cdef int64_t[::1] filled = rows
        if count:
            locate(&self.state, step, <uint64_t*>&filled[0], count)
        return rows

    def positions(self, uint64_t step, size_t count):
        cdef size_t i
        return [position_of(&self.state, step + i) for i in range(count)]

    def random_key(self, uint64_t step):
        return random_key(&self.state, step)
