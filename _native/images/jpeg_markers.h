// Tells ordinary, whole JPEGs from everything else, without decoding them.
//
// A cropped decode stops at the last row that it needs, so it would notice a cut-off file under some crops
// and not under others. Walking the markers first gives one answer for each file.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <string_view>

namespace images::jpeg {

struct Frame {
    int height, width, components;
    bool progressive;
    int orientation;  // as EXIF numbers them, from 1 (stored upright) to 8

    bool is_one_of(int a, int b, int c, int d) const {
        return orientation == a || orientation == b || orientation == c || orientation == d;
    }
    // To stand it upright: reverse the order of the rows, and of the columns, and then transpose.
    bool reverses_rows() const { return is_one_of(3, 4, 6, 7); }
    bool reverses_columns() const { return is_one_of(2, 3, 7, 8); }
    bool transposes() const { return orientation >= 5; }
};

enum Marker : uint8_t {
    BASELINE_FRAME = 0xC0,
    PROGRESSIVE_FRAME = 0xC2,
    HUFFMAN_TABLES = 0xC4,
    FIRST_RESTART = 0xD0,
    LAST_RESTART = 0xD7,
    START_OF_IMAGE = 0xD8,
    END_OF_IMAGE = 0xD9,
    START_OF_SCAN = 0xDA,
    QUANTIZATION_TABLES = 0xDB,
    RESTART_INTERVAL = 0xDD,
    FIRST_APPLICATION = 0xE0,
    METADATA = 0xE1,  // EXIF or XMP
    LAST_APPLICATION = 0xEF,
    COMMENT = 0xFE,
    PREFIX = 0xFF,  // of every marker; more of them before a marker are padding
};

inline bool has_signature(const uint8_t* data, size_t size) {
    return size >= 3 && data[0] == PREFIX && data[1] == START_OF_IMAGE && data[2] == PREFIX;
}

inline int big_endian(const uint8_t* data) { return data[0] << 8 | data[1]; }

// The marker after the entropy-coded data at `at`, or `end`.
inline const uint8_t* end_of_scan(const uint8_t* at, const uint8_t* end) {
    while (end - at >= 2) {
        at = static_cast<const uint8_t*>(std::memchr(at, PREFIX, end - at - 1));
        if (!at) break;
        if (at[1] != 0 && at[1] != PREFIX && (at[1] < FIRST_RESTART || at[1] > LAST_RESTART)) return at;
        at++;
    }
    return end;
}

// These two give the orientation that a METADATA segment states, or -1.
inline int64_t exif_orientation(std::string_view segment) {
    using namespace std::string_view_literals;
    constexpr uint32_t ORIENTATION = 0x112, SHORT = 3, LONG = 4, ENTRY = 12;
    const bool is_little = segment.substr(0, 10) == "Exif\0\0II*\0"sv;
    if (segment.size() < 14 || !(is_little || segment.substr(0, 10) == "Exif\0\0MM\0*"sv)) return -1;
    const std::string_view tiff = segment.substr(6);
    auto number = [&](uint64_t at, int nbytes) {
        uint32_t value = 0;
        for (int i = 0; i < nbytes; i++)
            value = value << 8 | uint8_t(tiff[at + (is_little ? nbytes - 1 - i : i)]);
        return value;
    };
    uint64_t at = number(4, 4) + uint64_t(2);  // the first directory's entries, which follow their number
    if (at > tiff.size()) return -1;
    for (uint32_t left = number(at - 2, 2); left && at + ENTRY <= tiff.size(); left--, at += ENTRY) {
        uint32_t type = number(at + 2, 2);
        if (number(at, 2) == ORIENTATION && (type == SHORT || type == LONG))
            return number(at + 8, type == SHORT ? 2 : 4);
    }
    return -1;
}

inline int64_t xmp_orientation(std::string_view segment) {
    if (segment.substr(0, 28) != "http://ns.adobe.com/xap/1.0/") return -1;
    for (std::string_view name : {"tiff:Orientation=\"", "tiff:Orientation>"}) {
        size_t at = segment.find(name);
        if (at != segment.npos && at + name.size() < segment.size()) return segment[at + name.size()] - '0';
    }
    return -1;
}

// True for an 8-bit, Huffman-coded JPEG of one or three components, well formed up to its end marker.
inline bool read_frame(const uint8_t* data, size_t size, Frame* frame) {
    if (!has_signature(data, size)) return false;
    *frame = {};
    bool has_scan = false, has_last_scan = false;
    int64_t by_exif = -1, by_xmp = -1;
    for (const uint8_t *at = data + 2, *end = data + size; end - at >= 2 && at[0] == PREFIX;) {
        uint8_t marker = at[1];
        if (marker == PREFIX) {
            at++;
            continue;
        }
        if (marker == END_OF_IMAGE) {
            int64_t stated = by_exif < 0 ? by_xmp : by_exif;
            frame->orientation = stated >= 1 && stated <= 8 ? stated : 1;
            return has_scan;
        }
        if (has_last_scan || end - at < 4) return false;
        const uint8_t* body = at + 4;
        int length = big_endian(at + 2) - 2;
        if (length < 0 || length > end - body) return false;
        at = body + length;

        if (marker >= BASELINE_FRAME && marker <= PROGRESSIVE_FRAME) {
            if (frame->components || length < 6 || body[0] != 8) return false;
            *frame = {big_endian(body + 1), big_endian(body + 3), body[5], marker == PROGRESSIVE_FRAME, 1};
            if (!frame->height || !frame->width) return false;
            if (frame->components != 1 && frame->components != 3) return false;
        } else if (marker == START_OF_SCAN) {
            if (!frame->components || length < 1) return false;
            has_last_scan = !has_scan && !frame->progressive && body[0] == frame->components;
            has_scan = true;
            at = end_of_scan(at, end);
        } else if (marker == METADATA && !has_scan) {
            std::string_view segment(reinterpret_cast<const char*>(body), length);
            if (by_exif < 0) by_exif = exif_orientation(segment);
            if (by_xmp < 0) by_xmp = xmp_orientation(segment);
        } else if (marker != HUFFMAN_TABLES && marker != QUANTIZATION_TABLES && marker != RESTART_INTERVAL &&
                   marker != COMMENT && (marker < FIRST_APPLICATION || marker > LAST_APPLICATION)) {
            return false;
        }
    }
    return false;
}

}  // namespace images::jpeg
