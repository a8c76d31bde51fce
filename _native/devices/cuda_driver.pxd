from libc.stdint cimport uint64_t

from aiotensor._native.core.failure cimport Failure


cdef extern from "devices/cuda_api.h" namespace "cuda" nogil:
    ctypedef void* Context
    ctypedef void* Stream
    ctypedef void* Event
    ctypedef void* Module
    ctypedef void* Kernel
    ctypedef unsigned long long Pointer

    const int API_VERSION
    const int ERROR_OUT_OF_MEMORY, ERROR_NOT_INITIALIZED, ERROR_STUB_LIBRARY, ERROR_NO_DEVICE
    const int ERROR_NOT_READY, ERROR_STREAM_CAPTURE_UNSUPPORTED, ERROR_STREAM_CAPTURE_IMPLICIT
    const int ERROR_CAPTURED_EVENT
    const int MEMHOSTALLOC_PORTABLE, STREAM_DEFAULT, STREAM_NON_BLOCKING, STREAM_CAPTURE_MODE_RELAXED
    const int EVENT_BLOCKING_SYNC, EVENT_DISABLE_TIMING
    bint is_sticky(int error)

    cppclass Api:
        int (*DriverGetVersion)(int*) noexcept nogil
        int (*GetProcAddress)(const char*, void**, int, uint64_t, int*) noexcept nogil
        const char* find_all()

        int Init(unsigned flags)
        int GetErrorName(int error, const char** name)
        int GetErrorString(int error, const char** text)
        int DeviceGetCount(int* count)
        int DeviceGet(int* card, int index)
        int DeviceGetName(char* name, int room, int card)
        int DeviceTotalMem(size_t* nbytes, int card)
        int DevicePrimaryCtxRetain(Context* context, int card)
        int CtxSetCurrent(Context context)
        int CtxPushCurrent(Context context)
        int CtxPopCurrent(Context* context)
        int CtxSynchronize()
        int ThreadExchangeStreamCaptureMode(int* mode)
        int MemAlloc(Pointer* pointer, size_t nbytes)
        int MemFree(Pointer pointer)
        int MemHostAlloc(void** pointer, size_t nbytes, unsigned flags)
        int MemFreeHost(void* pointer)
        int MemcpyHtoDAsync(Pointer target, const void* source, size_t nbytes, Stream)
        int MemcpyDtoHAsync(void* target, Pointer source, size_t nbytes, Stream)
        int MemcpyDtoDAsync(Pointer target, Pointer source, size_t nbytes, Stream)
        int MemsetD8Async(Pointer target, unsigned char value, size_t count, Stream)
        int MemsetD16Async(Pointer target, unsigned short value, size_t count, Stream)
        int MemsetD32Async(Pointer target, unsigned value, size_t count, Stream)
        int MemsetD2D8Async(Pointer, size_t pitch, unsigned char value, size_t columns, size_t rows, Stream)
        int MemsetD2D32Async(Pointer, size_t pitch, unsigned value, size_t columns, size_t rows, Stream)
        int ModuleLoadData(Module* module, const void* text)
        int ModuleGetFunction(Kernel* kernel, Module, const char* name)
        int LaunchKernel(
            Kernel, unsigned blocks, unsigned, unsigned, unsigned threads, unsigned, unsigned,
            unsigned shared_bytes, Stream, void** arguments, void**,
        )
        int StreamCreate(Stream* stream, unsigned flags)
        int StreamDestroy(Stream)
        int StreamSynchronize(Stream)
        int StreamIsCapturing(Stream, int* status)
        int StreamWaitEvent(Stream, Event, unsigned flags)
        int EventCreate(Event* event, unsigned flags)
        int EventDestroy(Event)
        int EventRecord(Event, Stream)
        int EventQuery(Event)
        int EventSynchronize(Event)


# The driver, loaded and initialised. It raises what stands in the way.
cdef Api* start_driver() except NULL
# NULL for success. Neither needs the lock.
cdef Failure* failure_of(const char* call, int error) noexcept nogil
cdef int check(const char* call, int error) except -1
