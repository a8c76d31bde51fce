from libc.stdint cimport int64_t, uint64_t
from libcpp.vector cimport vector

from aiotensor._native.kernels.permutation cimport Permutation


cdef cppclass OrderState:
    # Which row of the data comes at each step of one rank's epoch. Step 0 is that rank's first sample.
    uint64_t length
    uint64_t rank
    uint64_t world_size
    uint64_t key  # made from the seed and the epoch
    bint shuffled
    Permutation permutation
    uint64_t seed
    uint64_t epoch
    const double* cumulative_weights  # NULL, or rows are drawn by these, with replacement
    vector[uint64_t] given_rows  # if not empty, these stand in for all of the above but the key
    vector[uint64_t] given_positions
    const OrderState* outer  # NULL, or it picks among the rows in `selection`, and the rest is unused
    const int64_t* selection  # NULL if the rows are those of `outer`


cdef class SampleOrder:
    cdef OrderState state
    cdef object kept


# These need no lock and no GIL.
cdef void locate(const OrderState* state, uint64_t step, uint64_t* rows, size_t count) noexcept nogil
# The seed of that sample's random choices: a function of the loader's seed, the epoch, and the sample's
# position in the epoch of all ranks together.
cdef uint64_t random_key(const OrderState* state, uint64_t step) noexcept nogil


cdef inline uint64_t next_random(uint64_t* state) noexcept nogil:
    # SplitMix64. Stored loader states depend on what it gives.
    state[0] += 0x9E3779B97F4A7C15ULL
    cdef uint64_t value = (state[0] ^ (state[0] >> 30)) * 0xBF58476D1CE4E5B9ULL
    value = (value ^ (value >> 27)) * 0x94D049BB133111EBULL
    return value ^ (value >> 31)


cdef inline double next_uniform(uint64_t* state) noexcept nogil:
    # From 0 up to, and not including, 1.
    return (next_random(state) >> 11) * (1.0 / 9007199254740992.0)
