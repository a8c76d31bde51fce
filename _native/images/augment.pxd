from libc.stdint cimport int64_t, uint8_t, uint64_t
from libcpp.vector cimport vector

from aiotensor._native.loader.order cimport next_random, next_uniform


cdef extern from "images/operations.h" namespace "images" nogil:
    enum Interpolation:
        NEAREST

    enum Operation:
        ERASE

    struct Planes:
        uint8_t* data
        size_t height
        size_t width
        size_t channels

    struct Settings:
        size_t radius_x
        size_t radius_y
        Interpolation interpolation
        uint8_t fill[3]

    bint operate(Planes image, Operation operation, double amount, const Settings& settings)


cdef cppclass Choice:
    Operation operation
    vector[double] amounts  # one is drawn; or with `is_range`, a number between the two
    bint is_range


cdef cppclass Step:
    size_t number  # its place in the recipe, which its draws depend on
    double probability
    vector[Choice] choices
    size_t picks  # how many of those are drawn, with replacement; 0 for all, in a random order
    Settings settings
    double ratio[2]  # ERASE: of the box's height to its width
    vector[uint8_t] levels  # ERASE: 256 for each channel, of which each pixel draws one


ctypedef vector[Step] StepList


cdef class Steps:
    cdef StepList steps


# `key` is the view's. False if there is no memory.
cdef bint apply_steps(const StepList* steps, Planes image, uint64_t key) noexcept nogil


cdef inline uint64_t derived_key(uint64_t key, uint64_t number) noexcept nogil:
    # Resumed runs depend on what it gives.
    cdef uint64_t state = next_random(&key) ^ number
    return next_random(&state)


cdef inline uint64_t view_key(uint64_t key, uint64_t view) noexcept nogil:
    return derived_key(key, view) if view else key


cdef inline int64_t up_to(uint64_t* random, int64_t most) noexcept nogil:
    return next_random(random) % <uint64_t>(most + 1)


cdef inline double between(uint64_t* random, double low, double high) noexcept nogil:
    return low + (high - low) * next_uniform(random)
