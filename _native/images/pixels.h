// Images in memory, and the loops that change their channels and their layout.
#pragma once

#include "images/resize.h"

namespace images {

// 8-bit pixels with any strides. One or two channels are gray, three or four RGB; the last of two or four
// is alpha.
struct Pixels {
    const uint8_t* data;
    ptrdiff_t height, width, channels;
    ptrdiff_t row_stride, pixel_stride, channel_stride;
};

// ITU-R 601, in 16 bits.
inline uint8_t luma(int red, int green, int blue) {
    return (red * 19595 + green * 38470 + blue * 7471 + 0x8000) >> 16;
}

// Copies `count` pixels of a row as gray or RGB, and lays them on the RGB colour `background` by their alpha.
inline void lay_row(uint8_t* target, size_t channels, const Pixels& image, ptrdiff_t row, ptrdiff_t left,
                    size_t count, const uint8_t* background) {
    const uint8_t* source = image.data + row * image.row_stride + left * image.pixel_stride;
    const ptrdiff_t step = image.channels < 3 ? 0 : image.channel_stride;
    for (; count; count--, source += image.pixel_stride, target += channels) {
        unsigned alpha = source[(image.channels - 1) * image.channel_stride], rest = 255 - alpha;
        auto laid = [&](int c) { return (source[c * step] * alpha + background[c] * rest + 127) / 255; };
        uint8_t red = laid(0), green = laid(1), blue = laid(2);
        if (channels == 1) *target = luma(red, green, blue);
        else target[0] = red, target[1] = green, target[2] = blue;
    }
}

// Copies `count` pixels of a row as gray or RGB, with the values of Pillow's `convert`.
KERNEL_INLINE void convert_row(uint8_t* target, size_t channels, const Pixels& image, ptrdiff_t row,
                               ptrdiff_t left, size_t count) {
    const uint8_t* source = image.data + row * image.row_stride + left * image.pixel_stride;
    const ptrdiff_t stride = image.pixel_stride, step = image.channels < 3 ? 0 : image.channel_stride;
    if (stride == ptrdiff_t(channels) && step == (channels == 1 ? 0 : 1)) {
        std::memcpy(target, source, count * channels);
    } else if (channels == 1) {
        for (; count; count--, source += stride) *target++ = luma(source[0], source[step], source[2 * step]);
    } else {
        for (; count; count--, source += stride, target += 3)
            target[0] = source[0], target[1] = source[step], target[2] = source[2 * step];
    }
}

#ifdef __x86_64__
namespace avx2 {

// These two do the first pixels of a target row, and return how many.
KERNEL_AVX2 inline size_t split_rgb(uint8_t* target, size_t plane, const uint8_t* row, size_t width,
                                    bool flip) {
    const __m256i by_channel = _mm256_broadcastsi128_si256(
        flip ? _mm_setr_epi8(9, 6, 3, 0, 10, 7, 4, 1, 11, 8, 5, 2, -1, -1, -1, -1)
             : _mm_setr_epi8(0, 3, 6, 9, 1, 4, 7, 10, 2, 5, 8, 11, -1, -1, -1, -1));
    const __m256i join_halves =
        flip ? _mm256_setr_epi32(4, 0, 5, 1, 6, 2, 7, 3) : _mm256_setr_epi32(0, 4, 1, 5, 2, 6, 3, 7);
    size_t done = 0;
    for (; done + 8 <= width; done += 8) {
        const uint8_t* source = row + (flip ? width - 8 - done : done) * 3;
        __m256i halves = _mm256_shuffle_epi8(load_halves(source, source + 12), by_channel);
        __m256i planes = _mm256_permutevar8x32_epi32(halves, join_halves);
        char* red = reinterpret_cast<char*>(target + done);
        kernels::store(red, _mm256_extract_epi64(planes, 0));
        kernels::store(red + plane, _mm256_extract_epi64(planes, 1));
        kernels::store(red + 2 * plane, _mm256_extract_epi64(planes, 2));
    }
    return done;
}

KERNEL_AVX2 inline size_t mirror_rgb(uint8_t* target, const uint8_t* row, size_t width) {
    const __m128i reversed = _mm_setr_epi8(9, 10, 11, 6, 7, 8, 3, 4, 5, 0, 1, 2, -1, -1, -1, -1);
    size_t done = 0;
    for (; done + 4 <= width; done += 4) {
        __m128i pixels = _mm_loadu_si128(reinterpret_cast<const __m128i_u*>(row + (width - 4 - done) * 3));
        _mm_storeu_si128(reinterpret_cast<__m128i_u*>(target + done * 3), _mm_shuffle_epi8(pixels, reversed));
    }
    return done;
}

}  // namespace avx2
#endif

// Copies a contiguous HWC image: mirrored if `flip`, and as CHW if `planar`. For RGB, one at least of those
// holds. Both images are followed by SLACK.
inline void rearrange(uint8_t* target, const uint8_t* source, size_t height, size_t width, size_t channels,
                      bool flip, bool planar) {
    const size_t pixel_step = planar ? 1 : channels, channel_step = planar ? height * width : 1;
    for (size_t y = 0; y < height; y++, source += width * channels, target += width * pixel_step) {
        size_t x = 0;
#ifdef __x86_64__
        if (kernels::use_avx2 && channels == 3) {
            x = planar ? avx2::split_rgb(target, channel_step, source, width, flip)
                       : avx2::mirror_rgb(target, source, width);
        }
#endif
        for (; x < width; x++) {
            const uint8_t* pixel = source + (flip ? width - 1 - x : x) * channels;
            for (size_t c = 0; c < channels; c++) target[x * pixel_step + c * channel_step] = pixel[c];
        }
    }
}

inline void interleave_rgb(uint8_t* __restrict target, const uint8_t* __restrict planes, size_t area) {
    for (size_t i = 0; i < area; i++, target += 3)
        target[0] = planes[i], target[1] = planes[area + i], target[2] = planes[2 * area + i];
}

}  // namespace images
