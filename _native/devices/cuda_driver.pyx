"""Loads NVIDIA's driver, and turns its error codes into failures."""

cimport cython
from libcpp.string cimport string, to_string
from posix.dlfcn cimport dlsym

from aiotensor._native.core.failure cimport DEVICE_FAULT, DEVICE_LOST, OUT_OF_MEMORY, new_failure
from aiotensor._native.core.threads cimport generation
from aiotensor._native.devices.library cimport check_set_up, open_library

from aiotensor._native.devices.library import AbsentError
from aiotensor.errors import DeviceError

ctypedef int (*VersionGetter)(int*) noexcept nogil
ctypedef int (*Finder)(const char*, void**, int, uint64_t, int*) noexcept nogil

cdef str INSTALL = "Install NVIDIA's driver; in a container, start it with access to the GPU"
cdef str STUB = f"there is no driver: libcuda.so.1 is the toolkit's stub. {INSTALL}"

cdef object guard = object()
cdef Api* api = NULL  # set once, in the critical section of `guard`
cdef int started_in = -1  # the fork generation that initialised it


cdef Api* load() except NULL:
    cdef void* library = open_library("libcuda.so.1", INSTALL)
    cdef Api found
    cdef int version = 0
    found.DriverGetVersion = <VersionGetter>dlsym(library, "cuDriverGetVersion")
    found.GetProcAddress = <Finder>dlsym(library, "cuGetProcAddress_v2")
    if found.DriverGetVersion != NULL and found.DriverGetVersion(&version) == ERROR_STUB_LIBRARY:
        raise AbsentError(STUB)
    if 0 < version < API_VERSION:
        raise DeviceError(
            f"the driver is too old: it supports CUDA {version // 1000}.{version % 1000 // 10}, and 12.0 is "
            "needed. Update it to release 525 or later"
        )
    cdef const char* lacking = b"cuGetProcAddress_v2"
    if found.GetProcAddress != NULL:
        lacking = found.find_all()
    if lacking != NULL:
        raise DeviceError(f"libcuda.so.1 lacks {lacking.decode()}. Reinstall the driver")
    cdef Api* kept = new Api()
    kept[0] = found
    return kept


cdef Api* start_driver() except NULL:
    global api, started_in
    cdef int error, count = 0
    with cython.critical_section(guard):
        if api == NULL:
            api = load()
    with nogil:
        error = api.Init(0)
    if error == ERROR_STUB_LIBRARY:
        raise AbsentError(STUB)
    if error == ERROR_NOT_INITIALIZED or error == 0 and started_in not in (-1, generation()):
        raise DeviceError(
            "CUDA cannot be used in a child that was forked after its parent had used it. "
            "Start the child with multiprocessing's 'spawn' or 'forkserver' method"
        )
    if error == 0:
        started_in = generation()
        error = api.DeviceGetCount(&count)
    if error not in (0, ERROR_NO_DEVICE):
        raise DeviceError(
            f"the driver does not start: {explain(b'cuInit', error).decode()}. See whether nvidia-smi works; "
            "a driver that was updated needs a reboot"
        )
    if count == 0:
        raise AbsentError("the driver finds no device. Check nvidia-smi and CUDA_VISIBLE_DEVICES")
    return api


cdef string explain(const char* call, int error) noexcept nogil:
    cdef const char* name = NULL
    cdef const char* text = NULL
    cdef string message = string(call).append(" failed with ")
    if api.GetErrorName(error, &name) or api.GetErrorString(error, &text):
        return message.append("error ").append(to_string(error))
    return message.append(name).append(" (").append(text).append(")")


cdef Failure* failure_of(const char* call, int error) noexcept nogil:
    if error == 0:
        return NULL
    cdef string message = explain(call, error)
    if is_sticky(error):
        message.append(
            ". Any earlier work on the device, a kernel of another library too, may be the cause. "
            "CUDA does not recover from this error: the process must restart"
        )
        return new_failure(DEVICE_LOST, message)
    return new_failure(OUT_OF_MEMORY if error == ERROR_OUT_OF_MEMORY else DEVICE_FAULT, message)


cdef int check(const char* call, int error) except -1:
    return check_set_up(failure_of(call, error))
