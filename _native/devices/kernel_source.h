// The kernel that converts, normalises and copies on a device. This one text is OpenCL C, CUDA and host C++.
// Its results are those of kernels/elements.h, bit for bit. After a change, run .ci/make-ptx.
//
// There is one kernel for all dtypes, so that a driver compiles only once. Every thread takes the same
// branches, and takes each once for all of its elements, so the branches cost little beside the memory traffic.
#ifndef AIOTENSOR_KERNEL_SOURCE
#define AIOTENSOR_KERNEL_SOURCE

#if defined(__OPENCL_VERSION__)
#pragma OPENCL FP_CONTRACT OFF
#define KERNEL kernel void
#define FUNCTION static inline
#define GLOBAL global
#define THREAD_PARAMETER
#define THREAD get_global_id(0)
#define UNROLL _Pragma("unroll")
#define LEADING_ZEROS clz
#elif defined(__CUDACC__)
#define KERNEL extern "C" __global__ void __launch_bounds__(SPREAD)
#define FUNCTION static __device__ __forceinline__
#define GLOBAL
#define THREAD_PARAMETER
#define THREAD (blockIdx.x * blockDim.x + threadIdx.x)
#define UNROLL _Pragma("unroll")
#define LEADING_ZEROS __clz
#else
#define KERNEL template <unsigned ITEMS, unsigned SPREAD> void
#define FUNCTION inline
#define GLOBAL
#define THREAD_PARAMETER , u32 thread
#define THREAD thread
#define UNROLL
#define LEADING_ZEROS __builtin_clz
#endif

#ifdef __cplusplus
namespace device_kernel {
#endif

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long u64;
typedef long i64;
typedef struct __attribute__((aligned(16))) {
    u64 low, high;
} u128;

// A thread takes ITEMS elements that are SPREAD apart, so that neighbouring threads touch neighbouring bytes.
enum { ITEMS = 4, SPREAD = 256, MOST_AXES = 6 };
// As ElementType in kernels/convert.pxd.
enum { BOOL, INT8, INT16, INT32, INT64, UINT8, UINT16, UINT32, UINT64, FLOAT16, BFLOAT16, FLOAT32, FLOAT64 };

// Elements are numbered along the axes, innermost first. Each is aligned to its size.
typedef struct {
    u64 target_offset, source_offset;
    i64 target_strides[MOST_AXES], source_strides[MOST_AXES];
    u32 lengths[MOST_AXES];
    u32 ndim, count;
    u32 target_size, source_size;  // in bytes: 1, 2, 4, 8, or for a plain copy 16
    u32 target_type, source_type;
    u32 converts;
    // The axis, if any, whose positions are looked up in the table: the target's first, then the source's.
    int target_indexed, source_indexed;
    // If there are channels, the table has a gain and a bias for each, and each lasts for `run` elements.
    u32 channels, run, phase;
} Launch;

typedef union {
    u32 bits;
    float value;
} Float;

FUNCTION float from_bits(u32 bits) {
    Float both;
    both.bits = bits;
    return both.value;
}

FUNCTION u32 bits_of(float value) {
    Float both;
    both.value = value;
    return both.bits;
}

FUNCTION bool is_nan(u32 bits) { return (bits & 0x7fffffffu) > 0x7f800000u; }

// Floats travel as the bits of a float32, because a GPU's arithmetic does not keep a NaN's payload.

FUNCTION u32 from_float16(u32 bits) {
    u32 code = bits & 0x7fffu, sign = (bits & 0x8000u) << 16;
    if (code < 0x400u) return sign | bits_of((float)code * 0x1p-24f);
    return sign | (code >= 0x7c00u ? 0x7f800000u | code << 13 : (code << 13) + (112u << 23));
}

FUNCTION u32 to_float16(u32 bits) {
    u32 magnitude = bits & 0x7fffffffu, rebiased = magnitude - (112u << 23);
    u32 code = (rebiased + 0xfffu + (rebiased >> 13 & 1)) >> 13;
    // The last bit of this sum is worth one subnormal step, so the addition does the rounding.
    if (magnitude < 113u << 23) code = bits_of(from_bits(magnitude) + 0.5f) - bits_of(0.5f);
    if (code > 0x7c00u) code = 0x7c00u;
    if (is_nan(bits)) code |= magnitude >> 13 & 0x3ffu ? magnitude >> 13 & 0x3ffu : 1;
    return (bits >> 16 & 0x8000u) | code;
}

FUNCTION u32 plain_nan(u32 bits) { return is_nan(bits) ? (bits & 0x80000000u) | 0x7fc00000u : bits; }

FUNCTION u32 to_bfloat16(u32 bits) {
    return (is_nan(bits) ? plain_nan(bits) : bits + 0x7fffu + (bits >> 16 & 1)) >> 16;
}

// These two use integers alone, since an OpenCL device need not have float64.
FUNCTION u64 to_float64(u32 bits, bool quiets) {
    u64 sign = (u64)(bits >> 31) << 63, magnitude = bits & 0x7fffffffu;
    u64 quiet = (u64)(quiets && is_nan(bits)) << 51;
    if (magnitude >= 0x7f800000u) return sign | 0x7fful << 52 | magnitude << 29 | quiet;
    if (magnitude == 0) return sign;
    u64 shift = magnitude < 1u << 23 ? LEADING_ZEROS((u32)magnitude) - 8 : 0;
    return sign | ((magnitude << (29 + shift)) + ((896 - shift) << 52));
}

FUNCTION u32 from_float64(u64 bits) {
    u32 sign = (u32)(bits >> 63) << 31;
    u64 magnitude = bits << 1 >> 1, exponent = magnitude >> 52;
    if (magnitude > 0x7fful << 52) return sign | 0x7fc00000u | (u32)(magnitude >> 29 & 0x7fffffu);
    if (exponent < 872) return sign;
    u64 dropped = exponent > 896 ? 29 : 926 - exponent;
    u64 kept = magnitude - ((exponent > 896 ? 896 : exponent - 1) << 52);
    u64 code = (kept + (1ul << (dropped - 1)) - 1 + (kept >> dropped & 1)) >> dropped;
    return sign | (code > 0x7f800000u ? 0x7f800000u : (u32)code);
}

// Out of range, it gives the answers of x86.
FUNCTION u64 to_integer(u32 bits, u32 type) {
    u32 magnitude = bits & 0x7fffffffu;
    if (type == BOOL) return magnitude;
    if (type == UINT64 && bits >= bits_of(0x1p63f) && bits <= 0x7f800000u) {
        return bits < bits_of(0x1p64f) ? (u64)from_bits(bits) : 0;
    }
    if (type == INT64 || type == UINT64 || type == UINT32) {
        return magnitude < bits_of(0x1p63f) ? (u64)(i64)from_bits(bits) : 1ul << 63;
    }
    return magnitude < bits_of(0x1p31f) ? (u32)(int)from_bits(bits) : 1u << 31;
}

FUNCTION u32 scale_and_shift(u32 bits, float gain, float bias) {
    float product = from_bits(bits) * gain;
    u32 sum = bits_of(product + bias);
    return is_nan(bits) ? bits | 0x400000u : is_nan(sum) ? 0xffc00000u : sum;
}

#define EACH UNROLL for (u32 k = 0; k < ITEMS; k++)
#define LOAD(type) EACH value[k] = *(GLOBAL const type*)(source + from[k])
#define STORE(type) EACH wanted[k] ? (void)(*(GLOBAL type*)(target + to[k]) = (type)value[k]) : (void)0

KERNEL transform(GLOBAL char* target, GLOBAL const char* source, GLOBAL const char* table,
                 Launch launch THREAD_PARAMETER) {
    const u32 first = (u32)THREAD / SPREAD * (SPREAD * ITEMS) + (u32)THREAD % SPREAD;
    if (first >= launch.count) return;

    // A thread whose last elements are beyond the end reads its first again, and writes nothing for them.
    bool wanted[ITEMS];
    u32 rest[ITEMS];
    i64 to[ITEMS], from[ITEMS];
    EACH {
        wanted[k] = first + k * SPREAD < launch.count;
        rest[k] = wanted[k] ? first + k * SPREAD : first;
        to[k] = launch.target_offset;
        from[k] = launch.source_offset;
    }
    for (int axis = 0; axis < (int)launch.ndim; axis++) {
        const u32 length = launch.lengths[axis];
        const i64 target_stride = launch.target_strides[axis], source_stride = launch.source_strides[axis];
        GLOBAL const i64* positions = (GLOBAL const i64*)table;
        i64 written[ITEMS], read[ITEMS];
        EACH written[k] = read[k] = rest[k];
        if (axis + 1 < (int)launch.ndim) EACH {
            written[k] = read[k] = rest[k] % length;
            rest[k] /= length;
        }
        if (axis == launch.target_indexed) {
            EACH written[k] = positions[written[k]];
            positions += length;
        }
        if (axis == launch.source_indexed) EACH read[k] = positions[read[k]];
        EACH {
            to[k] += written[k] * target_stride;
            from[k] += read[k] * source_stride;
        }
    }

    if (launch.source_size == 16) {
        u128 words[ITEMS];
        EACH words[k] = *(GLOBAL const u128*)(source + from[k]);
        EACH if (wanted[k]) *(GLOBAL u128*)(target + to[k]) = words[k];
        return;
    }
    u64 value[ITEMS];
    if (launch.source_size == 4) LOAD(u32);
    else if (launch.source_size == 2) LOAD(u16);
    else if (launch.source_size == 1) LOAD(u8);
    else LOAD(u64);

    if (launch.converts) {
        const u32 source_type = launch.source_type, target_type = launch.target_type;
        if (source_type < FLOAT16) {
            if (source_type == BOOL) EACH value[k] = value[k] != 0;
            else if (source_type == INT8) EACH value[k] = (i64)(signed char)value[k];
            else if (source_type == INT16) EACH value[k] = (i64)(short)value[k];
            else if (source_type == INT32) EACH value[k] = (i64)(int)value[k];

            if (target_type < FLOAT16) {
            } else if (launch.source_size < 4) EACH value[k] = bits_of((float)(int)value[k]);
            else if (source_type == UINT64) EACH value[k] = bits_of((float)value[k]);
            else EACH value[k] = bits_of((float)(i64)value[k]);
        } else {
            if (source_type == FLOAT16) EACH value[k] = from_float16((u32)value[k]);
            else if (source_type == BFLOAT16) EACH value[k] <<= 16;
            else if (source_type == FLOAT64) EACH value[k] = from_float64(value[k]);

            if (target_type < FLOAT16) EACH value[k] = to_integer((u32)value[k], target_type);
        }

        if (launch.channels) {
            GLOBAL const float* pairs = (GLOBAL const float*)table;
            EACH {
                u32 channel = (launch.phase + first + k * SPREAD) / launch.run % launch.channels;
                value[k] = scale_and_shift((u32)value[k], pairs[2 * channel], pairs[2 * channel + 1]);
            }
        } else if (source_type == BFLOAT16 && target_type == FLOAT16) {
            EACH value[k] = plain_nan((u32)value[k]);  // as ml_dtypes does
        }

        if (target_type == FLOAT16) EACH value[k] = to_float16((u32)value[k]);
        else if (target_type == BFLOAT16) EACH value[k] = to_bfloat16((u32)value[k]);
        else if (target_type == FLOAT64) EACH value[k] = to_float64((u32)value[k], source_type != FLOAT16);
        else if (target_type == BOOL) EACH value[k] = value[k] != 0;
    }

    if (launch.target_size == 4) STORE(u32);
    else if (launch.target_size == 2) STORE(u16);
    else if (launch.target_size == 1) STORE(u8);
    else STORE(u64);
}

#ifdef __cplusplus
// How many threads to start: a multiple of `spread`.
inline u32 threads_for(const Launch& launch, u32 items = ITEMS, u32 spread = SPREAD) {
    return (launch.count + items * spread - 1) / (items * spread) * spread;
}

}  // namespace device_kernel
#endif

#undef KERNEL
#undef FUNCTION
#undef GLOBAL
#undef THREAD_PARAMETER
#undef THREAD
#undef UNROLL
#undef LEADING_ZEROS
#undef EACH
#undef LOAD
#undef STORE
#endif
