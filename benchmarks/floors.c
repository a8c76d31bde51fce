// The same bytes moved with no scheduler, no checks and no Python, by code built for this very processor.
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#ifdef __AVX2__
#include <immintrin.h>
#endif

enum { LINE = 64, ROWS_AHEAD = 16, SHORT_ROW = 1024 };

// Targets are aligned to a line, and counts are multiples of 256.

void stream(char* target, const char* source, size_t nbytes) {
#ifdef __AVX2__
    for (size_t i = 0; i < nbytes; i += 256) {
        __m256i parts[8];
        for (int k = 0; k < 8; k++) parts[k] = _mm256_loadu_si256((const __m256i*)(source + i) + k);
        for (int k = 0; k < 8; k++) _mm256_stream_si256((__m256i*)(target + i) + k, parts[k]);
    }
    _mm_sfence();
#else
    memcpy(target, source, nbytes);
#endif
}

static void keep(char* target, const uint8_t* source, size_t nbytes) {
    for (size_t i = 0; i < nbytes; i += 32) memcpy(target + i, source + i, 32);
}

static void widen(float* target, const uint8_t* source, size_t count) {
#ifdef __AVX2__
    for (size_t i = 0; i < count; i += 8) {
        __m256i integers = _mm256_cvtepu8_epi32(_mm_loadl_epi64((const __m128i*)(source + i)));
        _mm256_stream_ps(target + i, _mm256_cvtepi32_ps(integers));
    }
#else
    for (size_t i = 0; i < count; i++) target[i] = source[i];
#endif
}

// Writes the rows in `order` round and round a target with room for `room` of them.
void gather(char* target, size_t room, const uint8_t* source, size_t row_bytes, const int64_t* order,
            size_t count, int widens) {
    size_t span = row_bytes <= SHORT_ROW ? row_bytes : 0;
    for (size_t i = 0, slot = 0; i < count; i++, slot = slot + 1 == room ? 0 : slot + 1) {
        for (size_t offset = 0; offset <= span && i + ROWS_AHEAD < count; offset += LINE)
            __builtin_prefetch(source + order[i + ROWS_AHEAD] * row_bytes + offset);
        if (widens)
            widen((float*)target + slot * row_bytes, source + order[i] * row_bytes, row_bytes);
        else
            keep(target + slot * row_bytes, source + order[i] * row_bytes, row_bytes);
    }
#ifdef __AVX2__
    _mm_sfence();
#endif
}
