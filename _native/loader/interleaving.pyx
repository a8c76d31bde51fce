"""Writes one tensor of a batch from several gathers, each of which has some of its samples."""

from libc.string cimport memcpy
from libcpp.algorithm cimport lower_bound
from libcpp.vector cimport vector

from aiotensor._native.core.failure cimport Failure
from aiotensor._native.executor.host_kernel cimport CUSTOM, HostKernel
from aiotensor._native.loader.gather cimport Gather

cdef enum:
    PIECE_BYTES = 128 << 10  # which stay in the cache until they are moved to their places


cdef cppclass Strand:
    HostKernel* kernel
    size_t units_per_sample
    size_t step  # of its first sample, in its own order
    vector[size_t] places  # of its samples in the batch, rising


cdef cppclass Interleaving(HostKernel):
    # Its units are the samples of one batch.
    vector[Strand] strands


cdef Failure* run_interleaving(
    HostKernel* kernel, char* target, const char* source, size_t position, size_t count, bint streaming
) noexcept nogil:
    cdef vector[Strand]* strands = &(<Interleaving*>kernel).strands
    cdef size_t index, i, first, stop, piece, units, size = kernel.target_size
    cdef size_t most = max(PIECE_BYTES // size, <size_t>1)
    cdef const size_t* places
    cdef Strand* strand
    cdef Failure* failure
    cdef vector[char] written
    written.resize(min(most, count) * size)
    for index in range(strands.size()):
        strand = &strands[0][index]
        places, units = strand.places.const_data(), strand.units_per_sample
        first = lower_bound(places, places + strand.places.size(), position) - places
        stop = lower_bound(places, places + strand.places.size(), position + count) - places
        while first < stop:
            piece = min(most, stop - first)
            failure = strand.kernel.run(
                strand.kernel, written.data(), NULL, (strand.step + first) * units, piece * units, False
            )
            if failure != NULL:
                return failure
            for i in range(piece):
                memcpy(target + (places[first + i] - position) * size, written.data() + i * size, size)
            first += piece
    return NULL


cdef class InterleavedGather(Gather):
    """`gathers` agree in shape and dtype. Each writes its samples, from its step on, to its `places`."""

    cdef Interleaving interleaving
    cdef object kept

    def __cinit__(self, list gathers not None, steps, places):
        cdef Interleaving* interleaving = &self.interleaving
        cdef Gather gather = gathers[0]
        cdef Strand* strand
        self.kept, self.guards = gathers, []
        self.sample_shape, self.dtype, self.units_per_sample = gather.sample_shape, gather.dtype, 1
        self.kernel = interleaving
        interleaving.kind = CUSTOM
        interleaving.run = run_interleaving
        interleaving.target_size = max(gather.units_per_sample * gather.kernel.target_size, <size_t>1)
        interleaving.strands.resize(len(gathers))
        for index, gather in enumerate(gathers):
            strand = &interleaving.strands[index]
            strand.kernel, strand.units_per_sample = gather.kernel, gather.units_per_sample
            strand.step, strand.places = steps[index], places[index]
            self.guards += gather.guards or ()
            interleaving.reads_files |= gather.kernel.reads_files
            interleaving.weight = max(interleaving.weight, gather.units_per_sample * gather.kernel.weight)
        interleaving.weight += interleaving.target_size
