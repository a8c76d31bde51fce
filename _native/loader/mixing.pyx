"""The endless order of a mix: whose turn each row is, and which of that source's rows it takes.

Turns go by earliest deadline first. With a share s, a source's nth turn may not come before (n - 1) / s rows
have passed, and is due after n / s. So at every point, each source is less than one row from its share.
Stored loader states depend on this order.
"""

cimport cython
from libc.stdint cimport UINT64_MAX, uint64_t
from libcpp.vector cimport vector

from aiotensor._native.kernels.permutation cimport Permutation, permute, seed_permutation
from aiotensor._native.loader.order cimport SampleOrder, next_random

cdef extern from *:
    ctypedef unsigned long long uint128_t "unsigned __int128"


cdef enum:
    AHEAD = 16  # rows of a source that are found together, which is quicker for each


cdef struct Turns:
    uint64_t weight
    uint64_t count
    uint64_t earliest  # the rows that must pass before the next turn
    uint64_t due  # the rows by which it must have come, rounded down
    uint64_t due_rest  # what that rounding left out, times `weight`
    uint64_t gap  # from one turn to the next, in the same two parts
    uint64_t gap_rest


cdef cppclass Source:
    uint64_t first_row
    uint64_t size
    uint64_t before  # rows that it had given when the turns began
    uint64_t seed
    uint64_t shuffled_pass  # the one that `permutation` is for
    Permutation permutation
    uint64_t first_found  # `found` has the rows that it gives from this count on
    size_t found_count
    uint64_t found[AHEAD]


cdef void find_rows(Source* source, uint64_t given, bint shuffled) noexcept nogil:
    cdef uint64_t passes = given // source.size, row = given % source.size
    cdef size_t i
    source.first_found, source.found_count = given, min(source.size - row, <uint64_t>AHEAD)
    for i in range(source.found_count):
        source.found[i] = row + i
    if shuffled:
        if passes != source.shuffled_pass:
            source.shuffled_pass = passes
            source.permutation.shifts.clear()
            seed_permutation(&source.permutation, source.size, source.seed, passes)
        permute(&source.permutation, source.found, source.found_count)


@cython.final
cdef class MixOrder:
    """The sources' rows are numbered end to end. `weights` are integers, with a sum below 2**62.

    Each source has given `before` rows already, and goes on from there.
    """

    cdef vector[Turns] turns
    cdef vector[Source] sources
    cdef uint64_t total
    cdef uint64_t clock  # the turns of all sources so far
    cdef bint shuffled

    def __cinit__(self, sizes, weights, before, bint shuffled, uint64_t seed):
        cdef Source* source
        cdef uint64_t first_row = 0
        self.total, self.shuffled = sum(weights), shuffled
        self.turns.resize(len(sizes))
        self.sources.resize(len(sizes))
        for i in range(len(sizes)):
            self.turns[i].weight = weights[i]
            source = &self.sources[i]
            source.first_row, source.size, source.before = first_row, sizes[i], before[i]
            source.seed, source.shuffled_pass, source.found_count = next_random(&seed), UINT64_MAX, 0
            first_row += source.size
        self.restore([0] * len(sizes))

    def counts(self):
        """The turns that each source has had."""
        return [self.turns[i].count for i in range(self.turns.size())]

    def restore(self, counts):
        cdef Turns* turns
        self.clock = sum(counts)
        for i in range(self.turns.size()):
            turns = &self.turns[i]
            turns.count, turns.earliest = counts[i], UINT64_MAX
            if turns.weight:
                turns.gap, turns.gap_rest = self.total // turns.weight, self.total % turns.weight
                turns.earliest = <uint128_t>turns.count * self.total // turns.weight
                turns.due = <uint128_t>(turns.count + 1) * self.total // turns.weight
                turns.due_rest = <uint128_t>(turns.count + 1) * self.total % turns.weight

    def seek(self, clock):
        """Go to where `clock` turns have passed, in about as many steps as lie between the rarest turns."""
        # Two orders that keep the shares differ only until every turn that was open has fallen due. So it
        # is enough to begin that far back, with each source at its share.
        weights = [self.turns[i].weight for i in range(self.turns.size())]
        start = min([clock * weight // self.total * self.total // weight for weight in weights if weight])
        self.restore([start * weight // self.total for weight in weights])
        cdef uint64_t end = clock, least = max(start - 1, 0)
        with nogil:
            while self.clock < end:
                self.take_turn(max(self.clock, least))

    cdef size_t take_turn(self, uint64_t now) noexcept nogil:
        cdef Turns* turns = self.turns.data()
        cdef size_t i, chosen = 0
        cdef uint64_t due, soonest = UINT64_MAX
        for i in range(self.turns.size()):
            due = (turns[i].due + (turns[i].due_rest != 0)) | -<uint64_t>(turns[i].earliest > now)
            chosen = i if due < soonest else chosen
            soonest = min(due, soonest)
        turns += chosen
        turns.count += 1
        turns.earliest = turns.due
        turns.due += turns.gap
        turns.due_rest += turns.gap_rest
        if turns.due_rest >= turns.weight:
            turns.due += 1
            turns.due_rest -= turns.weight
        self.clock += 1
        return chosen

    cdef uint64_t last_row_of(self, size_t index) noexcept nogil:
        cdef Source* source = &self.sources[index]
        cdef uint64_t given = source.before + self.turns[index].count - 1
        if given - source.first_found >= source.found_count:
            find_rows(source, given, self.shuffled)
        return source.first_row + source.found[given - source.first_found]

    def take(
        self, SampleOrder epoch not None, uint64_t position, size_t batches, size_t batch_size, size_t rank,
        size_t world_size,
    ):
        """One rank's order for the next `batches`, and `counts()` after each.

        They begin at `position` of `epoch`, whose random choices they have.
        """
        cdef SampleOrder order = epoch.of_rows((), ())
        cdef size_t i, index, first = rank * batch_size
        counts = []
        for _ in range(batches):
            for i in range(batch_size * world_size):
                index = self.take_turn(self.clock)
                if first <= i < first + batch_size:
                    order.state.given_rows.push_back(self.last_row_of(index))
                    order.state.given_positions.push_back(position)
                position += 1
            counts.append(self.counts())
        return order, counts
