// The element types, and how one value becomes another, bit for bit as in NumPy and ml_dtypes.
#pragma once

#include <cmath>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <type_traits>

#include "kernels/features.h"

namespace kernels {

struct Bool {
    uint8_t byte;
};
struct Float16 {
    uint16_t bits;
};
struct BFloat16 {
    uint16_t bits;
};
template <class Part>
struct Complex {
    Part real, imaginary;
};

// A float32 on its way to a narrower float. An inexact value is cut short and made odd, so that the
// second rounding gives what a single one would have.
struct OddFloat {
    float value;
};

template <class T>
constexpr bool is_complex = false;
template <class Part>
constexpr bool is_complex<Complex<Part>> = true;

template <class T>
KERNEL_INLINE T load(const char* source) {
    T value;
    std::memcpy(&value, source, sizeof value);
    return value;
}

template <class T>
KERNEL_INLINE void store(char* target, T value) {
    std::memcpy(target, &value, sizeof value);
}

template <class To, class From>
KERNEL_INLINE To bit_cast(From value) {
    static_assert(sizeof(To) == sizeof(From));
    return load<To>(reinterpret_cast<const char*>(&value));
}

constexpr uint32_t FLOAT_SIGN = 0x80000000, FLOAT_INFINITY = 0x7f800000, FLOAT_NAN = 0x7fc00000;

// Rounds a positive float32 to the nearest code of a narrower format, ties to even. The caller sees to
// overflow.
KERNEL_INLINE uint32_t round_magnitude(uint32_t magnitude, uint32_t mantissa_bits, uint32_t bias) {
    uint32_t dropped = 23 - mantissa_bits;
    if (magnitude < (128 - bias) << 23) {
        // The last bit of this sum is worth one subnormal step, so the addition does the rounding.
        uint32_t anchor = (128 - bias + dropped) << 23;
        return bit_cast<uint32_t>(bit_cast<float>(magnitude) + bit_cast<float>(anchor)) - anchor;
    }
    uint32_t rebiased = magnitude - ((127 - bias) << 23);
    return (rebiased + (1u << (dropped - 1)) - 1 + (rebiased >> dropped & 1)) >> dropped;
}

// The inverse, for a finite code without its sign.
KERNEL_INLINE uint32_t widen_magnitude(uint32_t code, uint32_t mantissa_bits, uint32_t bias) {
    if (code >> mantissa_bits) return (code << (23 - mantissa_bits)) + ((127 - bias) << 23);
    return bit_cast<uint32_t>(float(code) * bit_cast<float>((128 - bias - mantissa_bits) << 23));
}

// NumPy keeps what it can of a NaN's payload, and leaves a signalling one signalling.
KERNEL_INLINE Float16 to_float16(float value) {
    uint32_t bits = bit_cast<uint32_t>(value), magnitude = bits & ~FLOAT_SIGN;
    uint32_t code = round_magnitude(magnitude, 10, 15);
    if (code > 0x7c00) code = 0x7c00;
    if (magnitude > FLOAT_INFINITY) {
        uint32_t payload = magnitude >> 13 & 0x3ff;
        code |= payload ? payload : 1;
    }
    return {uint16_t((bits >> 16 & 0x8000) | code)};
}

KERNEL_INLINE float to_float(Float16 value) {
    uint32_t code = value.bits & 0x7fff;
    uint32_t magnitude = code >= 0x7c00 ? FLOAT_INFINITY | code << 13 : widen_magnitude(code, 10, 15);
    return bit_cast<float>(uint32_t(value.bits & 0x8000) << 16 | magnitude);
}

KERNEL_INLINE double to_double(Float16 value) {
    uint64_t bits = value.bits;
    if ((bits & 0x7fff) <= 0x7c00) return to_float(value);
    return bit_cast<double>(bits >> 15 << 63 | uint64_t(0x7ff) << 52 | (bits & 0x3ff) << 42);
}

KERNEL_INLINE BFloat16 to_bfloat16(float value) {
    uint32_t bits = bit_cast<uint32_t>(value);
    uint32_t rounded = value != value ? (bits & FLOAT_SIGN) | FLOAT_NAN : bits + 0x7fff + (bits >> 16 & 1);
    return {uint16_t(rounded >> 16)};
}

KERNEL_INLINE float to_float(BFloat16 value) { return bit_cast<float>(uint32_t(value.bits) << 16); }

KERNEL_INLINE OddFloat round_to_odd(double value) {
    if (value != value) {
        uint64_t bits = bit_cast<uint64_t>(value);
        return {bit_cast<float>(uint32_t(bits >> 63 << 31 | FLOAT_INFINITY | (bits >> 29 & 0x7fffff) | 1))};
    }
    float nearest = float(value);
    uint32_t toward_zero = bit_cast<uint32_t>(nearest) - (std::fabs(nearest) > std::fabs(value));
    return {bit_cast<float>(toward_zero | (nearest != value))};
}

template <class Integer>
KERNEL_INLINE OddFloat round_to_odd(Integer value) {
    // A double may not hold every bit of a large value: the low ones only count for being there.
    if (std::fabs(double(value)) >= 0x1p53 && (value & 0x7ff)) value = (value & ~Integer(0x7ff)) | 0x800;
    return round_to_odd(double(value));
}

// C++ leaves a value out of range undefined. These are the answers of x86, which NumPy passes on.
template <class Integer, class Float>
KERNEL_INLINE Integer truncate(Float value) {
    if constexpr (std::is_same_v<Integer, uint64_t>) {
        if (value >= Float(0x1p63)) return value < Float(0x1p64) ? uint64_t(value) : 0;
    }
    if constexpr (sizeof(Integer) == 8 || std::is_same_v<Integer, uint32_t>) {
        return Integer(int64_t(std::fabs(value) < Float(0x1p63) ? value : Float(-0x1p63)));
    } else {
        return Integer(int32_t(std::fabs(value) < Float(0x1p31) ? value : Float(-0x1p31)));
    }
}

template <class Target, class Source>
KERNEL_INLINE Target cast(Source value) {
    using std::is_same_v;
    if constexpr (is_same_v<Target, Source>) {
        return value;
    } else if constexpr (is_same_v<Source, Bool>) {
        return cast<Target>(uint8_t(value.byte != 0));
    } else if constexpr (is_complex<Target>) {
        using Part = decltype(Target::real);
        if constexpr (is_complex<Source>) return {Part(value.real), Part(value.imaginary)};
        else return {cast<Part>(value), 0};
    } else if constexpr (is_complex<Source>) {
        if constexpr (is_same_v<Target, Bool>) return {value.real != 0 || value.imaginary != 0};
        else return cast<Target>(value.real);
    } else if constexpr (is_same_v<Source, Float16> && is_same_v<Target, double>) {
        return to_double(value);
    } else if constexpr (is_same_v<Source, Float16> || is_same_v<Source, BFloat16>) {
        return cast<Target>(to_float(value));
    } else if constexpr (is_same_v<Target, Bool>) {
        return {value != 0};
    } else if constexpr (is_same_v<Target, OddFloat>) {
        return round_to_odd(value);
    } else if constexpr (is_same_v<Target, Float16>) {
        return to_float16(value);
    } else if constexpr (is_same_v<Target, BFloat16>) {
        return to_bfloat16(value);
    } else if constexpr (std::is_integral_v<Target> && std::is_floating_point_v<Source>) {
        return truncate<Target>(value);
    } else {
        return Target(value);
    }
}

}  // namespace kernels
