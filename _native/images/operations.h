// The augmentations that mix or move pixels, and one entry to them and to those of colour.h.
#pragma once

#include <array>

#include "images/colour.h"

namespace images {

enum Operation {
    IDENTITY, BRIGHTNESS, CONTRAST, SATURATION, HUE, POSTERIZE, SOLARIZE, AUTOCONTRAST, EQUALIZE, SHARPNESS,
    BLUR, SHEAR_X, SHEAR_Y, TRANSLATE_X, TRANSLATE_Y, ROTATE, ERASE,
};

// What some operations need besides their amount.
struct Settings {
    size_t radius_x, radius_y;  // of a blur; less than the image's sides
    Interpolation interpolation;
    uint8_t fill[3];  // where a moved image leaves a gap
};

// The base is Pillow's SMOOTH filter, which leaves the border as it is.
inline void adjust_sharpness(Planes image, uint8_t* spare, float factor) {
    const size_t width = image.width;
    for (size_t c = 0; c < image.channels && width > 2; c++) {
        std::memcpy(spare, image.plane(c), image.area());
        for (size_t y = 1; y + 1 < image.height; y++) {
            const uint8_t *row = image.plane(c) + y * width, *above = row - width, *below = row + width;
            for_each(width - 2, [=, target = spare + y * width + 1](size_t x) {
                auto three = [x](const uint8_t* from) { return from[x] + from[x + 1] + from[x + 2]; };
                target[x] = uint16_t(three(above) + three(row) + three(below) + 4 * row[x + 1] + 6) / 13;
            });
        }
        blend(image.plane(c), spare, image.area(), factor);
    }
}

// The weights at distances 0, 1, 2 ... Those beyond 4 sigma would change no pixel.
inline std::vector<float> gaussian(double sigma, size_t radius) {
    std::vector<float> weights(size_t(std::min<double>(radius, std::ceil(4 * sigma))) + 1);
    double total = -1;
    for (size_t i = 0; i < weights.size(); i++)
        total += 2 * (weights[i] = std::exp(-0.5 * (i / sigma) * (i / sigma)));
    for (float& weight : weights) weight /= total;
    return weights;
}

// The image is mirrored at its edges, as in torchvision.
inline void blur(Planes image, uint8_t* spare, double sigma, const Settings& settings) {
    const std::vector<float> across = gaussian(sigma, settings.radius_x);
    const std::vector<float> down = gaussian(sigma, settings.radius_y);
    const size_t height = image.height, width = image.width, margin = across.size() - 1;
    std::vector<float> buffer(2 * width + 2 * margin);
    float *line = buffer.data() + margin, *sums = line + width + margin;
    for (size_t c = 0; c < image.channels; c++) {
        std::memcpy(spare, image.plane(c), image.area());
        for (size_t y = 0; y < height; y++) {
            for_each(width, [=, row = spare + y * width, w = down[0]](size_t x) { line[x] = w * row[x]; });
            for (size_t k = 1; k < down.size(); k++) {
                const uint8_t* above = spare + (y >= k ? y - k : k - y) * width;
                const uint8_t* below = spare + (y + k < height ? y + k : 2 * (height - 1) - y - k) * width;
                for_each(width, [=, w = down[k]](size_t x) { line[x] += w * (above[x] + below[x]); });
            }
            for_each(width, [=, w = across[0]](size_t x) { sums[x] = w * line[x] + 0.5f; });
            for (size_t k = 1; k <= margin; k++) {
                *(line - k) = line[k], line[width - 1 + k] = line[width - 1 - k];
                const float *left = line - k, *right = line + k;
                for_each(width, [=, w = across[k]](size_t x) { sums[x] += w * (left[x] + right[x]); });
            }
            for_each(width, [=, row = image.plane(c) + y * width](size_t x) { row[x] = clip(int(sums[x])); });
        }
    }
}

// The pixel whose centre is (x, y) comes from (m[0] x + m[1] y + m[2], m[3] x + m[4] y + m[5]).
using Affine = std::array<double, 6>;

// In 16.16 fixed point, which picks the pixels that Pillow picks.
inline void warp_nearest(uint8_t* target, const uint8_t* source, int64_t height, int64_t width, uint8_t fill,
                         const Affine& m) {
    auto fixed = [](double value) { return int64_t(std::floor(value * 65536 + 0.5)); };
    const int64_t step_x = fixed(m[0]), step_y = fixed(m[3]);
    for (int64_t row = 0; row < height; row++) {
        int64_t x = fixed(m[2] + m[0] / 2 + m[1] / 2) + row * fixed(m[1]);
        int64_t y = fixed(m[5] + m[3] / 2 + m[4] / 2) + row * fixed(m[4]);
        for (int64_t i = 0; i < width; i++, x += step_x, y += step_y) {
            uint64_t across = uint64_t(x) >> 16, down = uint64_t(y) >> 16;  // huge where it is negative
            bool is_inside = across < uint64_t(width) && down < uint64_t(height);
            *target++ = is_inside ? source[down * width + across] : fill;
        }
    }
}

// Linear for two taps. For four, the cubic with a = -1, which Pillow uses here though not to resize.
template <int taps>
KERNEL_INLINE float interpolate(const float* v, float t) {
    if constexpr (taps == 2) return v[0] + (v[1] - v[0]) * t;
    const float square = 2 * (v[0] - v[1]) + v[2] - v[3], cube = v[1] - v[0] + v[3] - v[2];
    return v[1] + t * (v[2] - v[0] + t * (square + t * cube));
}

template <int taps>
void warp_smoothly(Planes image, const uint8_t* source, const uint8_t* fill, const Affine m) {
    const int64_t height = image.height, width = image.width, area = height * width;
    for (int64_t row = 0; row < height; row++) {
        for (int64_t column = 0; column < width; column++) {
            uint8_t* target = image.data + row * width + column;
            const double x = m[0] * (column + 0.5) + m[1] * (row + 0.5) + m[2];
            const double y = m[3] * (column + 0.5) + m[4] * (row + 0.5) + m[5];
            if (x < 0 || y < 0 || x >= width || y >= height) {
                for (size_t c = 0; c < image.channels; c++) target[c * area] = fill[c];
                continue;
            }
            const int64_t right = x + 0.5, below = y + 0.5;  // the first pixel whose centre is past it
            const float part_x = x + 0.5 - right, part_y = y + 0.5 - below;
            int64_t columns[taps], rows[taps];
#pragma GCC unroll 4
            for (int k = 0; k < taps; k++) {
                columns[k] = std::clamp<int64_t>(right - taps / 2 + k, 0, width - 1);
                rows[k] = std::clamp<int64_t>(below - taps / 2 + k, 0, height - 1) * width;
            }
            for (size_t c = 0; c < image.channels; c++) {
                float across[4] = {}, down[4] = {};
#pragma GCC unroll 4
                for (int j = 0; j < taps; j++) {
#pragma GCC unroll 4
                    for (int k = 0; k < taps; k++) across[k] = source[c * area + rows[j] + columns[k]];
                    down[j] = interpolate<taps>(across, part_x);
                }
                target[c * area] = clip(int(interpolate<taps>(down, part_y)));
            }
        }
    }
}

inline void warp(Planes image, uint8_t* spare, const Settings& settings, const Affine& m) {
    std::memcpy(spare, image.data, image.channels * image.area());
    auto is_whole = [](double value) { return value == std::floor(value); };
    if (settings.interpolation != NEAREST && !std::all_of(m.begin(), m.end(), is_whole))
        return (settings.interpolation == BILINEAR ? warp_smoothly<2> : warp_smoothly<4>)(image, spare,
                                                                                         settings.fill, m);
    for (size_t c = 0; c < image.channels; c++, spare += image.area())
        warp_nearest(image.plane(c), spare, image.height, image.width, settings.fill[c], m);
}

// Anticlockwise, about the middle.
inline Affine rotation(Planes image, double degrees) {
    const double angle = degrees * (M_PI / 180), cosine = std::cos(angle), sine = std::sin(angle);
    const double x = image.width / 2.0, y = image.height / 2.0;
    return {cosine, -sine, x - cosine * x + sine * y, sine, cosine, y - sine * x - cosine * y};
}

// Any operation but ERASE, which draws as it goes. False if there is no memory.
inline bool operate(Planes image, Operation operation, double amount, const Settings& settings) noexcept try {
    static thread_local std::vector<uint8_t> buffer;
    const size_t nbytes = image.channels * image.area();
    if (buffer.size() < nbytes) buffer = std::vector<uint8_t>(nbytes);
    uint8_t* spare = buffer.data();
    switch (operation) {
        case BRIGHTNESS: adjust_brightness(image, spare, amount); break;
        case CONTRAST: adjust_contrast(image, spare, amount); break;
        case SATURATION: adjust_saturation(image, spare, amount); break;
        case HUE: shift_hue(image, amount); break;
        case POSTERIZE: posterize(image, amount); break;
        case SOLARIZE: solarize(image, amount); break;
        case AUTOCONTRAST: autocontrast(image); break;
        case EQUALIZE: equalize(image); break;
        case SHARPNESS: adjust_sharpness(image, spare, amount); break;
        case BLUR: blur(image, spare, amount, settings); break;
        case SHEAR_X: warp(image, spare, settings, {1, amount, 0, 0, 1, 0}); break;
        case SHEAR_Y: warp(image, spare, settings, {1, 0, 0, amount, 1, 0}); break;
        case TRANSLATE_X: warp(image, spare, settings, {1, 0, -std::trunc(amount), 0, 1, 0}); break;
        case TRANSLATE_Y: warp(image, spare, settings, {1, 0, 0, 0, 1, -std::trunc(amount)}); break;
        case ROTATE: warp(image, spare, settings, rotation(image, amount)); break;
        case IDENTITY: case ERASE: break;
    }
    return true;
} catch (const std::exception&) {
    return false;
}

}  // namespace images
