"""The positions that an indexed copy picks along one axis."""

import numpy as np

cdef enum:
    SPARSEST = 512  # a bitmap of the axis is made only if it has at most this many bits for each position


cdef inline uint64_t bit_of(int64_t position) noexcept:
    return <uint64_t>1 << (position & 63)


cdef inline bint is_marked(const vector[uint64_t]& picked, int64_t position) noexcept:
    return picked[position >> 6] & bit_of(position) != 0


cdef class Index:
    """Takes over a one-dimensional int64 array. Negative positions count from the end of the axis.

    Raises IndexError, with a position that is out of range as its argument.
    """

    def __cinit__(self, array, int64_t extent):
        cdef int64_t[::1] given = array
        cdef int64_t position, lowest = extent, highest = -1
        cdef size_t i
        self.array = array
        self.extent = extent
        self.length = given.shape[0]
        if self.length == 0:
            return
        self.positions = &given[0]
        for i in range(self.length):
            position = self.positions[i]
            if position < 0:
                if position < -extent:
                    raise IndexError(position)
                position = self.positions[i] = position + extent
            lowest, highest = min(lowest, position), max(highest, position)
        if highest >= extent:
            raise IndexError(highest)
        self.lowest, self.highest = lowest, highest

    cdef Index take(self, places):
        return Index(self.array[places], self.extent)

    cdef object last_places(self):
        """Where in the index each position comes for the last time. None if no position comes twice."""
        if self.length < 2:
            return None
        if self.extent > SPARSEST * self.length:
            places = self.length - 1 - np.unique(self.array[::-1], return_index=True)[1]
            return None if len(places) == self.length else places
        cdef vector[uint64_t] picked
        if not self.mark(picked):
            return None
        places = np.empty(self.length, np.int64)
        cdef int64_t[::1] found = places
        cdef size_t i, first = self.length
        for i in reversed(range(self.length)):
            found[first - 1] = i  # kept only if its bit is still set, which takes no branch
            first -= is_marked(picked, self.positions[i])
            picked[self.positions[i] >> 6] &= ~bit_of(self.positions[i])
        return places[first:]

    cdef bint mark(self, vector[uint64_t]& picked) except -1:
        """Set a bit for each position, and say whether any came twice."""
        cdef bint repeated = False
        cdef size_t i
        picked.resize(self.extent // 64 + 1)
        for i in range(self.length):
            repeated |= is_marked(picked, self.positions[i])
            picked[self.positions[i] >> 6] |= bit_of(self.positions[i])
        return repeated

    cdef bint meets(self, Index other) except -1:
        """Whether the two, which pick from one axis, have a position in common."""
        cdef vector[uint64_t] picked
        cdef size_t i
        if self.extent > SPARSEST * self.length:
            return np.isin(self.array, other.array).any()
        self.mark(picked)
        for i in range(other.length):
            if is_marked(picked, other.positions[i]):
                return True
        return False
