"""Packs pieces of documents into rows of one length, and gathers those rows."""

import numpy as np

from cython.operator cimport dereference
from libc.stdint cimport int64_t, uint64_t
from libcpp.map cimport multimap
from libcpp.string cimport string
from libcpp.utility cimport pair
from libcpp.vector cimport vector

from aiotensor._native.core.failure cimport Failure
from aiotensor._native.executor.host_kernel cimport CUSTOM, HostKernel
from aiotensor._native.kernels.checked_cast cimport Cast, Misfit, misfit_failure, plan_cast, run_cast
from aiotensor._native.kernels.convert cimport element_size
from aiotensor._native.loader.gather cimport Gather
from aiotensor._native.loader.order cimport OrderState, SampleOrder, locate
from aiotensor._native.loader.rows cimport Found, RowTable, Shards, read_rows

cdef object INT64 = np.dtype(np.int64)


def best_fit(const int64_t[::1] sizes not None, int64_t length):
    """A row for each of `sizes` in turn: the fullest that has room. Stored loader states depend on it."""
    rows = np.empty(sizes.shape[0], np.int64)
    cdef int64_t[::1] chosen = rows
    cdef multimap[int64_t, int64_t] open_rows  # by their room; among equals, the first to get there
    cdef multimap[int64_t, int64_t].iterator fullest
    cdef int64_t room, count = 0
    cdef Py_ssize_t i
    with nogil:
        for i in range(sizes.shape[0]):
            fullest = open_rows.lower_bound(sizes[i])
            if fullest == open_rows.end():
                room, chosen[i] = length, count
                count += 1
            else:
                room, chosen[i] = dereference(fullest).first, dereference(fullest).second
                open_rows.erase(fullest)
            if room > sizes[i]:
                open_rows.insert(pair[int64_t, int64_t](room - sizes[i], chosen[i]))
    return rows


cdef struct Piece:
    int64_t document
    int64_t first  # token of the document
    int64_t size


cdef cppclass Packing(HostKernel):
    # Its units are rows, counted from step 0 of the order.
    const OrderState* order
    const int64_t* row_starts
    const Piece* pieces
    size_t length
    const Shards* documents  # NULL for positions
    Cast cast
    int64_t padding
    size_t masked


cdef struct Copy:
    int64_t* target
    size_t first
    size_t size


cdef struct Writer:
    const Cast* cast
    const Copy* next
    Misfit misfit
    Found found


cdef void copy_tokens(void* argument) noexcept nogil:
    cdef Writer* writer = <Writer*>argument
    cdef const char* source
    cdef size_t i
    for i in range(writer.found.count):
        source = writer.found.data[i] + writer.next.first * element_size(writer.cast.source)
        run_cast(writer.cast, <char*>writer.next.target, source, writer.next.size, &writer.misfit)
        writer.next += 1


cdef inline void fill(int64_t* target, size_t count, const Packing* packing) noexcept nogil:
    cdef int64_t value = packing.padding, rise = packing.documents == NULL
    cdef size_t i
    for i in range(count):
        target[i] = value
        value += rise


cdef Failure* run_packing(
    HostKernel* kernel, char* target, const char* source, size_t position, size_t count, bint streaming
) noexcept nogil:
    cdef const Packing* packing = <Packing*>kernel
    cdef int64_t* place = <int64_t*>target
    cdef const Piece* piece
    cdef int64_t index
    cdef size_t step, left, masked = packing.masked
    cdef vector[Copy] copies
    cdef OrderState documents
    documents.outer = NULL
    cdef vector[uint64_t] rows
    rows.resize(count)
    locate(packing.order, position, rows.data(), count)
    for step in range(count):
        left = packing.length
        for index in range(packing.row_starts[rows[step]], packing.row_starts[rows[step] + 1]):
            piece = &packing.pieces[index]
            if packing.documents == NULL:
                fill(place, piece.size, packing)
            else:
                fill(place, masked, packing)
                documents.given_rows.push_back(piece.document)
                copies.push_back(Copy(place + masked, piece.first + masked, piece.size - masked))
            place += piece.size
            left -= piece.size
        fill(place, left, packing)
        place += left
    if copies.empty():
        return NULL
    cdef Writer writer
    writer.cast, writer.next = &packing.cast, copies.const_data()
    writer.misfit.shown[0] = 0
    cdef Failure* failure = read_rows(
        packing.documents, &documents, 0, copies.size(), packing.length, &writer.found, copy_tokens, &writer
    )
    if failure == NULL and writer.misfit.shown[0]:
        failure = misfit_failure(string(b"Packed: a document"), &writer.misfit, string(b"int64"))
    if failure != NULL:
        failure.seen = True  # it is raised in the place of its batch
    return failure


cdef class PackedGather(Gather):
    """Row r is `pieces[row_starts[r]:row_starts[r + 1]]`, each a document, its first token and a size.

    It writes their tokens, which are contiguous and of one dtype, and `padding` after them and in place of
    the first `masked` of each. With no `documents`, each piece and the rest count up from `padding` instead.
    """

    cdef Packing packing
    cdef object kept

    def __cinit__(
        self, const int64_t[::1] row_starts not None, const int64_t[:, ::1] pieces not None, size_t length,
        RowTable documents, int64_t padding, size_t masked, SampleOrder order not None,
    ):
        cdef Packing* packing = &self.packing
        self.kept = (row_starts, pieces, documents, order)
        self.sample_shape, self.dtype, self.units_per_sample = (length,), INT64, 1
        self.kernel = packing
        packing.kind = CUSTOM
        packing.run = run_packing
        packing.target_size = packing.weight = length * sizeof(int64_t)
        packing.order, packing.row_starts = &order.state, &row_starts[0]
        packing.pieces = <const Piece*>&pieces[0, 0]
        packing.length, packing.padding, packing.masked = length, padding, masked
        if documents is not None:
            documents.guard_reads()
            self.guards = documents.guards
            packing.documents = &documents.table
            packing.reads_files = documents.table.has_files
            packing.cast = plan_cast(next(iter(documents.dtypes)), INT64)
