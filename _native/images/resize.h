// Antialiased resizing of 8-bit pixels with Pillow's filters: along each row, and down the columns.
// The vector and the portable loops give the same bytes.
#pragma once

#include <algorithm>
#include <cmath>
#include <vector>

#include "kernels/elements.h"

namespace images {

constexpr size_t SLACK = 32;  // bytes that the vector loops may touch after the pixels of a row

enum Interpolation { NEAREST, BILINEAR, BICUBIC };

// Along one axis: `length` source pixels from `start` on are resized to `resized` pixels. The sample is
// `size` of those from `offset` on, and is zero wherever that is outside them.
struct Span {
    int64_t start, length, resized, offset, size;
    // Resized pixel i begins `shift + i * scale` source pixels after `start`. These are 0 and
    // `length / resized`, except in a crop that was chosen for an image of another resolution.
    double shift, scale;

    int64_t blank_before() const { return std::max<int64_t>(-offset, 0); }
    int64_t first_shown() const { return std::max<int64_t>(offset, 0); }
    int64_t shown() const { return std::min(offset + size, resized) - first_shown(); }
    bool is_copy() const { return length == resized && shift == 0 && scale == 1; }
};

inline uint8_t clip(int value) { return std::min(std::max(value, 0), 255); }

// The fixed-point weights with which source pixels make `count` pixels of one axis. They are stored in
// groups of four, by group and then by pixel, so that one load serves four neighbouring pixels.
struct Filter {
    static constexpr size_t GROUP = 4;

    size_t count;
    size_t padded_count;          // a multiple of GROUP
    size_t groups;                // for each pixel; weights that are not needed are zero
    int shift;                    // a pixel's weights add up to 1 << shift
    int64_t first, length;        // the source pixels that are read
    std::vector<int32_t> starts;  // each pixel's first source pixel, counted from `first`
    std::vector<int32_t> taps;    // how many it reads
    std::vector<int16_t> weights;

    size_t place(size_t pixel, size_t tap) const {
        return (tap / GROUP * padded_count + pixel) * GROUP + tap % GROUP;
    }

    // For the pixels that `span` shows, of which there is at least one.
    void build(const Span& span, Interpolation interpolation) {
        count = span.shown();
        padded_count = (count + GROUP - 1) / GROUP * GROUP;
        starts.assign(padded_count, 0);
        taps.assign(count, 1);
        if (interpolation == NEAREST) return pick_nearest(span);
        if (interpolation == BILINEAR) return weigh(span, 1, [](double x) { return std::max(1 - x, 0.0); });
        weigh(span, 2, [](double x) {  // Keys's cubic, with a = -0.5
            return x < 1 ? (1.5 * x - 2.5) * x * x + 1 : x < 2 ? ((2.5 - 0.5 * x) * x - 4) * x + 2 : 0;
        });
    }

    // A centre often falls between two pixels. Adding the steps up, as Pillow does, decides those as it does.
    void pick_nearest(const Span& span) {
        int64_t pixel = span.first_shown() >> 16 << 16;  // but not billions of them
        double centre = span.shift + (pixel + 0.5) * span.scale;
        for (; pixel < span.first_shown(); pixel++) centre += span.scale;
        auto nearest = [&] { return std::clamp<int64_t>(centre, 0, span.length - 1); };
        first = nearest(), groups = 1, shift = 14;
        weights.assign(padded_count * GROUP, 0);
        for (size_t i = 0; i < count; i++, centre += span.scale) {
            starts[i] = nearest() - first;
            weights[place(i, 0)] = 1 << shift;
        }
        length = starts[count - 1] + 1;
    }

    // `kernel` gives the weight at a distance, and is zero from `support` on.
    template <class Kernel>
    void weigh(const Span& span, double support, Kernel kernel) {
        const int64_t source = span.length, offset = span.first_shown();
        const double scale = std::min<double>(span.scale, source), stretch = std::max(scale, 1.0);
        const double radius = support * stretch, margin = 0.49 * scale;
        // Only a shifted span has centres so near an edge, where a weight would be too large for 16 bits.
        auto centre = [&](size_t pixel) {
            return std::clamp(span.shift + (offset + pixel + 0.5) * scale, margin, source - margin);
        };
        auto begin = [&](size_t pixel) { return std::max<int64_t>(centre(pixel) - radius + 0.5, 0); };
        auto end = [&](size_t pixel) { return std::min<int64_t>(centre(pixel) + radius + 0.5, source); };

        first = begin(0);
        length = end(count - 1) - first;
        for (size_t pixel = 0; pixel < count; pixel++) {
            starts[pixel] = begin(pixel) - first;
            taps[pixel] = end(pixel) - begin(pixel);
        }
        groups = (*std::max_element(taps.begin(), taps.end()) + GROUP - 1) / GROUP;
        weights.assign(groups * padded_count * GROUP, 0);
        // No weight exceeds 1.4 / stretch, so wider filters have room for more bits. Sums must fit in 32.
        shift = std::min(14 + std::ilogb(stretch), 22);

        double slope = 1 / stretch;
        for (size_t pixel = 0; pixel < count; pixel++) {
            double distance = first + starts[pixel] + 0.5 - centre(pixel);
            auto weight = [&](int tap) { return kernel(std::fabs(distance + tap) * slope); };
            double total = 0, so_far = 0;
            for (int tap = 0; tap < taps[pixel]; tap++) total += weight(tap);
            // The running sum is what gets rounded, so that a flat colour stays exactly as it is.
            double unit = (1 << shift) / total;
            for (int tap = 0, given = 0; tap < taps[pixel]; tap++) {
                so_far += weight(tap);
                int due = int(so_far * unit + 0.5);
                weights[place(pixel, tap)] = due - given;
                given = due;
            }
        }
    }

    // The bytes that a source row must have room for. Those after its pixels only meet weights of zero.
    size_t row_bytes(size_t channels) const { return (length + groups * GROUP) * channels + SLACK; }
};

template <size_t channels>
void resize_row_portable(uint8_t* __restrict target, const uint8_t* __restrict row, const Filter& filter) {
    for (size_t pixel = 0; pixel < filter.count; pixel++) {
        const uint8_t* source = row + filter.starts[pixel] * channels;
        int32_t sums[channels];
        std::fill_n(sums, channels, 1 << (filter.shift - 1));
        for (int tap = 0; tap < filter.taps[pixel]; tap++) {
            int32_t weight = filter.weights[filter.place(pixel, tap)];
#pragma GCC unroll 3
            for (size_t c = 0; c < channels; c++) sums[c] += source[tap * channels + c] * weight;
        }
        for (size_t c = 0; c < channels; c++) *target++ = clip(sums[c] >> filter.shift);
    }
}

// In blocks of a known length, which the compiler vectorises.
inline void blend_rows_portable(uint8_t* target, const uint8_t* rows, size_t stride, size_t nbytes,
                                const Filter& filter, size_t pixel) {
    constexpr size_t BLOCK = SLACK;
    for (size_t done = 0; done < nbytes; done += BLOCK) {
        int32_t sums[BLOCK];
        uint8_t blended[BLOCK];
        std::fill_n(sums, BLOCK, 1 << (filter.shift - 1));
        for (int tap = 0; tap < filter.taps[pixel]; tap++) {
            int16_t weight = filter.weights[filter.place(pixel, tap)];
            for (size_t i = 0; i < BLOCK; i++) sums[i] += rows[tap * stride + done + i] * weight;
        }
        for (size_t i = 0; i < BLOCK; i++) blended[i] = clip(sums[i] >> filter.shift);
        std::memcpy(target + done, blended, std::min(BLOCK, nbytes - done));
    }
}

#ifdef __x86_64__
namespace avx2 {

KERNEL_AVX2 KERNEL_INLINE __m256i load(const void* source) {
    return _mm256_loadu_si256(static_cast<const __m256i_u*>(source));
}

KERNEL_AVX2 KERNEL_INLINE __m256i load_halves(const uint8_t* low, const uint8_t* high) {
    return _mm256_inserti128_si256(
        _mm256_castsi128_si256(_mm_loadu_si128(reinterpret_cast<const __m128i_u*>(low))),
        _mm_loadu_si128(reinterpret_cast<const __m128i_u*>(high)), 1);
}

// Each half of `pixels` begins with four RGB pixels. Gives their weighted sum, as (R, G, B, 0).
KERNEL_AVX2 KERNEL_INLINE __m256i weigh(__m256i pixels, __m256i first_weights, __m256i second_weights) {
    const __m256i first_pair =
        _mm256_broadcastsi128_si256(_mm_setr_epi8(0, -1, 3, -1, 1, -1, 4, -1, 2, -1, 5, -1, -1, -1, -1, -1));
    const __m256i second_pair = _mm256_broadcastsi128_si256(
        _mm_setr_epi8(6, -1, 9, -1, 7, -1, 10, -1, 8, -1, 11, -1, -1, -1, -1, -1));
    return _mm256_add_epi32(_mm256_madd_epi16(_mm256_shuffle_epi8(pixels, first_pair), first_weights),
                            _mm256_madd_epi16(_mm256_shuffle_epi8(pixels, second_pair), second_weights));
}

// Four pixels at a time. Up to half the size needs one group, and is worth a loop of its own.
template <bool one_group>
KERNEL_AVX2 void resize_rgb_row(uint8_t* target, const uint8_t* row, const Filter& filter) {
    const __m256i half = _mm256_set1_epi32(1 << (filter.shift - 1)), shift = _mm256_set1_epi32(filter.shift);
    const __m128i drop_zeros = _mm_setr_epi8(0, 1, 2, 4, 5, 6, 8, 9, 10, 12, 13, 14, -1, -1, -1, -1);
    const size_t count = filter.padded_count, groups = one_group ? 1 : filter.groups;
    const int32_t* starts = filter.starts.data();
    const int16_t* all_weights = filter.weights.data();
    for (size_t pixel = 0; pixel < count; pixel += 4, starts += 4, target += 12) {
        __m256i even = half, odd = half;
        for (size_t group = 0; group < groups; group++) {
            const uint8_t* source = row + group * 12;
            __m256i weights = load(all_weights + (group * count + pixel) * 4);
            __m256i even_pixels = load_halves(source + starts[0] * 3L, source + starts[2] * 3L);
            __m256i odd_pixels = load_halves(source + starts[1] * 3L, source + starts[3] * 3L);
            even = _mm256_add_epi32(even, weigh(even_pixels, _mm256_shuffle_epi32(weights, 0x00),
                                                _mm256_shuffle_epi32(weights, 0x55)));
            odd = _mm256_add_epi32(odd, weigh(odd_pixels, _mm256_shuffle_epi32(weights, 0xAA),
                                              _mm256_shuffle_epi32(weights, 0xFF)));
        }
        __m256i words = _mm256_packs_epi32(_mm256_srav_epi32(even, shift), _mm256_srav_epi32(odd, shift));
        __m128i bytes = _mm_packus_epi16(_mm256_castsi256_si128(words), _mm256_extracti128_si256(words, 1));
        _mm_storeu_si128(reinterpret_cast<__m128i_u*>(target), _mm_shuffle_epi8(bytes, drop_zeros));
    }
}

KERNEL_AVX2 inline void resize_gray_row(uint8_t* target, const uint8_t* row, const Filter& filter) {
    const __m128i half = _mm_set1_epi32(1 << (filter.shift - 1)), shift = _mm_set1_epi32(filter.shift);
    const size_t count = filter.padded_count, groups = filter.groups;
    const int32_t* starts = filter.starts.data();
    const int16_t* weights = filter.weights.data();
    for (size_t pixel = 0; pixel < count; pixel += 4, starts += 4, target += 4) {
        __m256i pairs = _mm256_setzero_si256();
        for (size_t group = 0; group < groups; group++) {
            auto four = [source = reinterpret_cast<const char*>(row) + group * 4](int32_t start) {
                return kernels::load<int32_t>(source + start);
            };
            __m128i pixels =
                _mm_setr_epi32(four(starts[0]), four(starts[1]), four(starts[2]), four(starts[3]));
            pairs = _mm256_add_epi32(pairs, _mm256_madd_epi16(_mm256_cvtepu8_epi16(pixels),
                                                              load(weights + (group * count + pixel) * 4)));
        }
        __m128i sums = _mm_hadd_epi32(_mm256_castsi256_si128(pairs), _mm256_extracti128_si256(pairs, 1));
        sums = _mm_srav_epi32(_mm_add_epi32(sums, half), shift);
        sums = _mm_packs_epi32(sums, sums);
        kernels::store(reinterpret_cast<char*>(target), _mm_cvtsi128_si32(_mm_packus_epi16(sums, sums)));
    }
}

// At least 32 bytes. Two rows at a time; an odd last row is paired with itself, under a weight of zero.
KERNEL_AVX2 inline void blend_rows(uint8_t* target, const uint8_t* rows, size_t stride, size_t nbytes,
                                   const Filter& filter, size_t pixel) {
    const __m256i half = _mm256_set1_epi32(1 << (filter.shift - 1)), shift = _mm256_set1_epi32(filter.shift);
    const __m256i zero = _mm256_setzero_si256();
    const size_t taps = filter.taps[pixel], group_stride = filter.padded_count * 4;
    const int16_t* weights = filter.weights.data() + pixel * 4;
    for (size_t done = 0; done < nbytes; done += 32) {
        size_t at = std::min(done, nbytes - 32);
        __m256i a = half, b = half, c = half, d = half;
        for (size_t tap = 0; tap < taps; tap += 2) {
            auto two_weights = reinterpret_cast<const char*>(weights + tap / 4 * group_stride + tap % 4);
            __m256i pair = _mm256_set1_epi32(kernels::load<int32_t>(two_weights));
            __m256i upper = load(rows + tap * stride + at);
            __m256i lower = load(rows + std::min(tap + 1, taps - 1) * stride + at);
            __m256i low = _mm256_unpacklo_epi8(upper, lower), high = _mm256_unpackhi_epi8(upper, lower);
            a = _mm256_add_epi32(a, _mm256_madd_epi16(_mm256_unpacklo_epi8(low, zero), pair));
            b = _mm256_add_epi32(b, _mm256_madd_epi16(_mm256_unpackhi_epi8(low, zero), pair));
            c = _mm256_add_epi32(c, _mm256_madd_epi16(_mm256_unpacklo_epi8(high, zero), pair));
            d = _mm256_add_epi32(d, _mm256_madd_epi16(_mm256_unpackhi_epi8(high, zero), pair));
        }
        __m256i low = _mm256_packs_epi32(_mm256_srav_epi32(a, shift), _mm256_srav_epi32(b, shift));
        __m256i high = _mm256_packs_epi32(_mm256_srav_epi32(c, shift), _mm256_srav_epi32(d, shift));
        _mm256_storeu_si256(reinterpret_cast<__m256i_u*>(target + at), _mm256_packus_epi16(low, high));
    }
}

}  // namespace avx2
#endif

// `row` starts at the filter's first source pixel, and has `row_bytes`. The target is followed by SLACK.
inline void resize_row(uint8_t* target, const uint8_t* row, size_t channels, const Filter& filter) {
#ifdef __x86_64__
    if (kernels::use_avx2) {
        if (channels == 1) return avx2::resize_gray_row(target, row, filter);
        return (filter.groups == 1 ? avx2::resize_rgb_row<true> : avx2::resize_rgb_row<false>)(target, row,
                                                                                               filter);
    }
#endif
    (channels == 1 ? resize_row_portable<1> : resize_row_portable<3>)(target, row, filter);
}

// Makes row `pixel` from `rows`, which start at the filter's first source row and are followed by SLACK.
inline void blend_rows(uint8_t* target, const uint8_t* rows, size_t stride, size_t nbytes,
                       const Filter& filter, size_t pixel) {
    rows += filter.starts[pixel] * stride;
#ifdef __x86_64__
    if (kernels::use_avx2 && nbytes >= 32)
        return avx2::blend_rows(target, rows, stride, nbytes, filter, pixel);
#endif
    blend_rows_portable(target, rows, stride, nbytes, filter, pixel);
}

}  // namespace images
