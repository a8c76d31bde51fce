"""Gathers rows that all have one shape, and converts them on their way into a batch."""

from aiotensor._native.bindings.host_kernels cimport PACKING_WEIGHT
from aiotensor._native.core.failure cimport Failure
from aiotensor._native.executor.host_kernel cimport CUSTOM, HostKernel
from aiotensor._native.executor.launches cimport row_conversion
from aiotensor._native.kernels.convert cimport element_size
from aiotensor._native.kernels.gather cimport RowConversion, RowFormat, gather_part, gather_rows
from aiotensor._native.kernels.strided cimport pack
from aiotensor._native.loader.gather cimport Gather
from aiotensor._native.loader.order cimport OrderState, SampleOrder
from aiotensor._native.loader.rows cimport TILE, Found, RowTable, Shard, Shards, read_rows

cdef enum:
    ROW_WEIGHT = 64  # finding a row, and missing the cache for it


cdef cppclass Gathering(HostKernel):
    # Its units are elements, counted from the start of the epoch.
    const Shards* table
    const OrderState* order
    const RowFormat* format
    RowFormat unconverted  # for a device that converts the rows itself


cdef struct RowWriter:
    # `left` elements are still to be written, from element `first` of the next row on.
    const RowFormat* format
    char* target
    size_t first
    size_t left
    bint streaming
    bint has_layouts
    Found found


cdef void write_part(RowWriter* writer, size_t row, size_t count) noexcept nogil:
    cdef const RowFormat* format = writer.format
    cdef const Shard* shard = writer.found.shards[row]
    cdef size_t source_size = element_size(format.source_type)
    cdef size_t piece, first = writer.first, stop = writer.first + count
    cdef size_t before = writer.found.firsts[row] * format.length  # the elements of earlier rows
    cdef const char* source = writer.found.data[row] + first * source_size
    cdef char* target = writer.target
    cdef double tile[TILE >> 3]
    if shard.layout == NULL:
        gather_part(target, format, source, first, count, writer.streaming)
        return
    while first < stop:
        piece = min(stop - first, TILE // source_size)
        pack(<char*>tile, format.source_type, shard.layout, before + first, piece)
        gather_part(target, format, <char*>tile, first, piece, False)
        target += piece * element_size(format.target_type)
        first += piece


cdef void write_rows(void* argument) noexcept nogil:
    cdef RowWriter* writer = <RowWriter*>argument
    cdef const RowFormat* format = writer.format
    cdef size_t whole, count, row = 0
    while row < writer.found.count:
        whole = min(writer.left // format.length, writer.found.count - row)
        if whole and not (writer.first or writer.has_layouts):
            count = whole * format.length
            gather_rows(writer.target, format, &writer.found.data[row], whole, writer.streaming)
            row += whole
        else:
            count = min(format.length - writer.first, writer.left)
            write_part(writer, row, count)
            row += 1
        writer.target += count * element_size(format.target_type)
        writer.left -= count
        writer.first = 0


cdef Failure* gather(
    Gathering* gathering, const RowFormat* format, char* target, size_t position, size_t count, bint streaming
) noexcept nogil:
    if count == 0:
        return NULL
    cdef RowWriter writer
    writer.format, writer.target, writer.streaming = format, target, streaming
    writer.first, writer.left = position % format.length, count
    writer.has_layouts = gathering.table.has_layouts
    cdef size_t rows = (writer.first + count - 1) // format.length + 1
    cdef Failure* failure = read_rows(
        gathering.table, gathering.order, position // format.length, rows, <size_t>-1, &writer.found,
        write_rows, &writer,
    )
    if failure != NULL:
        failure.seen = True  # the loader raises it with its batch; for a batch read ahead it is no news
    return failure


cdef Failure* run_gathering(
    HostKernel* kernel, char* target, const char* source, size_t position, size_t count, bint streaming
) noexcept nogil:
    return gather(<Gathering*>kernel, (<Gathering*>kernel).format, target, position, count, streaming)


cdef Failure* gather_unconverted(
    HostKernel* kernel, char* target, const char* source, size_t position, size_t count, bint streaming
) noexcept nogil:
    return gather(<Gathering*>kernel, &(<Gathering*>kernel).unconverted, target, position, count, streaming)


cdef class ArrayGather(Gather):
    """The rows of `rows` in `order`, which `conversion` makes into samples of `sample_shape` and `dtype`."""

    cdef Gathering gathering
    cdef object kept

    def __cinit__(
        self, RowTable rows not None, RowConversion conversion not None, tuple sample_shape not None, dtype,
        SampleOrder order not None,
    ):
        cdef Gathering* gathering = &self.gathering
        cdef const RowFormat* format = &conversion.format
        rows.guard_reads()
        self.kept = (rows, conversion, order)
        self.guards = rows.guards
        self.sample_shape = sample_shape
        self.dtype = dtype
        self.units_per_sample = format.length
        self.kernel = gathering
        gathering.kind = CUSTOM
        gathering.target_size = element_size(format.target_type)
        gathering.weight = max(gathering.target_size, element_size(format.source_type))
        if rows.table.has_layouts:
            gathering.weight = PACKING_WEIGHT
        gathering.weight += ROW_WEIGHT // max(format.length, <size_t>1)
        gathering.reads_files = rows.table.has_files
        gathering.run = run_gathering
        gathering.conversion = row_conversion(format, 1)
        gathering.run_unconverted = gather_unconverted
        gathering.table = &rows.table
        gathering.order = &order.state
        gathering.format = format
        gathering.unconverted.source_type = gathering.unconverted.target_type = format.source_type
        gathering.unconverted.length = format.length
