"""Loads a device's kernel at its first use, and holds its results against the host's, once in a process.

A driver compiles the kernel itself, so a device that we have never seen may refuse it or round otherwise.
"""

from libc.stdint cimport int64_t, uint32_t
from libc.string cimport memcmp, memcpy, memset
from libcpp.string cimport string
from posix.unistd cimport usleep

from aiotensor._native.core.deferred_release cimport release_later
from aiotensor._native.core.failure cimport DEVICE_FAULT, DEVICE_LOST, OUT_OF_MEMORY, new_failure
from aiotensor._native.core.threads cimport generation, lock, unlock
from aiotensor._native.devices.device cimport BROKEN, SOUND, UNCHECKED, Address, KernelState, may_launch
from aiotensor._native.executor.commands cimport (
    STAGING,
    TABLE,
    download,
    finish,
    flush,
    make_scratch_room,
    make_staging_room,
    scratch_data,
    stage,
    upload,
)
from aiotensor._native.executor.host_kernel cimport DeviceConversion
from aiotensor._native.executor.launches cimport launch_box, launch_conversion, plain_conversion
from aiotensor._native.kernels.box cimport Axis, Elements, copy_box
from aiotensor._native.kernels.convert cimport (
    BFLOAT16,
    FLOAT16,
    FLOAT32,
    FLOAT64,
    INT8,
    INT32,
    INT64,
    UINT8,
    ElementType,
    convert,
    element_size,
)

cdef enum:
    COUNT = 1500  # elements in a trial: more than one block of threads takes
    NBYTES = 8 * COUNT
    ROWS = 5
    PAUSE = 1000  # microseconds


cdef struct Trial:
    WorkerContext* worker
    char* source
    char* expected
    char* found
    Address on_device  # the source, and then the target
    Failure* failure


cdef inline Address target_of(Trial* trial) noexcept nogil:
    return Address(trial.on_device.handle, trial.on_device.offset + NBYTES)


cdef void compare(Trial* trial, Failure* launched, size_t nbytes, const char* what) noexcept nogil:
    trial.failure = launched
    if trial.failure == NULL:
        trial.failure = download(trial.worker, trial.found, target_of(trial), nbytes)
    if trial.failure == NULL:
        trial.failure = finish(trial.worker)
    if trial.failure == NULL and memcmp(trial.found, trial.expected, nbytes):
        trial.failure = new_failure(DEVICE_FAULT, string(what).append(" differs from the host's"))


cdef void try_conversion(Trial* trial, ElementType target, ElementType source) noexcept nogil:
    cdef DeviceConversion conversion = plain_conversion(target, source)
    cdef Failure* launched
    if trial.failure == NULL:
        convert(trial.expected, target, trial.source, source, COUNT)
        launched = launch_conversion(trial.worker, &conversion, target_of(trial), trial.on_device, 0, COUNT)
        compare(trial, launched, COUNT * element_size(target), "its conversion")


cdef void try_normalising(Trial* trial, ElementType source) noexcept nogil:
    """Three interleaved channels become planes. Of a float32 source, some results are subnormal."""
    cdef float coefficients[6]
    coefficients[:] = [0.017, -2.1, 1 / 255.0, 0, 1e-3, 0.3]
    cdef const float* pairs = coefficients
    cdef DeviceConversion conversion = DeviceConversion(COUNT, FLOAT32, source, 3, pairs, COUNT // 3, 3)
    cdef size_t place, channel
    cdef const char* element
    cdef float value
    cdef Failure* launched
    if trial.failure != NULL:
        return
    for place in range(<size_t>COUNT):
        channel = place // conversion.run
        element = trial.source + (place % conversion.run * 3 + channel) * element_size(source)
        convert(<char*>&value, FLOAT32, element, source, 1)
        value = value * coefficients[2 * channel] + coefficients[2 * channel + 1]
        memcpy(trial.expected + place * sizeof(value), &value, sizeof(value))
    launched = launch_conversion(trial.worker, &conversion, target_of(trial), trial.on_device, 0, 1)
    compare(trial, launched, COUNT * sizeof(value), "its normalising")


cdef void try_indices(Trial* trial, size_t row_bytes) noexcept nogil:
    cdef int64_t written[ROWS]
    cdef int64_t read[ROWS]
    written[:] = [3, 0, 4, 1, 2]
    read[:] = [1, 1, 4, 0, 3]
    cdef Axis box[2]
    box[0].length, box[0].target.index, box[0].source.index = ROWS, written, read
    box[0].target.stride, box[0].source.stride = row_bytes, 2 * row_bytes
    box[1].length = row_bytes
    box[1].target.index = box[1].source.index = NULL
    box[1].target.stride = box[1].source.stride = 1
    cdef Elements elements = Elements(UINT8, UINT8, False)
    cdef Failure* launched
    if trial.failure == NULL:
        copy_box(trial.expected, trial.source, box, 2, elements, False)
        launched = launch_box(trial.worker, target_of(trial), trial.on_device, box, 2, elements)
        compare(trial, launched, ROWS * row_bytes, "its indexed copy")


cdef Failure* check_kernel(WorkerContext* worker) noexcept nogil:
    # The whole ring, so that no launch flushes it under the trial's own bytes.
    cdef Failure* failure = make_staging_room(worker, STAGING)
    if failure == NULL and worker.device.kernel.loaded == NULL:
        failure = worker.device.load_kernel(worker.device)
    if failure != NULL:
        return failure
    cdef Trial trial = Trial(
        worker, stage(worker, NBYTES), stage(worker, NBYTES), stage(worker, NBYTES), scratch_data(worker),
        NULL,
    )
    cdef uint32_t word, random = 1
    cdef size_t place
    for place in range(<size_t>NBYTES // 4):
        random = random * 1664525U + 1013904223U
        word = (random ^ random >> 15) & ~0x20002000U  # a float of any width with no NaN, whose bits vary
        memcpy(trial.source + 4 * place, &word, 4)
    memset(trial.source, 0, 8)
    cdef size_t up = worker.bytes_to_device, down = worker.bytes_to_host
    trial.failure = upload(worker, trial.on_device, trial.source, NBYTES)
    try_normalising(&trial, UINT8)
    try_normalising(&trial, FLOAT32)
    try_conversion(&trial, FLOAT16, FLOAT32)
    try_conversion(&trial, BFLOAT16, FLOAT32)
    try_conversion(&trial, FLOAT64, FLOAT32)
    try_conversion(&trial, FLOAT32, FLOAT16)
    try_conversion(&trial, FLOAT32, FLOAT64)
    try_conversion(&trial, FLOAT32, INT64)
    try_conversion(&trial, INT32, FLOAT16)
    try_conversion(&trial, INT64, INT8)
    try_indices(&trial, 7)
    try_indices(&trial, 1024)
    worker.bytes_to_device, worker.bytes_to_host = up, down  # no tensor has moved
    return trial.failure


cdef Failure* check_once(WorkerContext* worker) noexcept nogil:
    """Fails only if the check could not be made, and then the next launch tries again."""
    cdef KernelState* kernel = worker.device.kernel
    cdef int state = kernel.state.load(), checking = generation() + 1
    while state == checking or state >= 0 and not kernel.state.compare_exchange_strong(state, checking):
        usleep(PAUSE)
        state = kernel.state.load()
    if state < 0:
        return NULL
    cdef Failure* failure = check_kernel(worker)
    if failure == NULL or failure.kind == DEVICE_LOST or failure.kind == OUT_OF_MEMORY:
        kernel.state.store(SOUND if failure == NULL else UNCHECKED)
        return failure
    lock()
    kernel.problem = failure.message
    kernel.state.store(BROKEN)
    release_later(kernel.warning)
    unlock()
    del failure
    return NULL


cdef Failure* prepare_to_launch(WorkerContext* worker, size_t nbytes, bint* ready) noexcept nogil:
    ready[0] = False
    if not may_launch(worker.device):
        return NULL
    cdef Failure* failure
    nbytes = max(nbytes, <size_t>2 * NBYTES)
    if worker.device.kernel.state.load() != SOUND or 0 < worker.scratch.nbytes < TABLE + nbytes:
        # What is queued ends first. Its failure is the job's, and must not be excused below; and a
        # follower's queue waits for a user's stream, while all other launches wait for the check.
        failure = flush(worker)
        worker.busy = True
        if failure != NULL:
            return failure
    failure = make_scratch_room(worker, nbytes)
    if failure == NULL and worker.device.kernel.state.load() != SOUND:
        failure = check_once(worker)
    ready[0] = failure == NULL and worker.device.kernel.state.load() == SOUND
    if failure != NULL and failure.kind == OUT_OF_MEMORY:  # the way of the host needs no device memory
        del failure
        return NULL
    return failure
