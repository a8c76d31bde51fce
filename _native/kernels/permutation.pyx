"""A keyed permutation of 0..length-1 that needs no array of indices.

Saved loader states depend on the order, so nothing here may change what a key gives.

The indices are laid out in a near-square grid whose width is a power of two. Rounds take turns to rotate
every row, then every column, by a keyed amount: a Feistel network. An index that lands on one of the few
cells past the length goes through again. The rounds add where most such networks use exclusive or, which
would give even permutations only. A tiny grid mixes slowly, so short lengths are shuffled outright.
"""

from cpython.buffer cimport PyBUF_WRITABLE, PyBuffer_Release, PyObject_GetBuffer
from libc.stdint cimport uint8_t, uint16_t, uint64_t

import numpy as np


cdef enum:
    LANES = 16  # indices that go through the rounds together, so that their multiplications overlap
    FEW_LINES = 4096  # up to here every shift fits in the cache, where finding one is quicker than hashing


cdef inline uint64_t mix(uint64_t value) noexcept nogil:
    # The finaliser of SplitMix64.
    value = (value ^ (value >> 30)) * 0xBF58476D1CE4E5B9ULL
    value = (value ^ (value >> 27)) * 0x94D049BB133111EBULL
    return value ^ (value >> 31)


cdef inline uint64_t draw(uint64_t* state) noexcept nogil:
    state[0] += 0x9E3779B97F4A7C15ULL
    return mix(state[0])


cdef inline uint64_t rotation(uint64_t line, uint64_t key) noexcept nogil:
    # 32 bits that depend on every bit of the line and of the key.
    cdef uint64_t value = (line ^ key) * 0xBF58476D1CE4E5B9ULL
    return ((value ^ (value >> 32)) * 0x94D049BB133111EBULL) >> 32


cdef inline uint64_t row_shift(const Permutation* permutation, size_t turn, uint64_t line) noexcept nogil:
    return rotation(line, permutation.keys[turn]) & ((<uint64_t>1 << permutation.column_bits) - 1)


cdef inline uint64_t column_shift(const Permutation* permutation, size_t turn, uint64_t line) noexcept nogil:
    return (rotation(line, permutation.keys[turn + 1]) * permutation.rows) >> 32


cdef inline uint64_t wrapped(uint64_t row, uint64_t height) noexcept nogil:
    return min(row, row - height)  # below the height, the difference wraps round to something larger


cdef void list_shifts(Permutation* permutation) noexcept nogil:
    cdef size_t turn, line
    for turn in range(0, <size_t>PERMUTATION_ROUNDS, 2):
        for line in range(permutation.rows):
            permutation.shifts.push_back(<uint16_t>row_shift(permutation, turn, line))
        for line in range(<size_t>1 << permutation.column_bits):
            permutation.shifts.push_back(<uint16_t>column_shift(permutation, turn, line))


cdef void seed_permutation(
    Permutation* permutation, uint64_t length, uint64_t seed, uint64_t epoch
) noexcept nogil:
    cdef uint64_t state = seed
    cdef size_t i, other
    state = draw(&state) ^ epoch
    state = draw(&state) ^ length
    state = draw(&state)
    permutation.length = length
    if length <= <uint64_t>PERMUTATION_TABLE:
        for i in range(length):
            other = ((draw(&state) >> 8) * (i + 1)) >> 56
            permutation.table[i] = <uint8_t>i
            permutation.table[i], permutation.table[other] = permutation.table[other], permutation.table[i]
        return
    for i in range(<size_t>PERMUTATION_ROUNDS):
        permutation.keys[i] = draw(&state)
    permutation.column_bits = 1
    while (length - 1) >> permutation.column_bits >> (permutation.column_bits + 1):
        permutation.column_bits += 1
    permutation.rows = ((length - 1) >> permutation.column_bits) + 1
    if permutation.rows <= <uint64_t>FEW_LINES:  # there are no more columns than rows, but for rounding
        list_shifts(permutation)


cdef inline void scramble(const Permutation* permutation, uint64_t* cells, size_t count) noexcept nogil:
    cdef uint64_t rows[LANES]
    cdef uint64_t columns[LANES]
    cdef unsigned int bits = permutation.column_bits
    cdef uint64_t mask = (<uint64_t>1 << bits) - 1, height = permutation.rows
    cdef const uint16_t* shifts = permutation.shifts.const_data()
    cdef size_t i, turn
    for i in range(count):
        rows[i], columns[i] = cells[i] >> bits, cells[i] & mask
    for turn in range(0, <size_t>PERMUTATION_ROUNDS, 2):
        if permutation.shifts.empty():
            for i in range(count):
                columns[i] = (columns[i] + row_shift(permutation, turn, rows[i])) & mask
                rows[i] = wrapped(rows[i] + column_shift(permutation, turn, columns[i]), height)
        else:
            for i in range(count):
                columns[i] = (columns[i] + shifts[rows[i]]) & mask
                rows[i] = wrapped(rows[i] + shifts[height + columns[i]], height)
            shifts += height + mask + 1
    for i in range(count):
        cells[i] = (rows[i] << bits) | columns[i]


cdef void permute(const Permutation* permutation, uint64_t* positions, size_t count) noexcept nogil:
    cdef size_t i, step
    if permutation.length <= <uint64_t>PERMUTATION_TABLE:
        for i in range(count):
            positions[i] = permutation.table[positions[i]]
        return
    while count:
        step = min(count, <size_t>LANES)
        scramble(permutation, positions, step)
        for i in range(step):
            while positions[i] >= permutation.length:
                scramble(permutation, positions + i, 1)
        positions += step
        count -= step


def permuted(uint64_t length, uint64_t seed, uint64_t epoch, positions):
    """Return, in a new array, the indices that the permutation puts at `positions`."""
    cdef Permutation permutation
    cdef Py_buffer view
    indices = np.array(positions, dtype=np.uint64, order="C")
    if indices.size == 0:
        return indices
    if indices.max() >= length:
        raise IndexError(f"permuted: position {indices.max()} is not below the length, {length}")
    PyObject_GetBuffer(indices, &view, PyBUF_WRITABLE)
    with nogil:
        seed_permutation(&permutation, length, seed, epoch)
        permute(&permutation, <uint64_t*>view.buf, view.len // sizeof(uint64_t))
    PyBuffer_Release(&view)
    return indices
