// Eight elements at a time, to and from float32, with the same bits as cast() in elements.h.
#pragma once

#include "kernels/elements.h"

#ifdef __x86_64__
namespace kernels::avx2 {

template <class T, class... Choices>
constexpr bool is_one_of = (std::is_same_v<T, Choices> || ...);

KERNEL_AVX2 KERNEL_INLINE __m256 nan_mask(__m256 values) {
    return _mm256_cmp_ps(values, values, _CMP_UNORD_Q);
}

KERNEL_AVX2 KERNEL_INLINE bool any_nan(__m256 values) {
    return __builtin_expect(_mm256_movemask_ps(nan_mask(values)), 0);
}

// F16C makes a signalling NaN quiet and NumPy does not, so groups with a NaN come this way.
template <class Target, class Source>
__attribute__((noinline, cold)) void cast_one_by_one(void* target, const void* source) {
    for (size_t i = 0; i < 8; i++) {
        Source value = load<Source>(static_cast<const char*>(source) + i * sizeof(Source));
        store(static_cast<char*>(target) + i * sizeof(Target), cast<Target>(value));
    }
}

template <class Source>
KERNEL_AVX2 KERNEL_INLINE __m256 load_floats(const char* source) {
    using std::is_same_v;
    auto packed = reinterpret_cast<const __m128i_u*>(source);
    if constexpr (is_same_v<Source, uint8_t>) {
        return _mm256_cvtepi32_ps(_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(load<int64_t>(source))));
    } else if constexpr (is_same_v<Source, int8_t>) {
        return _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(load<int64_t>(source))));
    } else if constexpr (is_same_v<Source, uint16_t>) {
        return _mm256_cvtepi32_ps(_mm256_cvtepu16_epi32(_mm_loadu_si128(packed)));
    } else if constexpr (is_same_v<Source, int16_t>) {
        return _mm256_cvtepi32_ps(_mm256_cvtepi16_epi32(_mm_loadu_si128(packed)));
    } else if constexpr (is_same_v<Source, BFloat16>) {
        return _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_cvtepu16_epi32(_mm_loadu_si128(packed)), 16));
    } else if constexpr (is_same_v<Source, Float16>) {
        __m256 values = _mm256_cvtph_ps(_mm_loadu_si128(packed));
        if (!any_nan(values)) return values;
        __m256 exact;
        cast_one_by_one<float, Float16>(&exact, source);
        return exact;
    } else {
        static_assert(is_same_v<Source, float>);
        return _mm256_castsi256_ps(_mm256_loadu_si256(reinterpret_cast<const __m256i_u*>(source)));
    }
}

template <class Target>
KERNEL_AVX2 KERNEL_INLINE __m128i narrow(__m256 values) {
    if constexpr (std::is_same_v<Target, Float16>) {
        if (!any_nan(values)) return _mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT);
        __m256 spilled = values;
        __m128i exact;
        cast_one_by_one<Float16, float>(&exact, &spilled);
        return exact;
    } else {
        static_assert(std::is_same_v<Target, BFloat16>);
        __m256i bits = _mm256_castps_si256(values);
        __m256i odd = _mm256_and_si256(_mm256_srli_epi32(bits, 16), _mm256_set1_epi32(1));
        __m256i rounded = _mm256_add_epi32(_mm256_add_epi32(bits, _mm256_set1_epi32(0x7fff)), odd);
        __m256i sign = _mm256_and_si256(bits, _mm256_set1_epi32(FLOAT_SIGN));
        __m256i nan = _mm256_or_si256(sign, _mm256_set1_epi32(FLOAT_NAN));
        __m256i codes =
            _mm256_srli_epi32(_mm256_blendv_epi8(rounded, nan, _mm256_castps_si256(nan_mask(values))), 16);
        return _mm_packus_epi32(_mm256_castsi256_si128(codes), _mm256_extracti128_si256(codes, 1));
    }
}

// A streamed target is aligned to the eight elements.
template <class Target, bool streaming>
KERNEL_AVX2 KERNEL_INLINE void store_floats(char* target, __m256 values) {
    if constexpr (std::is_same_v<Target, float>) {
        if constexpr (streaming) _mm256_stream_ps(reinterpret_cast<float*>(target), values);
        else _mm256_storeu_si256(reinterpret_cast<__m256i_u*>(target), _mm256_castps_si256(values));
    } else {
        if constexpr (streaming) _mm_stream_si128(reinterpret_cast<__m128i*>(target), narrow<Target>(values));
        else _mm_storeu_si128(reinterpret_cast<__m128i_u*>(target), narrow<Target>(values));
    }
}

}  // namespace kernels::avx2
#endif
