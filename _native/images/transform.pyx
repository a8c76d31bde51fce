"""Chooses each image's crop by torchvision's rules, and has it rendered."""

cimport cython
from libc.math cimport exp, llrint, log, sqrt

from aiotensor._native.loader.order cimport next_random, next_uniform


cdef extern from "images/render.h" namespace "images::jpeg" nogil:
    cppclass Frame:
        int height, width

    cppclass Library:
        pass

    bint read_frame(const uint8_t* data, size_t size, Frame* frame)
    bint find_library(const char* module, Library* library)


cdef extern from "images/render.h" namespace "images" nogil:
    cppclass Span:
        int64_t start, length, resized, offset, size

    cppclass Plan:
        Span rows, columns
        size_t channels
        bint flip, planar

    cppclass Workspace:
        char* problem
        bint out_of_memory

    Workspace workspace
    const uint8_t* fail(const char* problem)
    const uint8_t* decode_by_plan "images::render_jpeg"(
        const Library&, const uint8_t* data, size_t size, const Frame&, const Plan&
    )
    const uint8_t* render_by_plan "images::render_pixels"(const Pixels&, const Plan&)


cdef enum:
    ATTEMPTS = 10  # at a random box that fits

cdef dict CROPS = {None: WHOLE, "center": CENTER, "random": RANDOM, "random_resized": RANDOM_RESIZED}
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
    """The checked arguments of an `Image`. `resize` is None, the shorter side, or (height, width)."""

    def __cinit__(
        self, size, resize, crop, padding, area, ratio, flip, channels, planar,
        RowConversion conversion not None, tuple sample_shape not None, dtype,
    ):
        self.options.height, self.options.width = size
        if isinstance(resize, tuple):
            self.options.resized_height, self.options.resized_width = resize
        elif resize is not None:
            self.options.shorter_side = resize
        self.options.crop = CROPS[crop]
        self.options.padding = padding
        self.options.area[0], self.options.area[1] = area
        self.options.ratio[0], self.options.ratio[1] = ratio
        self.options.flip = flip
        self.options.channels = channels
        self.options.planar = planar
        self.options.format = &conversion.format
        self.options.converts = True
        self.unconverted = self.options
        self.unconverted.planar = self.unconverted.converts = False
        self.conversion = conversion
        self.sample_shape = sample_shape
        self.dtype = dtype

    def plan(self, int64_t height, int64_t width, uint64_t key):
        """For the rows and for the columns, (start, length, resized, offset); and whether it is flipped.

        None if the image is too small for a random window.
        """
        cdef Plan plan
        if not make_plan(&plan, &self.options, height, width, key):
            return None
        return as_tuple(&plan.rows), as_tuple(&plan.columns), bool(plan.flip)

    def render_jpeg(self, bytes data not None):
        """The 8-bit sample of one JPEG, or None if it cannot be decoded natively."""
        cdef const uint8_t* pixels = render_jpeg(&self.options, data, len(data), <uint64_t>-1, 0)
        return None if pixels == NULL else (<const char*>pixels)[:self.options.format.length]


cdef tuple as_tuple(const Span* span):
    return span.start, span.length, span.resized, span.offset


cdef inline int64_t up_to(uint64_t* random, int64_t most) noexcept nogil:
    return next_random(random) % <uint64_t>(most + 1)


cdef inline double between(uint64_t* random, double low, double high) noexcept nogil:
    return low + (high - low) * next_uniform(random)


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


cdef bint make_plan(
    Plan* plan, const Options* options, int64_t height, int64_t width, uint64_t random
) noexcept nogil:
    # A resumed run repeats its crops only while the order of these draws stays as it is.
    plan.flip = next_uniform(&random) < 0.5 and options.flip
    plan.channels = options.channels
    plan.planar = options.planar
    stretch(&plan.rows, height, options.height)
    stretch(&plan.columns, width, options.width)
    if options.crop == RANDOM_RESIZED:
        choose_box(&plan.rows, &plan.columns, options, &random)
    elif options.crop != WHOLE:
        choose_size(&plan.rows, &plan.columns, options)
        return place_window(&plan.rows, options, &random) and place_window(&plan.columns, options, &random)
    return True


cdef bint plan_jpeg(
    Plan* plan, Frame* frame, const Options* options, const uint8_t* data, size_t size, uint64_t most_pixels,
    uint64_t key,
) noexcept nogil:
    return (
        has_library
        and read_frame(data, size, frame)
        and <uint64_t>frame.height * frame.width <= most_pixels
        and make_plan(plan, options, frame.height, frame.width, key)
    )


cdef bint is_plain_jpeg(
    const Options* options, const uint8_t* data, size_t size, uint64_t most_pixels
) noexcept nogil:
    cdef Plan plan
    cdef Frame frame
    return plan_jpeg(&plan, &frame, options, data, size, most_pixels, 0)


cdef const uint8_t* render_jpeg(
    const Options* options, const uint8_t* data, size_t size, uint64_t most_pixels, uint64_t key
) noexcept nogil:
    cdef Plan plan
    cdef Frame frame
    if not plan_jpeg(&plan, &frame, options, data, size, most_pixels, key):
        return fail("it changed while it was being read")
    return decode_by_plan(library, data, size, frame, plan)


cdef const uint8_t* render_pixels(const Options* options, const Pixels* image, uint64_t key) noexcept nogil:
    cdef Plan plan
    if not make_plan(&plan, options, image.height, image.width, key):
        return fail("it is smaller than the crop")
    return render_by_plan(image[0], plan)


cdef const char* last_problem() noexcept nogil:
    return workspace.problem


cdef bint ran_out_of_memory() noexcept nogil:
    return workspace.out_of_memory
