// Reads a whole file, or a member of a tar file. Nothing stays open, so any number of files can be in use.
#pragma once

#include <fcntl.h>
#include <sys/resource.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstdint>
#include <cstdlib>
#include <cstring>

namespace io {

constexpr size_t TAR_BLOCK = 512;

// Results of a read, besides 0 and the values of errno.
constexpr int FILE_CHANGED = -1, NOT_A_FILE = -2, UNWANTED = -3;

struct FileRange {
    const char* path;
    uint64_t offset;  // 0 for the whole file; otherwise of a member's data, just after its header
    uint64_t size;
    uint32_t fingerprint;  // of that header, when it was indexed
};

// A header has its member's name, size and time, so this tells a rewritten archive from a touched one.
inline uint32_t fingerprint_of(const uint8_t* header) {
    uint64_t hash = 0;
    for (size_t at = 0; at < TAR_BLOCK; at += 8) {
        uint64_t word;
        std::memcpy(&word, header + at, 8);
        hash = (hash ^ word ^ (hash >> 29)) * 0x9E3779B97F4A7C15;
    }
    return hash >> 32;
}

// The bytes that were read. Its memory is used again by the next read, unless there is a great deal of it.
struct Contents {
    static constexpr size_t MOST_KEPT = 16 << 20;

    uint8_t* data = nullptr;
    size_t size = 0, capacity = 0;

    Contents() = default;
    Contents(Contents&& other) noexcept : data(other.data), size(other.size), capacity(other.capacity) {
        other.data = nullptr;
        other.clear();
    }
    ~Contents() { clear(); }

    void clear() {
        std::free(data);
        data = nullptr;
        size = capacity = 0;
    }
    bool resize(size_t nbytes) {
        if (nbytes > capacity || capacity > MOST_KEPT) {
            clear();
            if (nbytes && !(data = static_cast<uint8_t*>(std::malloc(nbytes)))) return false;
            capacity = nbytes;
        }
        size = nbytes;
        return true;
    }
};

inline int read_exactly(int descriptor, void* target, size_t nbytes, uint64_t offset) {
    for (size_t done = 0; done < nbytes;) {
        ssize_t count = pread(descriptor, static_cast<char*>(target) + done, nbytes - done, offset + done);
        if (count > 0) done += count;
        else if (count == 0) return FILE_CHANGED;
        else if (errno != EINTR) return errno;
    }
    return 0;
}

inline int read_opened(int descriptor, const FileRange& range, size_t most_bytes, Contents* contents) {
    uint64_t size = range.size;
    if (range.offset) {
        uint8_t header[TAR_BLOCK];
        if (int error = read_exactly(descriptor, header, TAR_BLOCK, range.offset - TAR_BLOCK)) return error;
        if (fingerprint_of(header) != range.fingerprint) return FILE_CHANGED;
    } else {
        struct stat status;
        if (fstat(descriptor, &status)) return errno;
        if (!S_ISREG(status.st_mode)) return S_ISDIR(status.st_mode) ? EISDIR : NOT_A_FILE;
        size = status.st_size;
    }
    if (size > most_bytes) return UNWANTED;
    if (!contents->resize(size)) return ENOMEM;
    return read_exactly(descriptor, contents->data, size, range.offset);
}

inline int read_range(const FileRange& range, size_t most_bytes, Contents* contents) noexcept {
    int descriptor;
    do descriptor = open(range.path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);  // or a pipe would wait for a writer
    while (descriptor < 0 && errno == EINTR);
    if (descriptor < 0) return errno;
    int result = read_opened(descriptor, range, most_bytes, contents);
    close(descriptor);
    return result;
}

// How often this thread has gone to sleep. A read from the page cache does not add to it.
inline long times_blocked() noexcept {
    struct rusage usage = {};
    getrusage(RUSAGE_THREAD, &usage);
    return usage.ru_nvcsw;
}

// A buffer for each thread, for whoever is done with the bytes before the next read.
inline Contents* thread_contents() noexcept {
    static thread_local Contents contents;
    return &contents;
}

}  // namespace io
