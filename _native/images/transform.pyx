"""Chooses each image's crop by torchvision's rules, and has it rendered."""

cimport cython
from libc.math cimport ceil, exp, llrint, log, sqrt
from libc.stdint cimport int32_t
from libc.string cimport memcpy
from libcpp.vector cimport vector

from aiotensor._native.images.augment cimport NEAREST, Planes, apply_steps, between, up_to, view_key
from aiotensor._native.kernels.convert cimport element_size
from aiotensor._native.kernels.gather cimport gather_part
from aiotensor._native.loader.order cimport next_uniform


cdef extern from "images/render.h" namespace "images::jpeg" nogil:
    cppclass Frame:
        int height, width, orientation
        bint transposes()

    cppclass Library:
        pass

    bint read_frame(const uint8_t* data, size_t size, Frame* frame)
    bint find_library(const char* module, Library* library)


cdef extern from "images/render.h" namespace "images" nogil:
    cppclass Span:
        int64_t start, length, resized, offset, size
        double shift, scale
        int64_t blank_before() const
        int64_t shown() const

    cppclass Plan:
        Span rows, columns
        size_t channels
        Interpolation interpolation
        const uint8_t* background
        bint flip

    cppclass Filter:
        int64_t first
        vector[int32_t] starts
        void build(const Span&, Interpolation) except +

    cppclass Workspace:
        char* problem
        bint out_of_memory

    Workspace workspace
    uint8_t* fail(const char* problem, bint out_of_memory)
    uint8_t* crop_pixels(const Pixels&, const Plan&)
    uint8_t* crop_jpeg(const Library&, const uint8_t* data, size_t size, const Frame&, const Plan&)
    bint decode_part(
        const Library&, const uint8_t* data, size_t size, const Frame&, int64_t top, int64_t left, Pixels*
    )
    void drop_large_part()
    uint8_t* rearranged(const uint8_t*, size_t height, size_t width, size_t channels, bint flip, bint planar)
    uint8_t* interleaved(const uint8_t* planes, size_t area)


cdef enum:
    ATTEMPTS = 10  # at a random box that fits

cdef dict CROPS = {
    None: WHOLE, "center": CENTER, "random": RANDOM, "random_resized": RANDOM_RESIZED, "fit": FIT
}
cdef object guard = object()  # its critical section covers the search
cdef Library library
cdef bint has_library = False


def load_libjpeg(bytes module not None):
    """Use the libjpeg-turbo that the loaded shared object `module` depends on. False if there is none."""
    global has_library
    with cython.critical_section(guard):
        if not has_library:
            has_library = find_library(module, &library)
    return has_library


cdef class Transform:
    """The checked arguments of an `Image`. `resize` is None, the shorter side, or (height, width).

    `conversion` is that of one view. With a `leader`, the arguments that choose crops and flips are unused.
    """

    def __cinit__(
        self, size, channels, RowConversion conversion not None, tuple sample_shape not None, dtype, *,
        planar=False, resize=None, crop=None, padding=0, area=(1, 1), ratio=(1, 1), flip=False, views=1,
        Interpolation interpolation=NEAREST, upright=False, background=None, Steps steps=None,
        Transform leader=None,
    ):
        cdef Options* options = &self.options
        options.height, options.width = size
        if isinstance(resize, tuple):
            options.resized_height, options.resized_width = resize
        elif resize is not None:
            options.shorter_side = resize
        options.crop, options.padding, options.flip = CROPS[crop], padding, flip
        options.area[0], options.area[1] = area
        options.ratio[0], options.ratio[1] = ratio
        options.views, options.interpolation, options.upright = views, interpolation, upright
        options.channels, options.planar = channels, planar
        options.format = &conversion.format
        if background is not None:
            self.background[0], self.background[1], self.background[2] = background
            options.background = self.background
        if leader is not None:
            options.leader = &leader.options
        self.cropping = self.options
        self.cropping.planar = False
        if steps is not None:
            options.steps = &steps.steps
        self.unconverted = self.options
        # The device's kernel can also make planes, of a sample that is one image. Steps need them before.
        self.unconverted.planar = planar and (steps is not None or views > 1)
        options.converts = True
        self.conversion, self.steps, self.leader = conversion, steps, leader
        self.sample_shape, self.dtype = sample_shape, dtype

    def plan(self, int64_t height, int64_t width, uint64_t key, size_t view=0):
        """For the rows and for the columns, (start, length, resized, offset); and whether it is flipped.

        None if the image is too small for a random window.
        """
        cdef Plan plan
        if not choose_crop(&plan, &self.options, height, width, view_key(key, view)):
            return None
        return as_tuple(&plan.rows), as_tuple(&plan.columns), bool(plan.flip)

    def nearest(self, int64_t height, int64_t width, uint64_t key, size_t view, shape):
        """Under that plan, which pixel of an array of `shape` is nearest to each of the view's.

        Gives the array's row for each row, and its column for each column, with -1 for padding.
        """
        cdef Plan plan
        if not choose_crop(&plan, &self.options, height, width, view_key(key, view)):
            raise ValueError("the image is smaller than the crop")
        rescale(&plan.rows, height, shape[0], plan.rows.size)
        rescale(&plan.columns, width, shape[1], plan.columns.size)
        columns = nearest_pixels(&plan.columns)
        return nearest_pixels(&plan.rows), columns[::-1] if plan.flip else columns

    def render_jpeg(self, bytes data not None):
        """The 8-bit crops of one JPEG, or None if it cannot be decoded natively."""
        cdef Draws draws
        draws.own.key = 0
        crops = bytearray(self.options.views * self.options.format.length)
        if is_plain_jpeg(&self.cropping, data, len(data), <uint64_t>-1, &draws.own):
            draws.leader = draws.own
            if write_jpeg(crops, &self.cropping, data, len(data), &draws, False):
                return bytes(crops)
        return None


cdef tuple as_tuple(const Span* span):
    return span.start, span.length, span.resized, span.offset


cdef list nearest_pixels(const Span* span):
    cdef Filter filter
    cdef list pixels = [-1] * span.size
    cdef int64_t i
    if span.shown() > 0:
        filter.build(span[0], NEAREST)
        for i in range(span.shown()):
            pixels[span.blank_before() + i] = span.start + filter.first + filter.starts[i]
    return pixels


# Choosing crops

cdef void choose_box(Span* rows, Span* columns, const Options* options, uint64_t* random) noexcept nogil:
    cdef int64_t height = rows.length, width = columns.length
    cdef double area, ratio
    for _ in range(ATTEMPTS):
        area = height * width * between(random, options.area[0], options.area[1])
        ratio = exp(between(random, log(options.ratio[0]), log(options.ratio[1])))
        rows.length, columns.length = llrint(sqrt(area / ratio)), llrint(sqrt(area * ratio))
        if 0 < rows.length <= height and 0 < columns.length <= width:
            rows.start = up_to(random, height - rows.length)
            columns.start = up_to(random, width - columns.length)
            return
    # The largest box of an allowed ratio, in the middle.
    rows.length, columns.length = height, width
    if <double>width / height < options.ratio[0]:
        rows.length = max(llrint(width / options.ratio[0]), 1)
    elif <double>width / height > options.ratio[1]:
        columns.length = max(llrint(height * options.ratio[1]), 1)
    rows.start, columns.start = (height - rows.length) // 2, (width - columns.length) // 2


cdef inline void keep_ratio(Span* leading, Span* other, int64_t resized) noexcept nogil:
    leading.resized = resized
    other.resized = resized * other.length // leading.length


cdef void choose_size(Span* rows, Span* columns, const Options* options) noexcept nogil:
    if options.resized_height:
        rows.resized, columns.resized = options.resized_height, options.resized_width
    elif options.shorter_side and rows.length < columns.length:
        keep_ratio(rows, columns, options.shorter_side)
    elif options.shorter_side:
        keep_ratio(columns, rows, options.shorter_side)
    elif options.crop == RANDOM:
        rows.resized, columns.resized = rows.length, columns.length
    elif rows.length * columns.size < columns.length * rows.size:  # just large enough to cover the sample
        keep_ratio(rows, columns, rows.size)
    else:
        keep_ratio(columns, rows, columns.size)


cdef bint place_window(Span* span, const Options* options, uint64_t* random) noexcept nogil:
    cdef int64_t spare = span.resized + 2 * options.padding - span.size
    if options.crop == CENTER:
        span.offset = llrint(spare / 2.0) if spare >= 0 else -(-spare // 2)
    elif spare < 0:
        return False
    else:
        span.offset = up_to(random, spare) - options.padding
    return True


cdef inline void stretch(Span* span, int64_t length, int64_t size) noexcept nogil:
    span.start = span.offset = 0
    span.length = length
    span.resized = span.size = size


cdef void fit(Span* rows, Span* columns, bint flip) noexcept nogil:
    if rows.length * columns.size < columns.length * rows.size:
        rows.resized = max(llrint(<double>columns.size * rows.length / columns.length), 1)
    else:
        columns.resized = max(llrint(<double>rows.size * columns.length / rows.length), 1)
    if flip:  # which then takes the padding to the right
        columns.offset = columns.resized - columns.size


cdef bint choose_crop(
    Plan* plan, const Options* options, int64_t height, int64_t width, uint64_t random
) noexcept nogil:
    # A resumed run repeats its crops only while the order of these draws stays as it is.
    plan.flip = next_uniform(&random) < 0.5 and options.flip
    stretch(&plan.rows, height, options.height)
    stretch(&plan.columns, width, options.width)
    if options.crop == RANDOM_RESIZED:
        choose_box(&plan.rows, &plan.columns, options, &random)
    elif options.crop == FIT:
        fit(&plan.rows, &plan.columns, plan.flip)
    elif options.crop != WHOLE:
        choose_size(&plan.rows, &plan.columns, options)
        if not (place_window(&plan.rows, options, &random) and place_window(&plan.columns, options, &random)):
            return False
    plan.rows.shift = plan.columns.shift = 0
    plan.rows.scale = <double>plan.rows.length / plan.rows.resized
    plan.columns.scale = <double>plan.columns.length / plan.columns.resized
    return True


cdef void rescale(Span* span, int64_t chosen_for, int64_t length, int64_t size) noexcept nogil:
    """Make a span of an axis of `chosen_for` pixels show the same part of one of `length`, in `size`."""
    cdef double start = <double>span.start * length / chosen_for
    cdef double end = <double>(span.start + span.length) * length / chosen_for
    cdef double zoom = <double>size / span.size, offset = span.offset * zoom
    span.scale = (end - start) / (span.resized * zoom)
    span.start = min(<int64_t>start, length - 1)
    span.length = max(min(<int64_t>ceil(end), length) - span.start, 1)
    span.resized, span.offset, span.size = max(llrint(span.resized * zoom), 1), llrint(offset), size
    span.shift = start - span.start + (offset - span.offset) * span.scale


cdef bint plan_view(Plan* plan, const Options* options, const Draws* draws, size_t view) noexcept nogil:
    cdef const Options* chooser = options
    cdef const Draw* draw = &draws.own
    if options.leader != NULL:
        chooser, draw = options.leader, &draws.leader
    if draw.height <= 0 or not choose_crop(plan, chooser, draw.height, draw.width, view_key(draw.key, view)):
        fail("it is smaller than the crop", False)
        return False
    if options.leader != NULL:
        rescale(&plan.rows, draw.height, draws.own.height, options.height)
        rescale(&plan.columns, draw.width, draws.own.width, options.width)
    plan.channels, plan.interpolation = options.channels, options.interpolation
    plan.background = options.background
    return True


# Writing samples

cdef size_t view_size(const Options* options) noexcept nogil:
    return options.format.length * (element_size(options.format.target_type) if options.converts else 1)


cdef bint write_view(
    char* target, const Options* options, const uint8_t* pixels, bint flip, uint64_t key, bint streaming
) noexcept nogil:
    """Take a crop through the flip, the steps and the conversion. NULL stands for one that failed."""
    cdef Planes planes = Planes(NULL, options.height, options.width, options.channels)
    cdef bint planar = options.planar and options.channels > 1
    if pixels == NULL:
        return False
    if options.steps != NULL:
        planes.data = rearranged(pixels, planes.height, planes.width, planes.channels, flip, True)
        if planes.data == NULL or not apply_steps(options.steps, planes, key):
            fail("there is no memory to augment it", True)
            return False
        pixels = planes.data
        if options.channels > 1 and not planar:
            pixels = interleaved(pixels, planes.height * planes.width)
    elif flip or planar:
        pixels = rearranged(pixels, planes.height, planes.width, planes.channels, flip, planar)
    if pixels == NULL:
        return False
    if options.converts:
        gather_part(target, options.format, <const char*>pixels, 0, options.format.length, streaming)
    else:
        memcpy(target, pixels, options.format.length)
    return True


cdef bint write_crops(
    char* target, const Options* options, const uint8_t* crops, uint64_t key, bint streaming
) noexcept nogil:
    cdef size_t view
    for view in range(options.views):
        if not write_view(target, options, crops, False, view_key(key, view), streaming):
            return False
        target += view_size(options)
        crops += options.format.length
    return True


cdef bint write_part(
    char* target, const Options* options, const Pixels* part, int64_t top, int64_t left, const Draws* draws,
    bint streaming,
) noexcept nogil:
    """`part` is the image from (`top`, `left`) on, and holds every view's crop."""
    cdef Plan plan
    cdef size_t view
    for view in range(options.views):
        if not plan_view(&plan, options, draws, view):
            return False
        plan.rows.start -= top
        plan.columns.start -= left
        if not write_view(
            target, options, crop_pixels(part[0], plan), plan.flip, view_key(draws.own.key, view), streaming
        ):
            return False
        target += view_size(options)
    return True


cdef bint write_pixels(
    char* target, const Options* options, const Pixels* image, const Draws* draws, bint streaming
) noexcept nogil:
    return write_part(target, options, image, 0, 0, draws, streaming)


cdef bint measure_jpeg(
    Frame* frame, Draw* draw, const Options* options, const uint8_t* data, size_t size
) noexcept nogil:
    if not has_library or not read_frame(data, size, frame):
        return False
    if not options.upright:
        frame.orientation = 1
    draw.height = frame.width if frame.transposes() else frame.height
    draw.width = frame.height if frame.transposes() else frame.width
    return True


cdef bint is_plain_jpeg(
    const Options* options, const uint8_t* data, size_t size, uint64_t most_pixels, Draw* draw
) noexcept nogil:
    cdef Plan plan
    cdef Frame frame
    return (
        measure_jpeg(&frame, draw, options, data, size)
        and <uint64_t>draw.height * draw.width <= most_pixels
        and choose_crop(&plan, options, draw.height, draw.width, 0)
    )


cdef bint write_jpeg(
    char* target, const Options* options, const uint8_t* data, size_t size, const Draws* draws, bint streaming
) noexcept nogil:
    cdef Plan plan
    cdef Frame frame
    cdef Draw now
    cdef Pixels part
    cdef int64_t top = draws.own.height, left = draws.own.width, bottom = 0, right = 0
    cdef size_t view
    if not measure_jpeg(&frame, &now, options, data, size) or now.height != top or now.width != left:
        fail("it changed while it was being read", False)
        return False
    for view in range(options.views):
        if not plan_view(&plan, options, draws, view):
            return False
        if options.views == 1 and frame.orientation == 1:  # its rows can be resized as they come
            return write_view(
                target, options, crop_jpeg(library, data, size, frame, plan), plan.flip, draws.own.key,
                streaming,
            )
        top, bottom = min(top, plan.rows.start), max(bottom, plan.rows.start + plan.rows.length)
        left, right = min(left, plan.columns.start), max(right, plan.columns.start + plan.columns.length)
    part.height, part.width, part.channels = bottom - top, right - left, options.channels
    cdef bint is_written = decode_part(library, data, size, frame, top, left, &part)
    is_written = is_written and write_part(target, options, &part, top, left, draws, streaming)
    drop_large_part()
    return is_written


cdef const char* last_problem() noexcept nogil:
    return workspace.problem


cdef bint ran_out_of_memory() noexcept nogil:
    return workspace.out_of_memory
