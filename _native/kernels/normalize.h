// y = x * gain + bias, converting on the way in and out. Every path rounds the product, then the sum.
#pragma once

#include "kernels/avx2.h"
#include "kernels/copy.h"

namespace kernels {

constexpr size_t GROUP = 32;  // elements in one turn of a loop

// One gain and bias for every element, or tables that are read round and round from `phase`.
// A period is at least GROUP, and the tables run on for GROUP entries past it, so no group wraps.
struct Coefficients {
    const void* gains;
    const void* biases;
    size_t period;  // 0 where there is one gain and bias
    size_t phase;

    KERNEL_INLINE void advance(size_t count) {
        phase += count;
        if (phase >= period) phase -= period;
    }
};

using NormalizeLoop = void (*)(char* target, const char* source, size_t count, Coefficients, bool streaming);

// At most one group.
template <class Target, class Source, bool cyclic>
KERNEL_INLINE void normalize_each(char* __restrict target, const char* __restrict source, size_t count,
                                  Coefficients& coefficients) {
    using Real = std::conditional_t<std::is_same_v<Source, double>, double, float>;
    const Real* __restrict gains = static_cast<const Real*>(coefficients.gains) + coefficients.phase;
    const Real* __restrict biases = static_cast<const Real*>(coefficients.biases) + coefficients.phase;
    for (size_t i = 0; i < count; i++) {
        Real value = Real(load<Source>(source + i * sizeof(Source)));
        store(target + i * sizeof(Target),
              cast<Target>(value * gains[cyclic ? i : 0] + biases[cyclic ? i : 0]));
    }
    if (cyclic) coefficients.advance(count);
}

template <class Target, class Source, bool cyclic>
void normalize_portable(char* __restrict target, const char* __restrict source, size_t count,
                        Coefficients coefficients, bool) {
    for (; count >= GROUP;
         count -= GROUP, target += GROUP * sizeof(Target), source += GROUP * sizeof(Source)) {
        normalize_each<Target, Source, cyclic>(target, source, GROUP, coefficients);
    }
    normalize_each<Target, Source, cyclic>(target, source, count, coefficients);
}

#ifdef __x86_64__
namespace avx2 {

// `count` is a multiple of `step`, which is 8 or GROUP.
template <class Target, class Source, bool cyclic, bool streaming, size_t step>
KERNEL_AVX2 KERNEL_INLINE void normalize_steps(char*& target, const char*& source, size_t count,
                                               Coefficients& coefficients) {
    auto gains = static_cast<const float*>(coefficients.gains);
    auto biases = static_cast<const float*>(coefficients.biases);
    __m256 gain = _mm256_set1_ps(*gains), bias = _mm256_set1_ps(*biases);
    for (; count; count -= step, target += step * sizeof(Target), source += step * sizeof(Source)) {
#pragma GCC unroll 4
        for (size_t i = 0; i < step; i += 8) {
            if constexpr (cyclic) {
                gain = _mm256_loadu_ps(gains + coefficients.phase + i);
                bias = _mm256_loadu_ps(biases + coefficients.phase + i);
            }
            __m256 product = _mm256_mul_ps(load_floats<Source>(source + i * sizeof(Source)), gain);
            store_floats<Target, streaming>(target + i * sizeof(Target), _mm256_add_ps(product, bias));
        }
        if (cyclic) coefficients.advance(step);
    }
}

template <class Target, class Source, bool cyclic>
KERNEL_AVX2 void normalize(char* target, const char* source, size_t count, Coefficients coefficients,
                           bool streaming) {
    size_t gap = gap_to(target, LINE);
    if (streaming && gap % sizeof(Target) == 0 && worth_streaming(target, count * sizeof(Target))) {
        size_t head = gap / sizeof(Target);
        normalize_each<Target, Source, cyclic>(target, source, head, coefficients);
        target += gap, source += head * sizeof(Source), count -= head;
        normalize_steps<Target, Source, cyclic, true, GROUP>(target, source, count - count % GROUP,
                                                             coefficients);
    } else {
        normalize_steps<Target, Source, cyclic, false, GROUP>(target, source, count - count % GROUP,
                                                              coefficients);
    }
    normalize_steps<Target, Source, cyclic, false, 8>(target, source, count % GROUP - count % 8,
                                                      coefficients);
    normalize_each<Target, Source, cyclic>(target, source, count % 8, coefficients);
}

}  // namespace avx2
#endif

template <class Target, class Source>
NormalizeLoop normalize_loop(bool cyclic) {
#ifdef __x86_64__
    if constexpr (!std::is_same_v<Source, double>) {
        if (use_avx2)
            return cyclic ? avx2::normalize<Target, Source, true> : avx2::normalize<Target, Source, false>;
    }
#endif
    return cyclic ? normalize_portable<Target, Source, true> : normalize_portable<Target, Source, false>;
}

struct NormalizeLoops {
    NormalizeLoop to_float16, to_bfloat16, to_float32;
};

template <class Source>
NormalizeLoops normalize_loops(bool cyclic) {
    return {normalize_loop<Float16, Source>(cyclic), normalize_loop<BFloat16, Source>(cyclic),
            normalize_loop<float, Source>(cyclic)};
}

}  // namespace kernels
