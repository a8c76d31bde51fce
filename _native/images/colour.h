// The augmentations that change each pixel by itself, with the values that Pillow gives.
// They work in place on planes of 8-bit pixels, where plain loops vectorise.
#pragma once

#include "images/pixels.h"

namespace images {

struct Planes {
    uint8_t* data;
    size_t height, width, channels;  // 1 or 3

    size_t area() const { return height * width; }
    uint8_t* plane(size_t channel) const { return data + channel * area(); }
};

// In blocks of a known length, which the compiler vectorises.
template <class Body>
KERNEL_INLINE void in_blocks(size_t count, Body body) {
    constexpr size_t BLOCK = 32;
    size_t done = 0;
    for (; done + BLOCK <= count; done += BLOCK) {
#pragma GCC ivdep
        for (size_t i = 0; i < BLOCK; i++) body(done + i);
    }
    for (; done < count; done++) body(done);
}

#ifdef __x86_64__
template <class Body>
KERNEL_AVX2 __attribute__((flatten)) void for_each_avx2(size_t count, Body body) {
    in_blocks(count, body);
}
#endif

// Calls `body(i)` for each i below `count`. No call may read what another writes, and `body` must capture by
// value. It is compiled for AVX2 and without, and both give the same bytes.
template <class Body>
__attribute__((flatten)) void for_each(size_t count, Body body) {
#ifdef __x86_64__
    if (kernels::use_avx2) return for_each_avx2(count, body);
#endif
    in_blocks(count, body);
}

// A factor of 0 gives `base`, 1 leaves the plane as it is, and more takes it further from `base`.
inline void blend(uint8_t* plane, const uint8_t* base, size_t area, float factor) {
    for_each(area, [=](size_t i) { plane[i] = clip(int(base[i] + factor * (plane[i] - base[i]))); });
}

inline void blend_all(Planes image, const uint8_t* base, float factor) {
    for (size_t c = 0; c < image.channels; c++) blend(image.plane(c), base, image.area(), factor);
}

inline void write_luma(uint8_t* target, Planes image) {
    if (image.channels == 1) return void(std::memcpy(target, image.data, image.area()));
    const uint8_t *red = image.plane(0), *green = image.plane(1), *blue = image.plane(2);
    for_each(image.area(), [=](size_t i) { target[i] = luma(red[i], green[i], blue[i]); });
}

// Here and below, `spare` has room for the image.
inline void adjust_brightness(Planes image, uint8_t* spare, float factor) {
    std::memset(spare, 0, image.area());
    blend_all(image, spare, factor);
}

inline void adjust_saturation(Planes image, uint8_t* spare, float factor) {
    write_luma(spare, image);
    blend_all(image, spare, factor);
}

inline void adjust_contrast(Planes image, uint8_t* spare, float factor) {
    write_luma(spare, image);
    uint64_t total = 0;
    in_blocks(image.area(), [&](size_t i) { total += spare[i]; });
    std::memset(spare, (total + image.area() / 2) / image.area(), image.area());
    blend_all(image, spare, factor);
}

// Goes through 8-bit HSV. One step of hue is up to six levels, so each rounding on the way there is Pillow's.
inline void shift_hue(Planes image, double turns) {
    if (image.channels == 1) return;
    const int shift = int(turns * 255);
    uint8_t *reds = image.plane(0), *greens = image.plane(1), *blues = image.plane(2);
    for_each(image.area(), [=](size_t i) {
        const int red = reds[i], green = greens[i], blue = blues[i];
        const int value = std::max(std::max(red, green), blue);
        const int chroma = value - std::min(std::min(red, green), blue);
        // Masks, since branches would not vectorise. They say which channel is the largest.
        const int is_red = -(red == value), is_green = -(green == value) & ~is_red;
        const int is_blue = ~(is_red | is_green);
        const int next = (is_red & green) | (is_green & blue) | (is_blue & red);
        const int previous = (is_red & blue) | (is_green & red) | (is_blue & green);
        const float divisor = chroma + (chroma == 0);
        const float sixths = double((is_green & 2) | (is_blue & 4)) + (value - previous) / divisor -
                             (value - next) / divisor;
        const double circle = sixths / 6.0 + 1;
        const int hue = (int(float(circle - int(circle)) * 255.0) + shift) & 255;

        const float fall = value * int(255 * chroma / float(value + (value == 0))) * (1 / 65025.f);
        auto level = [&](int phase) {  // in sixths of the circle, each of 255 steps
            int at = hue * 6 + phase * 255;
            at -= -(at >= 6 * 255) & 6 * 255;
            return int(value + 0.5f - fall * clip(std::min(at, 4 * 255 - at)));
        };
        reds[i] = level(5), greens[i] = level(3), blues[i] = level(1);
    });
}

inline void posterize(Planes image, int bits) {
    const uint8_t kept = 0xFF00 >> bits;
    for_each(image.channels * image.area(), [=, data = image.data](size_t i) { data[i] &= kept; });
}

inline void solarize(Planes image, double threshold) {
    const int16_t least = std::ceil(threshold);
    uint8_t* data = image.data;
    for_each(image.channels * image.area(), [=](size_t i) { data[i] ^= -(data[i] >= least); });
}

// `fill_table` makes a plane's new levels from its histogram, and from its extreme levels, which differ.
template <class FillTable>
void remap_levels(Planes image, FillTable fill_table) {
    for (size_t c = 0, area = image.area(); c < image.channels; c++) {
        uint8_t *plane = image.plane(c), table[256];
        uint32_t counts[4][256] = {};  // four, so that a flat colour does not wait on one counter
        for (size_t i = 0; i < area; i++) counts[i % 4][plane[i]]++;
        for (int i = 0; i < 256; i++) counts[0][i] += counts[1][i] + counts[2][i] + counts[3][i];
        int darkest = 0, lightest = 255;
        while (!counts[0][darkest]) darkest++;
        while (!counts[0][lightest]) lightest--;
        if (darkest == lightest) continue;
        fill_table(table, counts[0], darkest, lightest);
        for (size_t i = 0; i < area; i++) plane[i] = table[plane[i]];
    }
}

inline void autocontrast(Planes image) {
    remap_levels(image, [](uint8_t* table, const uint32_t*, int darkest, int lightest) {
        double gain = 255.0 / (lightest - darkest);
        for (int level = 0; level < 256; level++) table[level] = clip(int(level * gain - darkest * gain));
    });
}

inline void equalize(Planes image) {
    remap_levels(image, [&](uint8_t* table, const uint32_t* counts, int, int lightest) {
        uint64_t per_level = (image.area() - counts[lightest]) / 255, darker = per_level / 2;
        for (int level = 0; level < 256; darker += counts[level++])
            table[level] = per_level ? std::min<uint64_t>(darker / per_level, 255) : level;
    });
}

}  // namespace images
