"""Gathers rows of unequal length into a batch, cut or padded to one width."""

import math

import numpy as np

from libc.string cimport memcpy, memset
from libcpp.string cimport string, to_string
from libcpp.vector cimport vector

from aiotensor._native.core.failure cimport Failure
from aiotensor._native.executor.host_kernel cimport CUSTOM, HostKernel
from aiotensor._native.kernels.checked_cast cimport Cast, Misfit, misfit_failure, plan_cast, run_cast
from aiotensor._native.kernels.convert cimport FLOAT8_E8M0FNU, element_size, element_type
from aiotensor._native.kernels.strided cimport pack
from aiotensor._native.loader.gather cimport Gather
from aiotensor._native.loader.order cimport OrderState, SampleOrder
from aiotensor._native.loader.rows cimport GROUP, TILE, Found, RowTable, Shard, Shards, find_rows, read_rows


cdef extern from "kernels/copy.h" namespace "kernels" nogil:
    void prefetch(const char* start, size_t nbytes)


cdef enum:
    ROW_WEIGHT = 128  # finding a row, and missing the cache for it
    PREFETCH_ROWS = 4
    PREFETCH_BYTES = 512

cdef object MASK_DTYPE = np.dtype(np.bool_)


cdef class Padder:
    """How to pad `rows`, whose items have `item_shape`, with `value`: the bytes of one element of `dtype`.

    A message about a row calls it `noun` and its number.
    """

    cdef RowTable rows
    cdef tuple item_shape
    cdef size_t item_elements
    cdef object dtype
    cdef bytes value
    cdef bint on_left
    cdef vector[Cast] casts  # by the type of a row's elements
    cdef string noun
    cdef string rest

    def __cinit__(
        self, RowTable rows not None, tuple item_shape not None, dtype, bytes value not None, bint on_left,
        str noun not None,
    ):
        self.rows, self.item_shape, self.dtype = rows, item_shape, dtype
        self.item_elements = math.prod(item_shape)
        self.value, self.on_left = value, on_left
        self.noun = f"{noun} ".encode(errors="replace")
        self.rest = f"{dtype.name}; give Pad another dtype=".encode()
        self.casts.resize(FLOAT8_E8M0FNU + 1)
        for source in rows.dtypes:
            self.casts[<size_t>element_type(source)] = plan_cast(source, dtype)


cdef cppclass Padding(HostKernel):
    # Its units are elements, counted from step 0 of the order.
    const Shards* table
    const OrderState* order
    const Cast* casts  # NULL for a mask
    const string* noun
    const string* rest
    size_t width  # in items
    size_t item_elements
    bint on_left
    bint is_one_byte  # whether `pattern`, the padding's value, is one byte repeated


cdef struct PadWriter:
    # `left` elements are still to be written, from element `first` of the next row on.
    const Padding* padding
    char* target
    size_t first
    size_t left
    Misfit misfit
    size_t misfit_row
    Found found


cdef void copy_part(PadWriter* writer, size_t row, char* target, size_t first, size_t count) noexcept nogil:
    cdef const Shard* shard = writer.found.shards[row]
    cdef const Cast* cast = &writer.padding.casts[<size_t>shard.type]
    cdef size_t step, source_size = element_size(shard.type)
    cdef double tile[TILE >> 3]
    if shard.layout == NULL:
        run_cast(cast, target, writer.found.data[row] + first * source_size, count, &writer.misfit)
        return
    cdef size_t first_item = writer.found.firsts[row] * (1 if shard.offsets else shard.row_items)
    first += first_item * writer.padding.item_elements
    while count:
        step = min(count, TILE // source_size)
        pack(<char*>tile, shard.type, shard.layout, first, step)
        run_cast(cast, target, <char*>tile, step, &writer.misfit)
        target += step * element_size(cast.target)
        first += step
        count -= step


cdef void write_padding(const Padding* padding, char* target, size_t count) noexcept nogil:
    cdef size_t step, done = padding.target_size, nbytes = count * padding.target_size
    if padding.is_one_byte:
        memset(target, padding.pattern[0], nbytes)
    elif count:
        memcpy(target, padding.pattern, done)
        while done < nbytes:
            step = min(done, nbytes - done)
            memcpy(target + done, target, step)
            done += step


cdef void write_row(PadWriter* writer, size_t row) noexcept nogil:
    cdef const Padding* padding = writer.padding
    cdef size_t size = padding.target_size, length = padding.width * padding.item_elements
    cdef size_t first = writer.first, stop = min(length, writer.first + writer.left)
    cdef size_t kept = min(writer.found.items[row], padding.width) * padding.item_elements
    cdef size_t lead = length - kept if padding.on_left else 0
    cdef size_t begin = min(max(lead, first), stop), end = min(max(lead + kept, first), stop)
    write_padding(padding, writer.target, begin - first)
    write_padding(padding, writer.target + (end - first) * size, stop - end)
    if padding.casts == NULL:
        memset(writer.target + begin - first, 1, end - begin)
    elif begin < end:
        copy_part(writer, row, writer.target + (begin - first) * size, begin - lead, end - begin)
    writer.target += (stop - first) * size
    writer.left -= stop - first
    writer.first = 0


cdef void write_rows(void* argument) noexcept nogil:
    cdef PadWriter* writer = <PadWriter*>argument
    cdef const Found* found = &writer.found
    cdef size_t row, ahead, nbytes
    for row in range(found.count):
        if writer.misfit.shown[0]:
            return
        ahead = row + PREFETCH_ROWS
        if ahead < found.count and writer.padding.casts != NULL:
            nbytes = found.items[ahead] * found.shards[ahead].item_bytes
            prefetch(found.data[ahead], min(nbytes, <size_t>PREFETCH_BYTES))
        writer.misfit_row = found.numbers[row]
        write_row(writer, row)


cdef Failure* run_padding(
    HostKernel* kernel, char* target, const char* source, size_t position, size_t count, bint streaming
) noexcept nogil:
    if count == 0:
        return NULL
    cdef const Padding* padding = <Padding*>kernel
    cdef size_t length = padding.width * padding.item_elements
    cdef size_t step = position // length, stop = (position + count - 1) // length + 1
    cdef PadWriter writer
    writer.padding, writer.target, writer.first, writer.left = padding, target, position % length, count
    writer.misfit.shown[0] = 0
    if padding.casts == NULL:  # a mask needs only the lengths, which are in memory
        while step < stop:
            find_rows(padding.table, padding.order, step, min(stop - step, <size_t>GROUP), &writer.found)
            write_rows(&writer)
            step += GROUP
        return NULL
    cdef Failure* failure = read_rows(
        padding.table, padding.order, step, stop - step, padding.width, &writer.found, write_rows, &writer
    )
    cdef string subject
    if failure == NULL and writer.misfit.shown[0]:
        subject.append(padding.noun[0]).append(to_string(writer.misfit_row))
        failure = misfit_failure(subject, &writer.misfit, padding.rest[0])
    if failure != NULL:
        failure.seen = True  # it is raised in the place of its batch
    return failure


cdef class PadGather(Gather):
    """Each row's first `width` items, padded. With `is_mask`, it writes True where a row has an item."""

    cdef Padding padding
    cdef object kept

    def __cinit__(self, Padder padder not None, SampleOrder order not None, size_t width, bint is_mask):
        cdef Padding* padding = &self.padding
        cdef bytes value = b"\0" if is_mask else padder.value
        self.kept = (padder, order)
        self.sample_shape, self.dtype, padding.item_elements = (width,), MASK_DTYPE, 1
        if not is_mask:
            padder.rows.guard_reads()
            self.guards = padder.rows.guards
            self.sample_shape, self.dtype = (width,) + padder.item_shape, padder.dtype
            padding.item_elements = padder.item_elements
            padding.reads_files = padder.rows.table.has_files
            padding.casts = padder.casts.const_data()
        self.units_per_sample = width * padding.item_elements
        self.kernel = padding
        padding.kind = CUSTOM
        padding.target_size = len(value)
        padding.weight = padding.target_size + ROW_WEIGHT // max(self.units_per_sample, <size_t>1)
        padding.run = run_padding
        memcpy(padding.pattern, <const char*>value, len(value))
        padding.is_one_byte = value.count(value[0]) == len(value)
        padding.table = &padder.rows.table
        padding.order = &order.state
        padding.noun, padding.rest = &padder.noun, &padder.rest
        padding.width = width
        padding.on_left = padder.on_left
