// The eight 8-bit floats of ml_dtypes, to and from float32.
#pragma once

#include <algorithm>

#include "kernels/elements.h"

namespace kernels {

enum class Specials {
    IEEE,           // the top exponent holds infinity and the NaNs
    FINITE,         // "fn": no infinity, and one NaN of each sign
    UNSIGNED_ZERO,  // "fnuz": no infinity, and NaN in the place of negative zero
    EXPONENT_ONLY,  // "fnu": powers of two and one NaN
};

template <uint32_t mantissa_bits, uint32_t bias, Specials specials>
struct Float8 {
    static constexpr uint32_t infinity = 0x7f >> mantissa_bits << mantissa_bits;

    static KERNEL_INLINE uint32_t encode(uint32_t bits) {
        uint32_t sign = bits >> 24 & 0x80, magnitude = bits & ~FLOAT_SIGN;
        if constexpr (specials == Specials::EXPONENT_ONLY) {
            if (bits == 0 || bits >= FLOAT_INFINITY) return 0xff;
            // Ties go up. The smallest code, 2^-127, is a subnormal float32.
            return bits < 0x600000 ? 0 : (bits + 0x400000) >> 23;
        } else {
            uint32_t code = round_magnitude(magnitude, mantissa_bits, bias);
            if (specials == Specials::FINITE) return sign | std::min(code, 0x7fu);
            if (specials == Specials::UNSIGNED_ZERO) return code > 0x7f ? 0x80 : code ? sign | code : 0;
            if (magnitude > FLOAT_INFINITY) return sign | infinity | 1 << (mantissa_bits - 1);
            return sign | std::min(code, infinity);
        }
    }

    static uint32_t decode(uint32_t byte) {
        uint32_t sign = (byte & 0x80) << 24, code = byte & 0x7f;
        if (specials == Specials::EXPONENT_ONLY)
            return byte == 0xff ? FLOAT_NAN : byte ? byte << 23 : 0x400000;
        if (specials == Specials::IEEE && code == infinity) return sign | FLOAT_INFINITY;
        bool nan = specials == Specials::IEEE     ? code > infinity
                   : specials == Specials::FINITE ? code == 0x7f
                                                  : byte == 0x80;
        return sign | (nan ? FLOAT_NAN : widen_magnitude(code, mantissa_bits, bias));
    }

    struct Table {
        uint32_t bits[256];
        Table() {
            for (uint32_t byte = 0; byte < 256; byte++) bits[byte] = decode(byte);
        }
    };
    static inline const Table table;

    static void from_floats(char* target, const char* source, size_t count) {
        for (size_t i = 0; i < count; i++) target[i] = char(encode(load<uint32_t>(source + 4 * i)));
    }

    static void to_floats(char* target, const char* source, size_t count) {
#pragma GCC unroll 4
        for (size_t i = 0; i < count; i++) store(target + 4 * i, table.bits[uint8_t(source[i])]);
    }
};

using E3M4 = Float8<4, 3, Specials::IEEE>;
using E4M3 = Float8<3, 7, Specials::IEEE>;
using E4M3B11FNUZ = Float8<3, 11, Specials::UNSIGNED_ZERO>;
using E4M3FN = Float8<3, 7, Specials::FINITE>;
using E4M3FNUZ = Float8<3, 8, Specials::UNSIGNED_ZERO>;
using E5M2 = Float8<2, 15, Specials::IEEE>;
using E5M2FNUZ = Float8<2, 16, Specials::UNSIGNED_ZERO>;
using E8M0FNU = Float8<0, 127, Specials::EXPONENT_ONLY>;

}  // namespace kernels
