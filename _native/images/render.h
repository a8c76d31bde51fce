// Makes the 8-bit pixels of one sample from an image: cropped, resized, padded, flipped and laid out.
// Source rows are resized as they are decoded, so a large image is seldom whole in memory.
#pragma once

#include <sched.h>

#include <cstdio>
#include <new>

#include "images/jpeg_decoder.h"
#include "images/pixels.h"

namespace images {

struct Plan {
    Span rows, columns;
    size_t channels;
    Interpolation interpolation;
    const uint8_t* background;  // for pixels with alpha; null to ignore that
    bool flip;
};

// One thread's buffers. They are kept from image to image, since fresh pages cost more than the resize.
struct Workspace {
    static constexpr size_t MOST_KEPT = 16 << 20;  // bytes in a buffer that is larger than the image needs

    std::vector<uint8_t> decoded_row, decoded_part, source_row, between_passes, window, rearranged;
    Filter horizontal, vertical;
    char problem[jpeg::MESSAGE_LENGTH];  // why the last image failed
    bool out_of_memory;

    static uint8_t* room(std::vector<uint8_t>& buffer, size_t nbytes) {
        nbytes += SLACK;
        if (buffer.size() < nbytes || buffer.size() > std::max(nbytes, MOST_KEPT))
            buffer = std::vector<uint8_t>(nbytes);
        return buffer.data();
    }
};

static thread_local Workspace workspace;

// A source of rows has `select`, to choose the first row and the columns, and then `read` for each row.
struct RowsInMemory {
    const Pixels& image;
    size_t channels;
    const uint8_t* background;  // null unless the image has alpha that counts
    int64_t row = 0, left = 0, width = 0;

    bool select(int64_t top, int64_t first, int64_t count) {
        row = top, left = first, width = count;
        return true;
    }
    KERNEL_INLINE bool read(uint8_t* target) {
        if (background) lay_row(target, channels, image, row++, left, width, background);
        else convert_row(target, channels, image, row++, left, width);
        return true;
    }
};

struct DecodedRows {
    static constexpr int PIXELS_PER_YIELD = 200'000;  // about a millisecond

    jpeg::Decoder& decoder;
    size_t channels;
    uint8_t* buffer;
    Pixels decoded;  // describes the buffer
    int skipped = 0, width = 0;
    int since_yield = 0;  // pixels

    bool select(int64_t top, int64_t first, int64_t count) {
        width = count;
        return decoder.select(top, first, count, &skipped);
    }
    bool read(uint8_t* target) {
        // Workers give way to a waiting event loop between images, which is too seldom for a large one.
        if ((since_yield += decoded.width) > PIXELS_PER_YIELD) since_yield = 0, sched_yield();
        if (!decoder.read(buffer)) return false;
        convert_row(target, channels, decoded, 0, skipped, width);
        return true;
    }
};

// These two write the part of the sample that shows the image, whose rows are `stride` bytes apart.
template <class Rows>
bool copy_shown(uint8_t* target, size_t stride, Rows& source, const Plan& plan) {
    const Span &rows = plan.rows, &columns = plan.columns;
    if (!source.select(rows.start + rows.first_shown(), columns.start + columns.first_shown(),
                       columns.shown()))
        return false;
    for (int64_t y = rows.shown(); y; y--, target += stride) {
        if (!source.read(target)) return false;
    }
    return true;
}

template <class Rows>
bool resize_shown(uint8_t* target, size_t stride, Rows& source, const Plan& plan, Workspace& space) {
    const Span &rows = plan.rows, &columns = plan.columns;
    Filter &horizontal = space.horizontal, &vertical = space.vertical;
    horizontal.build(columns, plan.interpolation);
    vertical.build(rows, plan.interpolation);
    size_t nbytes = horizontal.count * plan.channels, source_bytes = horizontal.length * plan.channels;
    uint8_t* row = space.room(space.source_row, horizontal.row_bytes(plan.channels));
    if (!source.select(rows.start + vertical.first, columns.start + horizontal.first, horizontal.length))
        return false;

    // Widening each row of a tall, thin image would take far more memory than the image has pixels.
    if (source_bytes < nbytes && vertical.length * nbytes > Workspace::MOST_KEPT) {
        uint8_t* kept = space.room(space.between_passes, vertical.length * source_bytes + nbytes);
        uint8_t* widened = kept + vertical.length * source_bytes;
        for (int64_t y = 0; y < vertical.length; y++) {
            if (!source.read(kept + y * source_bytes)) return false;
        }
        for (size_t y = 0; y < vertical.count; y++) {
            blend_rows(row, kept, source_bytes, source_bytes, vertical, y);
            resize_row(widened, row, plan.channels, horizontal);
            std::memcpy(target + y * stride, widened, nbytes);
        }
        return true;
    }
    uint8_t* resized = space.room(space.between_passes, vertical.length * nbytes);
    for (int64_t y = 0; y < vertical.length; y++) {
        if (!source.read(row)) return false;
        resize_row(resized + y * nbytes, row, plan.channels, horizontal);
    }
    for (size_t y = 0; y < vertical.count; y++)
        blend_rows(target + y * stride, resized, nbytes, nbytes, vertical, y);
    return true;
}

template <class Rows>
uint8_t* crop(std::vector<uint8_t>& buffer, Rows&& source, const Plan& plan) {
    const Span &rows = plan.rows, &columns = plan.columns;
    size_t stride = columns.size * plan.channels, nbytes = rows.size * stride;
    uint8_t* window = Workspace::room(buffer, nbytes);
    if (rows.shown() < rows.size || columns.shown() < columns.size) std::memset(window, 0, nbytes);
    if (rows.shown() <= 0 || columns.shown() <= 0) return window;
    uint8_t* shown = window + rows.blank_before() * stride + columns.blank_before() * plan.channels;
    if (rows.is_copy() && columns.is_copy())
        return copy_shown(shown, stride, source, plan) ? window : nullptr;
    Workspace& space = workspace;
    bool is_done = resize_shown(shown, stride, source, plan, space);
    for (Filter* filter : {&space.horizontal, &space.vertical}) {
        if (filter->weights.size() * sizeof(int16_t) > Workspace::MOST_KEPT) *filter = {};
    }
    return is_done ? window : nullptr;
}

inline uint8_t* fail(const char* problem, bool out_of_memory = false) noexcept {
    std::snprintf(workspace.problem, sizeof workspace.problem, "%s", problem);
    workspace.out_of_memory = out_of_memory;
    return nullptr;
}

// The functions below give pixels that last until this thread's next call of the same kind; or null, with the
// workspace's `problem`. A crop is HWC, and is not flipped yet.

inline uint8_t* crop_pixels(const Pixels& image, const Plan& plan) noexcept try {
    const uint8_t* background = image.channels % 2 ? nullptr : plan.background;
    return crop(workspace.window, RowsInMemory{image, plan.channels, background}, plan);
} catch (const std::exception&) {
    return fail("there is no memory to resize it", true);
}

inline uint8_t* crop_jpeg(const jpeg::Library& library, const uint8_t* data, size_t size,
                          const jpeg::Frame& frame, const Plan& plan,
                          std::vector<uint8_t>& target = workspace.window) noexcept try {
    Workspace& space = workspace;
    fail("its header is inconsistent");  // unless the library has words of its own
    // A colour image's own luma is not quite what Pillow makes of its RGB.
    int channels = std::max<int>(frame.components, plan.channels);
    // The library writes an aligned row past the cache, from where it is slow to read back.
    uint8_t* buffer = space.room(space.decoded_row, frame.width * channels + 4) + 4;
    jpeg::Decoder decoder(library, space.problem);
    if (!decoder.create() || !decoder.open(data, size, frame, channels)) return nullptr;
    Pixels decoded = {buffer, 1, frame.width, channels, 0, channels, 1};
    return crop(target, DecodedRows{decoder, plan.channels, buffer, decoded}, plan);
} catch (const std::exception&) {
    return fail("there is no memory to decode it", true);
}

// Decodes the box of the upright image that begins at (`top`, `left`) and has the shape of `part`. It is
// stored as the file has it, and `part` gets the strides that stand it upright.
inline bool decode_part(const jpeg::Library& library, const uint8_t* data, size_t size,
                        const jpeg::Frame& frame, int64_t top, int64_t left, Pixels* part) noexcept {
    int64_t height = part->height, width = part->width;
    if (frame.transposes()) std::swap(top, left), std::swap(height, width);
    if (frame.reverses_rows()) top = frame.height - top - height;
    if (frame.reverses_columns()) left = frame.width - left - width;
    Span rows = {top, height, height, 0, height, 0, 1}, columns = {left, width, width, 0, width, 0, 1};
    Plan plan = {rows, columns, size_t(part->channels), NEAREST, nullptr, false};
    part->data = crop_jpeg(library, data, size, frame, plan, workspace.decoded_part);
    if (!part->data) return false;
    ptrdiff_t down = width * part->channels, across = part->channels;
    if (frame.reverses_rows()) part->data += (height - 1) * down, down = -down;
    if (frame.reverses_columns()) part->data += (width - 1) * across, across = -across;
    if (frame.transposes()) std::swap(down, across);
    part->row_stride = down, part->pixel_stride = across, part->channel_stride = 1;
    return true;
}

inline void drop_large_part() noexcept {
    std::vector<uint8_t>& part = workspace.decoded_part;
    if (part.size() > Workspace::MOST_KEPT) part = std::vector<uint8_t>();
}

// A copy of a crop, as `rearrange` makes it.
inline uint8_t* rearranged(const uint8_t* crop, size_t height, size_t width, size_t channels, bool flip,
                           bool planar) noexcept try {
    uint8_t* target = Workspace::room(workspace.rearranged, height * width * channels);
    rearrange(target, crop, height, width, channels, flip, planar);
    return target;
} catch (const std::exception&) {
    return fail("there is no memory to lay it out", true);
}

// RGB planes as HWC. They take the place of the last crop.
inline uint8_t* interleaved(const uint8_t* planes, size_t area) noexcept try {
    uint8_t* target = Workspace::room(workspace.window, 3 * area);
    interleave_rgb(target, planes, area);
    return target;
} catch (const std::exception&) {
    return fail("there is no memory to lay it out", true);
}

}  // namespace images
