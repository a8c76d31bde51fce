from libc.stdint cimport int64_t, uint8_t, uint64_t

from aiotensor._native.images.augment cimport Interpolation, StepList, Steps
from aiotensor._native.kernels.gather cimport RowConversion, RowFormat


cdef extern from "images/pixels.h" namespace "images" nogil:
    cppclass Pixels:
        const uint8_t* data
        Py_ssize_t height, width, channels
        Py_ssize_t row_stride, pixel_stride, channel_stride

    const size_t SLACK  # bytes that must follow what `write_crops` reads


cdef enum Crop:
    WHOLE
    CENTER
    RANDOM
    RANDOM_RESIZED
    FIT


cdef struct Options:
    int64_t height
    int64_t width
    size_t channels
    Crop crop
    int64_t shorter_side  # what it is resized to, or 0
    int64_t resized_height  # or 0
    int64_t resized_width
    int64_t padding
    double area[2]
    double ratio[2]
    bint flip
    size_t views
    const Options* leader  # NULL, or it chooses the crops and flips
    Interpolation interpolation
    bint upright
    const uint8_t* background  # RGB, or NULL to ignore alpha
    const StepList* steps  # or NULL
    bint planar
    const RowFormat* format  # from one 8-bit view to its place in a batch
    bint converts  # or else the view is written as it is


cdef struct Draw:
    # All that a sample's crops depend on: its image's upright size, and the seed of its random choices.
    int64_t height
    int64_t width
    uint64_t key


cdef struct Draws:
    Draw own
    Draw leader  # if the options have one


cdef class Transform:
    cdef Options options
    cdef Options unconverted  # for a device that normalises by itself
    cdef Options cropping  # stops at the flipped HWC crops, which `write_crops` goes on from
    cdef uint8_t background[3]
    cdef RowConversion conversion
    cdef Steps steps
    cdef Transform leader
    cdef readonly tuple sample_shape
    cdef readonly object dtype


cdef size_t view_size(const Options* options) noexcept nogil

# Whether `write_jpeg` will try this file; if so, `draw` gets its size. It takes a few microseconds.
cdef bint is_plain_jpeg(
    const Options* options, const uint8_t* data, size_t size, uint64_t most_pixels, Draw* draw
) noexcept nogil

# These write all the views of one sample, or return False.
cdef bint write_jpeg(
    char* target, const Options* options, const uint8_t* data, size_t size, const Draws* draws, bint streaming
) noexcept nogil
cdef bint write_pixels(
    char* target, const Options* options, const Pixels* image, const Draws* draws, bint streaming
) noexcept nogil
cdef bint write_crops(
    char* target, const Options* options, const uint8_t* crops, uint64_t key, bint streaming
) noexcept nogil

# Why this thread's last image failed.
cdef const char* last_problem() noexcept nogil
cdef bint ran_out_of_memory() noexcept nogil
