"""Runs a strided or indexed copy, wherever its operands lie.

The device's kernel copies within the device, and packs what crosses the bus (packing.pyx). Long runs of
adjacent bytes need no kernel: each is one command. Without the kernel, the part of a tile that lies on the
device gets a *mirror* in the staging ring, and the host copies between the mirrors, or one and host memory.
"""

from libc.stdint cimport int64_t
from libc.string cimport memcpy
from libcpp.algorithm cimport upper_bound

from aiotensor._native.core.failure cimport Failure
from aiotensor._native.devices.device cimport may_launch
from aiotensor._native.executor.commands cimport (
    PIECE,
    STAGING,
    Place,
    WorkerContext,
    device_address,
    download,
    finish,
    host_pointer,
    is_on_device,
    make_staging_room,
    stage,
    upload,
    use_queue,
)
from aiotensor._native.executor.kernel_check cimport prepare_to_launch
from aiotensor._native.executor.launches cimport (
    LAUNCH_BYTES,
    LAUNCH_POSITIONS,
    can_convert,
    is_aligned,
    launch_box,
    most_launch_axes,
)
from aiotensor._native.executor.packing cimport copy_packed, crossing_type
from aiotensor._native.executor.staging cimport SHORT, RunFlags, plain_copy, run_step
from aiotensor._native.kernels.box cimport MAX_AXES, Spacing, converts, copy_box
from aiotensor._native.kernels.convert cimport element_size

cdef enum:
    HOST_TILE = 256 << 10  # bytes; it stays in a core's own cache
    LONG_RUN = 1024  # bytes that are worth a command of their own
    FEW_COMMANDS = 1024
    FEWER_THAN_A_LAUNCH = 4  # commands, which together cost no more than a launch with its table
    WIDEST_GAP = 4096  # bytes that cross the bus in less time than one more command takes
    LINE = 64
    ELEMENT_WEIGHT = 8  # of an element that is converted, or copied by itself


cdef struct Mirror:
    # How one side of a box lies in the staging ring.
    size_t nbytes
    size_t run  # the bytes of each command
    size_t shift  # from the box's address to the first byte of a run
    bint has_gaps
    size_t ndim  # of the axes along which the runs repeat


cdef struct Transfers:
    # Turns runs into commands, and joins those that are adjacent on both sides.
    WorkerContext* worker
    TiledCopy* copy
    bint is_staged  # the side without a buffer lies in the staging ring
    Place target
    Place source
    size_t nbytes  # from those two places on, not yet sent
    Failure* failure


# Planning

cdef size_t run_bytes(TiledCopy* copy) noexcept nogil:
    """The bytes that are adjacent in both arrays, or 0 if they must be converted."""
    cdef size_t width = element_size(copy.elements.source)
    if converts(copy.elements):
        return 0
    if copy.axes.empty() or not is_run(&copy.axes.back(), width):
        return width
    return width * copy.axes.back().length


cdef inline bint is_run(const Axis* axis, size_t width) noexcept nogil:
    return axis.target.is_dense(width) and axis.source.is_dense(width)


cdef size_t count_runs(TiledCopy* copy) noexcept nogil:
    """For a copy that does not convert."""
    cdef size_t nbytes = element_size(copy.elements.source)
    for axis in copy.axes:
        nbytes *= axis.length
    return nbytes // run_bytes(copy)


cdef bint has_few_runs(TiledCopy* copy) noexcept nogil:
    cdef size_t most = FEW_COMMANDS
    if converts(copy.elements):
        return False
    for axis in copy.axes:
        if axis.target.index != NULL or axis.source.index != NULL:
            most = max(most, axis.length)  # a mirror needs a command for each picked row too
    return run_bytes(copy) >= LONG_RUN or count_runs(copy) <= most


cdef inline bint fits_a_launch(Device* device, TiledCopy* copy) noexcept nogil:
    return may_launch(device) and copy.axes.size() <= most_launch_axes()


cdef inline bint converts_on_device(Elements elements) noexcept nogil:
    return converts(elements) and not elements.swapped and can_convert(elements.target, elements.source)


cdef bint can_stay_on_device(Device* device, TiledCopy* copy) noexcept nogil:
    if fits_a_launch(device, copy) and (converts_on_device(copy.elements) or not converts(copy.elements)):
        return True
    return has_few_runs(copy)


cdef bint is_dense_on_device(Step* step) noexcept nogil:
    """For a copy that crosses the bus: whether its elements on the device are one run, in its order."""
    cdef TiledCopy* copy = <TiledCopy*>step.kernel
    cdef bint uploads = is_on_device(step.target)
    cdef size_t axis, run = element_size(copy.elements.target if uploads else copy.elements.source)
    for axis in reversed(range(copy.axes.size())):
        if not (copy.axes[axis].target.is_dense(run) if uploads else copy.axes[axis].source.is_dense(run)):
            return False
        run *= copy.axes[axis].length
    return True


cdef bint suits_the_kernel(Step* step) noexcept nogil:
    cdef TiledCopy* copy = <TiledCopy*>step.kernel
    cdef Elements elements = copy.elements
    cdef bint uploads = not is_on_device(step.source), downloads = not is_on_device(step.target)
    if not fits_a_launch((step.target if uploads else step.source).buffer.memory.device, copy):
        return False
    if not copy.host_parts.empty():
        return False
    if not converts(elements):
        if count_runs(copy) <= FEWER_THAN_A_LAUNCH:
            return False
        return not (uploads or downloads) or run_bytes(copy) < SHORT and not is_dense_on_device(step)
    if not (downloads or is_aligned(step.target, elements.target)):
        return False
    if not (uploads or is_aligned(step.source, elements.source)):
        return False
    if not (uploads or downloads):
        return converts_on_device(elements)
    cdef bint narrows = crossing_type(elements, uploads) != (elements.target if uploads else elements.source)
    return narrows or not is_dense_on_device(step)


cdef bint suits_direct_commands(Step* step) noexcept nogil:
    cdef TiledCopy* copy = <TiledCopy*>step.kernel
    if is_on_device(step.target) and is_on_device(step.source):
        return has_few_runs(copy)
    return run_bytes(copy) >= (<size_t>SHORT if is_dense_on_device(step) else <size_t>LONG_RUN)


cdef size_t axis_to_halve(Step* step) noexcept nogil:
    """The axis that covers most bytes on the side where it covers fewest. So the runs of both stay long."""
    cdef TiledCopy* copy = <TiledCopy*>step.kernel
    cdef bint target_counts = is_on_device(step.target) or not is_on_device(step.source)
    cdef bint source_counts = is_on_device(step.source) or not is_on_device(step.target)
    cdef size_t axis, distance, widest = 0, chosen = 0
    for axis in range(copy.axes.size()):
        distance = copy.axes[axis].source.distance()
        if distance == 0 or not source_counts:
            distance = copy.axes[axis].target.distance()
        elif target_counts:
            distance = min(distance, copy.axes[axis].target.distance())
        if copy.tile[axis] > 1 and distance * copy.tile[axis] > widest:
            widest, chosen = distance * copy.tile[axis], axis
    return chosen


cdef void plan_tiles(Step* step) noexcept nogil:
    cdef TiledCopy* copy = <TiledCopy*>step.kernel
    cdef bint uses_device = is_on_device(step.target) or is_on_device(step.source)
    cdef size_t itemsize = max(element_size(copy.elements.target), element_size(copy.elements.source))
    cdef size_t axis, half, elements = 1
    copy.run_tiles = run_tiles
    copy.is_direct = uses_device and suits_direct_commands(step)
    copy.launches = uses_device and suits_the_kernel(step)
    copy.may_write_gaps &= not copy.launches  # its tiles run at once, even if the kernel then proves broken
    copy.reads_host = not copy.host_parts.empty()
    copy.stays_on_device = (
        is_on_device(step.target) and is_on_device(step.source) and not copy.reads_host
        and (copy.launches or copy.is_direct)
    )
    cdef size_t most = PIECE if uses_device else <size_t>HOST_TILE
    if copy.stays_on_device:
        most = LAUNCH_BYTES
    copy.tile.clear()
    for axis in range(copy.axes.size()):
        copy.tile.push_back(copy.axes[axis].length)
        if copy.launches and (copy.axes[axis].target.index != NULL or copy.axes[axis].source.index != NULL):
            copy.tile[axis] = min(copy.tile[axis], <size_t>LAUNCH_POSITIONS)
        elements *= copy.tile[axis]
    while elements * itemsize > most:
        axis = axis_to_halve(step)
        half = (copy.tile[axis] + 1) // 2
        if half > LINE:  # so that each tile starts as well aligned as the first
            half += -half % LINE
        elements = elements // copy.tile[axis] * half
        copy.tile[axis] = half
    copy.weight = elements * (itemsize if run_bytes(copy) >= LINE else max(itemsize, <size_t>ELEMENT_WEIGHT))
    step.count = 1
    for axis in range(copy.axes.size()):
        step.count *= tiles_along(copy, axis)


cdef inline size_t tiles_along(TiledCopy* copy, size_t axis) noexcept nogil:
    return (copy.axes[axis].length + copy.tile[axis] - 1) // copy.tile[axis]


cdef bint is_serial(Step* step) noexcept nogil:
    # A gap is written back as it was read, and may hold another tile's elements.
    cdef TiledCopy* copy = <TiledCopy*>step.kernel
    return copy.may_write_gaps and is_on_device(step.target) and not copy.is_direct


# Running

cdef Failure* run_tiles(
    WorkerContext* worker, Step* step, size_t first, size_t count, RunFlags flags
) noexcept nogil:
    cdef TiledCopy* copy = <TiledCopy*>step.kernel
    cdef Axis box[<int>MAX_AXES]
    cdef size_t tile, rest, axis, start, ndim = copy.axes.size()
    cdef Place target, source
    cdef bint launches = False
    cdef Failure* failure = use_queue(worker) if copy.launches else NULL
    if copy.launches and failure == NULL:
        failure = prepare_to_launch(worker, PIECE, &launches)
    for tile in range(first, first + count):
        if failure != NULL:
            break
        target, source, rest = step.target, step.source, tile
        for axis in reversed(range(ndim)):
            start = rest % tiles_along(copy, axis) * copy.tile[axis]
            rest //= tiles_along(copy, axis)
            box[axis] = copy.axes[axis]
            box[axis].length = min(copy.tile[axis], box[axis].length - start)
            target.offset += box[axis].target.skip(start)
            source.offset += box[axis].source.skip(start)
        if launches and copy.stays_on_device:
            failure = launch_box(
                worker, device_address(target), device_address(source), box, ndim, copy.elements
            )
        elif launches:
            failure = copy_packed(worker, target, source, box, ndim, copy.elements)
        elif copy.is_direct:
            failure = copy_directly(worker, copy, target, source, box, ndim)
        elif is_on_device(target) or is_on_device(source):
            failure = copy_mirrored(worker, copy, target, source, box, ndim)
        else:
            copy_box(host_pointer(target), host_pointer(source), box, ndim, copy.elements, flags.streaming)
    return failure


cdef Failure* copy_directly(
    WorkerContext* worker, TiledCopy* copy, Place target, Place source, const Axis* box, size_t ndim
) noexcept nogil:
    cdef size_t run = element_size(copy.elements.source)
    if ndim and is_run(&box[ndim - 1], run):
        ndim -= 1
        run *= box[ndim].length
    return transfer(Transfers(worker, copy, False, target, source, 0, NULL), box, ndim, run)


# Mirrors

cdef Mirror plan_mirror(
    Axis* box, size_t ndim, bint of_target, size_t itemsize, bint allows_gaps, Axis* repeats
) noexcept nogil:
    """Respace one side of `box` for its mirror, and list in `repeats` the axes of the commands that fill it.

    The innermost axes keep their spacing and make up a run. The outer ones are packed, a run after a run.
    """
    cdef Spacing* spacings[<int>MAX_AXES]
    cdef size_t lengths[<int>MAX_AXES]
    cdef Spacing* spacing
    cdef size_t axis, place
    for axis in range(ndim):  # sorted by stride
        spacing = &box[axis].target if of_target else &box[axis].source
        place = axis
        while place and spacings[place - 1].stride > spacing.stride:
            spacings[place], lengths[place] = spacings[place - 1], lengths[place - 1]
            place -= 1
        spacings[place], lengths[place] = spacing, box[axis].length

    cdef Mirror mirror = Mirror(0, itemsize, 0, False, ndim)
    while mirror.ndim and extend_run(
        &mirror, spacings[ndim - mirror.ndim], lengths[ndim - mirror.ndim], allows_gaps
    ):
        mirror.ndim -= 1
    mirror.nbytes = mirror.run
    for axis in reversed(range(mirror.ndim)):
        spacing = spacings[ndim - 1 - axis]
        repeats[axis].length = lengths[ndim - 1 - axis]
        repeats[axis].source = spacing[0]
        spacing.stride = mirror.nbytes
        spacing.index = NULL
        repeats[axis].target = spacing[0]
        mirror.nbytes *= repeats[axis].length
    return mirror


cdef bint extend_run(Mirror* mirror, const Spacing* spacing, size_t length, bint allows_gaps) noexcept nogil:
    cdef int64_t lowest = 0, highest = length - 1
    cdef size_t position
    if spacing.index != NULL:
        lowest = highest = spacing.index[0]
        for position in range(length):
            lowest, highest = min(lowest, spacing.index[position]), max(highest, spacing.index[position])
    cdef size_t extent = (highest - lowest) * spacing.stride + mirror.run
    if lowest != highest and (spacing.index != NULL or spacing.distance() > mirror.run):
        if not allows_gaps or extent > length * (mirror.run + WIDEST_GAP):
            return False
        mirror.has_gaps = True
    mirror.shift += lowest * spacing.stride
    mirror.run = extent
    return True


cdef Failure* copy_mirrored(
    WorkerContext* worker, TiledCopy* copy, Place target, Place source, Axis* box, size_t ndim
) noexcept nogil:
    cdef Axis respaced[<int>MAX_AXES]
    cdef Axis target_repeats[<int>MAX_AXES]
    cdef Axis source_repeats[<int>MAX_AXES]
    cdef Mirror written = Mirror(0, 0, 0, False, 0), read = written
    memcpy(<void*>respaced, box, ndim * sizeof(Axis))
    if is_on_device(target):
        written = plan_mirror(
            respaced, ndim, True, element_size(copy.elements.target), copy.may_write_gaps, target_repeats
        )
    if is_on_device(source):
        read = plan_mirror(
            respaced, ndim, False, element_size(copy.elements.source), copy.may_read_gaps, source_repeats
        )
    if written.nbytes + read.nbytes > STAGING:
        return copy_halves(worker, copy, target, source, box, ndim)

    cdef Failure* failure = use_queue(worker)
    if failure == NULL:
        failure = make_staging_room(worker, written.nbytes + read.nbytes)
    if failure != NULL:
        return failure
    cdef char* to = stage(worker, written.nbytes) if written.nbytes else host_pointer(target)
    cdef char* origin = stage(worker, read.nbytes) if read.nbytes else host_pointer(source)
    target.offset += written.shift
    source.offset += read.shift
    if read.nbytes:
        failure = fill_mirror(worker, copy, origin, source, source_repeats, read)
    if written.has_gaps and failure == NULL:
        failure = fill_mirror(worker, NULL, to, target, target_repeats, written)
    if (read.nbytes or written.has_gaps) and failure == NULL:
        failure = finish(worker)
    if failure != NULL:
        return failure

    copy_box(to - written.shift, origin - read.shift, respaced, ndim, copy.elements, False)
    if written.nbytes == 0:
        return NULL
    cdef size_t axis
    for axis in range(written.ndim):  # the same runs, the other way
        target_repeats[axis].target, target_repeats[axis].source = (
            target_repeats[axis].source, target_repeats[axis].target
        )
    cdef Transfers uploads = Transfers(worker, NULL, True, target, Place(NULL, <size_t>to), 0, NULL)
    return transfer(uploads, target_repeats, written.ndim, written.run)


cdef Failure* fill_mirror(
    WorkerContext* worker, TiledCopy* copy, char* start, Place place, const Axis* repeats, Mirror mirror
) noexcept nogil:
    cdef Transfers downloads = Transfers(worker, copy, True, Place(NULL, <size_t>start), place, 0, NULL)
    return transfer(downloads, repeats, mirror.ndim, mirror.run)


cdef Failure* copy_halves(
    WorkerContext* worker, TiledCopy* copy, Place target, Place source, Axis* box, size_t ndim
) noexcept nogil:
    """For a box whose gaps make its mirrors too large for the ring."""
    cdef size_t axis, distance, widest = 0, chosen = 0
    for axis in range(ndim):
        distance = max(
            box[axis].target.distance() * is_on_device(target),
            box[axis].source.distance() * is_on_device(source),
        )
        if box[axis].length > 1 and distance >= widest:
            widest, chosen = distance, axis
    cdef Axis whole = box[chosen]
    cdef size_t half = whole.length // 2
    box[chosen].length = half
    cdef Failure* failure = copy_mirrored(worker, copy, target, source, box, ndim)
    if failure == NULL:
        box[chosen].length = whole.length - half
        target.offset += box[chosen].target.skip(half)
        source.offset += box[chosen].source.skip(half)
        failure = copy_mirrored(worker, copy, target, source, box, ndim)
    box[chosen] = whole
    return failure


# Commands

cdef Failure* transfer(Transfers transfers, const Axis* axes, size_t ndim, size_t run) noexcept nogil:
    add_runs(&transfers, transfers.target.offset, transfers.source.offset, axes, ndim, run)
    send(&transfers)
    return transfers.failure


cdef void add_runs(
    Transfers* transfers, size_t target, size_t source, const Axis* axes, size_t ndim, size_t run
) noexcept nogil:
    cdef size_t i
    if ndim:
        for i in range(axes.length):
            add_runs(
                transfers, target + axes.target.offset(i), source + axes.source.offset(i), axes + 1, ndim - 1,
                run,
            )
        return
    if (
        target != transfers.target.offset + transfers.nbytes
        or source != transfers.source.offset + transfers.nbytes
    ):
        send(transfers)
        transfers.target.offset, transfers.source.offset = target, source
    transfers.nbytes += run


cdef void send(Transfers* transfers) noexcept nogil:
    """Issue the bytes that have been joined so far, reading each part from the side where it is current."""
    cdef vector[size_t]* bounds
    cdef Place source
    cdef size_t passed, nbytes
    while transfers.nbytes and transfers.failure == NULL:
        source, nbytes = transfers.source, transfers.nbytes
        if transfers.copy != NULL and not transfers.copy.host_parts.empty():
            bounds = &transfers.copy.host_parts
            passed = upper_bound(bounds.begin(), bounds.end(), source.offset) - bounds.begin()
            if passed < bounds.size():
                nbytes = min(nbytes, bounds[0][passed] - source.offset)
            if passed % 2:
                source.buffer = transfers.copy.host_copy
        transfers.failure = issue(transfers, source, nbytes)
        transfers.target.offset += nbytes
        transfers.source.offset += nbytes
        transfers.nbytes -= nbytes


cdef Failure* issue(Transfers* transfers, Place source, size_t nbytes) noexcept nogil:
    cdef Step step = Step(plain_copy(), transfers.target, source, 0, nbytes)
    if transfers.is_staged and is_on_device(step.target):
        return upload(transfers.worker, device_address(step.target), host_pointer(source), nbytes)
    if transfers.is_staged and is_on_device(source):
        return download(transfers.worker, host_pointer(step.target), device_address(source), nbytes)
    return run_step(transfers.worker, &step, 0, nbytes, RunFlags(False, False, False))
