// Copying and filling. Whoever asks for streaming stores calls finish_streaming() afterwards.
#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/features.h"

namespace kernels {

constexpr size_t LINE = 64;
constexpr size_t PAGE = 4096;

// The bytes from `address` to the next multiple of `alignment`.
inline size_t gap_to(const void* address, size_t alignment) {
    return -reinterpret_cast<uintptr_t>(address) & (alignment - 1);
}

// Always inlined: GCC takes a function that only prefetches for one without effect, and drops the call.
KERNEL_INLINE void prefetch(const char* start, size_t nbytes) {
    for (size_t offset = 0; offset < nbytes; offset += LINE) __builtin_prefetch(start + offset);
    __builtin_prefetch(start + nbytes - 1);
}

// Ragged ends go through the cache, which costs more than streaming a few lines saves.
inline bool worth_streaming(const char* target, size_t nbytes) {
    return nbytes >= PAGE / 2 || (gap_to(target, LINE) == 0 && nbytes % LINE == 0);
}

#ifdef __x86_64__
namespace avx2 {

struct Line {
    __m256i low, high;
};

KERNEL_AVX2 KERNEL_INLINE Line load_line(const char* source) {
    auto halves = reinterpret_cast<const __m256i_u*>(source);
    return {_mm256_loadu_si256(halves), _mm256_loadu_si256(halves + 1)};
}

template <bool streaming>
KERNEL_AVX2 KERNEL_INLINE void store_line(char* target, Line line) {
    if constexpr (streaming) {
        _mm256_stream_si256(reinterpret_cast<__m256i*>(target), line.low);
        _mm256_stream_si256(reinterpret_cast<__m256i*>(target) + 1, line.high);
    } else {
        _mm256_storeu_si256(reinterpret_cast<__m256i_u*>(target), line.low);
        _mm256_storeu_si256(reinterpret_cast<__m256i_u*>(target) + 1, line.high);
    }
}

// At least one line. The ragged ends are copied as whole lines that overlap the aligned middle.
template <bool streaming>
KERNEL_AVX2 inline void copy(char* target, const char* source, size_t nbytes) {
    size_t done = gap_to(target, LINE);
    if (done) store_line<false>(target, load_line(source));
    for (; done + 4 * LINE <= nbytes; done += 4 * LINE) {
        // Loading first keeps a load from waiting on a store with the same offset in another page.
        Line a = load_line(source + done), b = load_line(source + done + LINE);
        Line c = load_line(source + done + 2 * LINE), d = load_line(source + done + 3 * LINE);
        store_line<streaming>(target + done, a);
        store_line<streaming>(target + done + LINE, b);
        store_line<streaming>(target + done + 2 * LINE, c);
        store_line<streaming>(target + done + 3 * LINE, d);
    }
    for (; done + LINE <= nbytes; done += LINE)
        store_line<streaming>(target + done, load_line(source + done));
    if (done < nbytes) store_line<false>(target + nbytes - LINE, load_line(source + nbytes - LINE));
}

template <bool streaming>
KERNEL_AVX2 inline void fill_lines(char* target, const char* pattern, size_t count) {
    Line line = load_line(pattern);
#pragma GCC unroll 4
    for (size_t i = 0; i < count; i++) store_line<streaming>(target + i * LINE, line);
}

}  // namespace avx2
#endif

inline void copy(char* target, const char* source, size_t nbytes, [[maybe_unused]] bool streaming) {
#ifdef __x86_64__
    if (use_avx2 && nbytes >= LINE) {
        if (streaming && worth_streaming(target, nbytes)) return avx2::copy<true>(target, source, nbytes);
        // Not memcpy: it turns to `rep movsb`, which on AMD processors is up to thirty times slower when the
        // target lies just ahead of the source within a page.
        return avx2::copy<false>(target, source, nbytes);
    }
#endif
    if (nbytes) std::memcpy(target, source, nbytes);
}

// Writes one line `count` times, to a target that is aligned to a line.
inline void fill_lines(char* target, const char* pattern, size_t count, [[maybe_unused]] bool streaming) {
#ifdef __x86_64__
    if (use_avx2)
        return (streaming ? avx2::fill_lines<true> : avx2::fill_lines<false>)(target, pattern, count);
#endif
    char line[LINE];
    std::memcpy(line, pattern, LINE);
    for (size_t i = 0; i < count; i++) std::memcpy(target + i * LINE, line, LINE);
}

}  // namespace kernels
