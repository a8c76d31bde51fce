from libc.stdint cimport uint64_t


cdef struct Permutation:
    uint64_t length


cdef void seed_permutation(
    Permutation* permutation, uint64_t length, uint64_t seed, uint64_t epoch
) noexcept nogil

# Replaces each of `count` positions, all below the length, with the index that the permutation puts there.
cdef void permute(const Permutation* permutation, uint64_t* positions, size_t count) noexcept nogil
