"""Takes a box across the bus in one transfer, however scattered its elements are on either side.

The box is *packed*, with no gaps, in the staging ring and in the worker's scratch memory. The host's kernel
copies between the ring and host memory, and the device's between the scratch memory and the tensor.
"""

from aiotensor._native.devices.device cimport MOST_AXES
from aiotensor._native.executor.commands cimport (
    device_address,
    download,
    finish,
    host_pointer,
    is_on_device,
    make_staging_room,
    scratch_data,
    stage,
    upload,
)
from aiotensor._native.executor.launches cimport can_convert, launch_box
from aiotensor._native.kernels.box cimport copy_box
from aiotensor._native.kernels.convert cimport element_size


cdef ElementType crossing_type(Elements elements, bint uploads) noexcept nogil:
    cdef ElementType on_device = elements.target if uploads else elements.source
    cdef ElementType on_host = elements.source if uploads else elements.target
    if element_size(on_host) < element_size(on_device) and can_convert(elements.target, elements.source):
        return on_host
    return on_device


cdef Failure* copy_packed(
    WorkerContext* worker, Place target, Place source, const Axis* box, size_t ndim, Elements elements
) noexcept nogil:
    cdef ElementType crossing = crossing_type(elements, is_on_device(target))
    cdef Elements packed = Elements(crossing, elements.source, elements.swapped)
    cdef Elements unpacked = Elements(elements.target, crossing, False)
    cdef Axis packing[<int>MOST_AXES]
    cdef Axis unpacking[<int>MOST_AXES]
    cdef size_t axis, first = ndim, nbytes = element_size(crossing)
    for axis in reversed(range(ndim)):
        unpacking[axis] = box[axis]
        unpacking[axis].source.index = NULL
        if box[axis].source.stride != 0:  # or else the source repeats, as a fill's does, and crosses once
            first -= 1
            packing[first] = box[axis]
            packing[first].target.index = NULL
            packing[first].target.stride = unpacking[axis].source.stride = nbytes
            nbytes *= box[axis].length

    cdef Failure* failure = NULL
    if is_on_device(source):
        failure = launch_box(
            worker, scratch_data(worker), device_address(source), packing + first, ndim - first, packed
        )
    if failure == NULL:
        failure = make_staging_room(worker, nbytes)
    if failure != NULL:
        return failure
    cdef char* staged = stage(worker, nbytes)
    if is_on_device(source):
        failure = download(worker, staged, scratch_data(worker), nbytes)
        if failure == NULL:
            failure = finish(worker)
        if failure == NULL:
            copy_box(host_pointer(target), staged, unpacking, ndim, unpacked, False)
        return failure
    copy_box(staged, host_pointer(source), packing + first, ndim - first, packed, False)
    failure = upload(worker, scratch_data(worker), staged, nbytes)
    if failure != NULL:
        return failure
    return launch_box(worker, device_address(target), scratch_data(worker), unpacking, ndim, unpacked)
