// The part of the CUDA driver API that we call, so that building needs no toolkit.
// tests/devices/test_driver_prototypes.py holds it against NVIDIA's headers.
#pragma once
#include <cstddef>
#include <cstdint>

struct CUctx_st;
struct CUstream_st;
struct CUevent_st;
struct CUmod_st;
struct CUfunc_st;

namespace cuda {

using Context = CUctx_st*;
using Stream = CUstream_st*;
using Event = CUevent_st*;
using Module = CUmod_st*;
using Kernel = CUfunc_st*;
using Pointer = unsigned long long;

// Prototypes change between versions, so we ask for the one that these were written for, never the driver's.
constexpr int API_VERSION = 12000;

#define CUDA_CONSTANTS(X)                           \
    X(CUDA_, ERROR_OUT_OF_MEMORY, 2)                \
    X(CUDA_, ERROR_NOT_INITIALIZED, 3)              \
    X(CUDA_, ERROR_STUB_LIBRARY, 34)                \
    X(CUDA_, ERROR_NO_DEVICE, 100)                  \
    X(CUDA_, ERROR_NOT_READY, 600)                  \
    X(CUDA_, ERROR_STREAM_CAPTURE_UNSUPPORTED, 900) \
    X(CUDA_, ERROR_STREAM_CAPTURE_IMPLICIT, 906)    \
    X(CUDA_, ERROR_CAPTURED_EVENT, 907)             \
    X(CU_, GET_PROC_ADDRESS_LEGACY_STREAM, 1)       \
    X(CU_, MEMHOSTALLOC_PORTABLE, 1)                \
    X(CU_, STREAM_DEFAULT, 0)                       \
    X(CU_, STREAM_NON_BLOCKING, 1)                  \
    X(CU_, STREAM_CAPTURE_MODE_RELAXED, 2)          \
    X(CU_, EVENT_BLOCKING_SYNC, 1)                  \
    X(CU_, EVENT_DISABLE_TIMING, 2)

// The errors after which a context is of no more use.
#define CUDA_STICKY_ERRORS(X)     \
    X(ECC_UNCORRECTABLE, 214)     \
    X(CONTAINED, 226)             \
    X(ILLEGAL_ADDRESS, 700)       \
    X(LAUNCH_TIMEOUT, 702)        \
    X(CONTEXT_IS_DESTROYED, 709)  \
    X(ASSERT, 710)                \
    X(HARDWARE_STACK_ERROR, 714)  \
    X(ILLEGAL_INSTRUCTION, 715)   \
    X(MISALIGNED_ADDRESS, 716)    \
    X(INVALID_ADDRESS_SPACE, 717) \
    X(INVALID_PC, 718)            \
    X(LAUNCH_FAILED, 719)         \
    X(TENSOR_MEMORY_LEAK, 721)    \
    X(MPS_CLIENT_TERMINATED, 810) \
    X(EXTERNAL_DEVICE, 911)

#define CUDA_EXTENTS unsigned, unsigned, unsigned

// Each name lacks its "cu", and each function returns an error code.
#define CUDA_FUNCTIONS(X)                                                                 \
    X(Init, unsigned)                                                                     \
    X(GetErrorName, int, const char**)                                                    \
    X(GetErrorString, int, const char**)                                                  \
    X(DeviceGetCount, int*)                                                               \
    X(DeviceGet, int*, int)                                                               \
    X(DeviceGetName, char*, int, int)                                                     \
    X(DeviceTotalMem, size_t*, int)                                                       \
    X(DevicePrimaryCtxRetain, Context*, int)                                              \
    X(CtxSetCurrent, Context)                                                             \
    X(CtxPushCurrent, Context)                                                            \
    X(CtxPopCurrent, Context*)                                                            \
    X(CtxSynchronize, void)                                                               \
    X(ThreadExchangeStreamCaptureMode, int*)                                              \
    X(MemAlloc, Pointer*, size_t)                                                         \
    X(MemFree, Pointer)                                                                   \
    X(MemHostAlloc, void**, size_t, unsigned)                                             \
    X(MemFreeHost, void*)                                                                 \
    X(MemcpyHtoDAsync, Pointer, const void*, size_t, Stream)                              \
    X(MemcpyDtoHAsync, void*, Pointer, size_t, Stream)                                    \
    X(MemcpyDtoDAsync, Pointer, Pointer, size_t, Stream)                                  \
    X(MemsetD8Async, Pointer, unsigned char, size_t, Stream)                              \
    X(MemsetD16Async, Pointer, unsigned short, size_t, Stream)                            \
    X(MemsetD32Async, Pointer, unsigned, size_t, Stream)                                  \
    X(MemsetD2D8Async, Pointer, size_t, unsigned char, size_t, size_t, Stream)            \
    X(MemsetD2D32Async, Pointer, size_t, unsigned, size_t, size_t, Stream)                \
    X(ModuleLoadData, Module*, const void*)                                               \
    X(ModuleGetFunction, Kernel*, Module, const char*)                                    \
    X(LaunchKernel, Kernel, CUDA_EXTENTS, CUDA_EXTENTS, unsigned, Stream, void**, void**) \
    X(StreamCreate, Stream*, unsigned)                                                    \
    X(StreamDestroy, Stream)                                                              \
    X(StreamSynchronize, Stream)                                                          \
    X(StreamIsCapturing, Stream, int*)                                                    \
    X(StreamWaitEvent, Stream, Event, unsigned)                                           \
    X(EventCreate, Event*, unsigned)                                                      \
    X(EventDestroy, Event)                                                                \
    X(EventRecord, Event, Stream)                                                         \
    X(EventQuery, Event)                                                                  \
    X(EventSynchronize, Event)

#define X(prefix, name, value) constexpr int name = value;
CUDA_CONSTANTS(X)
#undef X

inline bool is_sticky(int error) {
#define X(name, value) error == value ||
    return CUDA_STICKY_ERRORS(X) false;
#undef X
}

struct Api {
    int (*DriverGetVersion)(int*);
    int (*GetProcAddress)(const char*, void**, int, uint64_t, int*);
#define X(name, ...) int (*name)(__VA_ARGS__);
    CUDA_FUNCTIONS(X)
#undef X

    // The driver reports a missing function as success and a null pointer.
    template <class Function>
    bool find(Function*& function, const char* name) {
        void* address = nullptr;
        int status;
        int error = GetProcAddress(name, &address, API_VERSION, GET_PROC_ADDRESS_LEGACY_STREAM, &status);
        function = error ? nullptr : reinterpret_cast<Function*>(address);
        return function != nullptr;
    }

    // Returns the name of a function that the driver lacks, or null.
    const char* find_all() {
#define X(name, ...) \
    if (!find(name, "cu" #name)) return "cu" #name;
        CUDA_FUNCTIONS(X)
#undef X
        return nullptr;
    }
};

}  // namespace cuda
