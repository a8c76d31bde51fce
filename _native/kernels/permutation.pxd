from libc.stdint cimport uint8_t, uint16_t, uint64_t
from libcpp.vector cimport vector


cdef enum:
    PERMUTATION_ROUNDS = 8
    PERMUTATION_TABLE = 256


cdef cppclass Permutation:
    uint64_t length
    uint8_t table[PERMUTATION_TABLE]  # the whole order, if it fits; the fields below serve otherwise
    uint64_t keys[PERMUTATION_ROUNDS]
    uint64_t rows
    unsigned int column_bits
    vector[uint16_t] shifts  # of each line in each round, if they are few


cdef void seed_permutation(
    Permutation* permutation, uint64_t length, uint64_t seed, uint64_t epoch
) noexcept nogil

# Replaces each of `count` positions, all below the length, with the index that the permutation puts there.
cdef void permute(const Permutation* permutation, uint64_t* positions, size_t count) noexcept nogil
