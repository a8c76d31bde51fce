"""Describes conversions and boxes to the device's kernel (devices/kernel_source.h), and launches it."""

from libc.stdint cimport int64_t
from libc.string cimport memcmp, memcpy, memset

from aiotensor._native.devices.device cimport Launch
from aiotensor._native.executor.commands cimport launch, make_staging_room, stage, upload_table
from aiotensor._native.kernels.box cimport converts
from aiotensor._native.kernels.convert cimport FLOAT16, FLOAT32, FLOAT64, element_size

cdef enum:
    WIDEST_WORD = 16


cdef bint can_convert(ElementType target, ElementType source) noexcept nogil:
    # Floats pass through float32, so a float64 must not be rounded twice, nor be given a rounded value.
    if target > FLOAT64 or source > FLOAT64:
        return False
    if source == FLOAT64:
        return target == FLOAT32
    return target != FLOAT64 or source >= FLOAT16 or element_size(source) <= 2


cdef DeviceConversion plain_conversion(ElementType target, ElementType source) noexcept nogil:
    return DeviceConversion(target != source and can_convert(target, source), target, source, 0, NULL, 0, 0)


cdef DeviceConversion row_conversion(const RowFormat* format, size_t length) noexcept nogil:
    cdef DeviceConversion conversion = plain_conversion(format.target_type, format.source_type)
    if format.normalizes:
        conversion.channels = format.coefficients.size() // 2
        conversion.coefficients = format.coefficients.const_data()
        conversion.run = format.run
        conversion.length = 0 < conversion.channels <= LAUNCH_POSITIONS and format.source_type <= FLOAT32
    conversion.length *= length if format.length <= LAUNCH_BYTES else 0
    return conversion


cdef bint is_aligned(Place place, ElementType type) noexcept nogil:
    # A pool aligns its blocks, whether or not this one has been placed yet.
    cdef size_t start = 0
    if place.buffer.owner != NULL:
        start = place.buffer.address.offset
        start += <size_t>place.buffer.address.handle if place.buffer.memory.device.pointers else 0
    return (start + place.offset) % element_size(type) == 0


cdef Launch new_launch(ElementType target, ElementType source) noexcept nogil:
    cdef Launch work
    memset(&work, 0, sizeof(work))
    work.count = 1
    work.target_indexed = work.source_indexed = -1
    work.target_type, work.source_type = target, source
    work.target_size, work.source_size = element_size(target), element_size(source)
    return work


cdef void add_axis(Launch* work, size_t length, int64_t target_stride, int64_t source_stride) noexcept nogil:
    """Add an axis outside those that it has."""
    work.lengths[work.ndim] = length
    work.target_strides[work.ndim], work.source_strides[work.ndim] = target_stride, source_stride
    work.ndim += 1
    work.count *= length


# Conversions

cdef Failure* send_coefficients(WorkerContext* worker, const DeviceConversion* conversion) noexcept nogil:
    cdef size_t count = 2 * conversion.channels, nbytes = count * sizeof(float)
    if worker.coefficients.size() == count:
        if memcmp(worker.coefficients.data(), conversion.coefficients, nbytes) == 0:
            return NULL
    cdef Failure* failure = make_staging_room(worker, nbytes)
    if failure != NULL:
        return failure
    cdef char* staged = stage(worker, nbytes)
    memcpy(staged, conversion.coefficients, nbytes)
    failure = upload_table(worker, staged, nbytes)
    if failure == NULL:
        worker.coefficients.assign(conversion.coefficients, conversion.coefficients + count)
    return failure


cdef Failure* launch_conversion(
    WorkerContext* worker, const DeviceConversion* conversion, Address target, Address source,
    size_t position, size_t count,
) noexcept nogil:
    cdef Failure* failure = send_coefficients(worker, conversion) if conversion.channels else NULL
    cdef size_t units, plane, length = conversion.length
    cdef size_t target_size = element_size(conversion.target), source_size = element_size(conversion.source)
    cdef Launch work
    while count and failure == NULL:
        units = min(count, LAUNCH_BYTES // length)
        work = new_launch(conversion.target, conversion.source)
        work.converts = True
        if conversion.planes:
            plane = length // conversion.planes
            add_axis(&work, plane, target_size, conversion.planes * source_size)
            add_axis(&work, conversion.planes, plane * target_size, source_size)
            add_axis(&work, units, length * target_size, length * source_size)
        else:
            add_axis(&work, units * length, target_size, source_size)
        if conversion.channels:
            work.channels, work.run = conversion.channels, conversion.run
            work.phase = position * length % (conversion.channels * conversion.run)
        failure = launch(worker, target, source, &work)
        target.offset += units * length * target_size
        source.offset += units * length * source_size
        position += units
        count -= units
    return failure


# Boxes

cdef Failure* send_positions(WorkerContext* worker, const Axis* axis) noexcept nogil:
    cdef size_t each = axis.length * sizeof(int64_t)
    cdef size_t nbytes = each * ((axis.target.index != NULL) + (axis.source.index != NULL))
    cdef Failure* failure = make_staging_room(worker, nbytes)
    if failure != NULL:
        return failure
    cdef char* staged = stage(worker, nbytes)
    if axis.target.index != NULL:
        memcpy(staged, axis.target.index, each)
    if axis.source.index != NULL:
        memcpy(staged + nbytes - each, axis.source.index, each)
    return upload_table(worker, staged, nbytes)


cdef size_t widest_word(
    WorkerContext* worker, Address target, Address source, const Axis* box, size_t ndim, size_t run
) noexcept nogil:
    cdef size_t axis, bits = WIDEST_WORD | run | target.offset | source.offset
    if worker.device.pointers:
        bits |= <size_t>target.handle | <size_t>source.handle
    for axis in range(ndim):
        bits |= box[axis].target.distance() | box[axis].source.distance()
    return bits & -bits


cdef Failure* launch_box(
    WorkerContext* worker, Address target, Address source, const Axis* box, size_t ndim, Elements elements
) noexcept nogil:
    cdef Launch work = new_launch(elements.target, elements.source)
    cdef size_t axis, word, run = work.source_size
    cdef Failure* failure
    work.converts = converts(elements)
    if not work.converts:  # then bytes that are adjacent on both sides go in the widest words that fit
        if ndim and box[ndim - 1].target.is_dense(run) and box[ndim - 1].source.is_dense(run):
            ndim -= 1
            run *= box[ndim].length
        word = work.target_size = work.source_size = widest_word(worker, target, source, box, ndim, run)
        if run > word:
            add_axis(&work, run // word, word, word)
    for axis in reversed(range(ndim)):
        if box[axis].target.index != NULL or box[axis].source.index != NULL:
            work.target_indexed = -1 if box[axis].target.index == NULL else <int>work.ndim
            work.source_indexed = -1 if box[axis].source.index == NULL else <int>work.ndim
            failure = send_positions(worker, &box[axis])
            if failure != NULL:
                return failure
        add_axis(&work, box[axis].length, box[axis].target.stride, box[axis].source.stride)
    return launch(worker, target, source, &work)
