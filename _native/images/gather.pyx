"""The kernels that write images into a batch. The unit of each is one image."""

from cpython.buffer cimport PyBUF_STRIDES, PyBuffer_Release, PyObject_GetBuffer
from libc.stdint cimport int64_t, uint8_t, uint64_t
from libcpp.string cimport string, to_string
from libcpp.vector cimport vector

from aiotensor._native.core.failure cimport BAD_FORMAT, OUT_OF_MEMORY, Failure, new_failure
from aiotensor._native.executor.host_kernel cimport CUSTOM, HostKernel
from aiotensor._native.executor.launches cimport row_conversion
from aiotensor._native.io.file_ranges cimport (
    Contents,
    FileRange,
    FileRanges,
    SharedReads,
    read_range,
    thread_contents,
)
from aiotensor._native.images.transform cimport (
    SLACK,
    Draws,
    Options,
    Pixels,
    Transform,
    is_plain_jpeg,
    last_problem,
    ran_out_of_memory,
    view_size,
    write_crops,
    write_jpeg,
    write_pixels,
)
from aiotensor._native.kernels.gather cimport gather_part
from aiotensor._native.loader.gather cimport Gather
from aiotensor._native.loader.order cimport OrderState, SampleOrder, random_key

import numpy as np

cdef enum:
    # Weights, in bytes of plain copying.
    JPEG_BYTE_WEIGHT = 80
    JPEG_WEIGHT = 100_000  # setting the decoder up
    PIXEL_BYTE_WEIGHT = 2
    STEP_BYTE_WEIGHT = 8

    LARGEST_FILE = 256 << 20  # Pillow reads any larger one, a piece at a time
    GATHERED_BYTES = 128 << 10  # of small arrays at a time, which then stay in the cache


cdef cppclass Rendering(HostKernel):
    const Options* options
    const Options* unconverted


cdef inline size_t sample_size(const Options* options) noexcept nogil:
    return options.views * view_size(options)


cdef void set_up(Rendering* kernel, Transform transform, size_t source_weight) noexcept:
    cdef const Options* options = &transform.options
    cdef size_t length = options.views * options.format.length
    cdef size_t steps = 0 if options.steps == NULL else options.steps.size()
    kernel.options, kernel.unconverted = options, &transform.unconverted
    kernel.kind = CUSTOM
    kernel.target_size = sample_size(options)
    kernel.weight = kernel.target_size + source_weight
    kernel.weight += length * (PIXEL_BYTE_WEIGHT + steps * STEP_BYTE_WEIGHT)
    kernel.conversion = row_conversion(options.format, length)
    kernel.conversion.planes = options.channels if options.planar and not kernel.unconverted.planar else 0


cdef Pixels contiguous_pixels(tuple shape) except *:
    cdef Pixels image
    image.data = NULL
    image.height, image.width, image.channels = (*shape, 1)[:3]
    image.row_stride, image.pixel_stride = image.width * image.channels, image.channels
    image.channel_stride = 1
    return image


cdef Pixels pixels_of(array) except *:
    """Of a uint8 array whose shape has been checked. The caller keeps the array alive."""
    cdef Pixels image = contiguous_pixels(array.shape)
    cdef Py_buffer view
    PyObject_GetBuffer(array, &view, PyBUF_STRIDES)
    image.data = <const uint8_t*>view.buf
    image.row_stride, image.pixel_stride = view.strides[0], view.strides[1]
    if view.ndim == 3:
        image.channel_stride = view.strides[2]
    PyBuffer_Release(&view)
    return image


cdef Failure* no_memory() noexcept nogil:
    return new_failure(OUT_OF_MEMORY, b"Image: there is no memory to resize an image")


# Images that are given one by one

cdef enum State:
    UNDECIDED  # nothing native can make it, or none has looked yet
    JPEG
    PIXELS
    RENDERED
    FAILED


cdef cppclass Sample:
    State state
    Draws draws
    FileRange file  # its path is NULL if the sample is not in a file
    const uint8_t* encoded
    size_t encoded_size
    Pixels pixels
    const uint8_t* crops  # RENDERED
    string problem  # FAILED


cdef cppclass Decoding(Rendering):
    uint64_t most_pixels
    vector[Sample] samples
    string subject


cdef const uint8_t* encoded_bytes(Sample* sample, size_t* size) noexcept nogil:
    if sample.file.path == NULL:
        size[0] = sample.encoded_size
        return sample.encoded
    cdef Contents* contents = thread_contents()
    cdef int result = read_range(sample.file, LARGEST_FILE, contents)
    size[0] = contents.size if result == 0 else 0
    return contents.data


cdef void inspect_sample(void* context, size_t index) noexcept nogil:
    cdef Decoding* decoding = <Decoding*>context
    cdef Sample* sample = &decoding.samples[index]
    cdef const uint8_t* data
    if sample.state == UNDECIDED:
        data = encoded_bytes(sample, &sample.encoded_size)
        size = sample.encoded_size
        if is_plain_jpeg(decoding.options, data, size, decoding.most_pixels, &sample.draws.own):
            sample.state = JPEG


cdef bint write_sample(char* target, const Options* options, Sample* sample, bint streaming) noexcept nogil:
    cdef size_t size
    if sample.state == RENDERED:
        return write_crops(target, options, sample.crops, sample.draws.own.key, streaming)
    if sample.state == PIXELS:
        return write_pixels(target, options, &sample.pixels, &sample.draws, streaming)
    if sample.state != JPEG:
        return False
    cdef const uint8_t* data = encoded_bytes(sample, &size)
    return write_jpeg(target, options, data, size, &sample.draws, streaming)


cdef Failure* describe_failure(Decoding* decoding, size_t position) noexcept nogil:
    cdef Sample* sample = &decoding.samples[position]
    if sample.state == FAILED:
        return new_failure(BAD_FORMAT, sample.problem)
    cdef string message = decoding.subject
    message.append(to_string(position)).append(<const char*>b" cannot be decoded: ").append(last_problem())
    return new_failure(OUT_OF_MEMORY if ran_out_of_memory() else BAD_FORMAT, message)


cdef Failure* decode(
    Decoding* decoding, const Options* options, char* target, size_t position, size_t count, bint streaming
) noexcept nogil:
    cdef Failure* failure
    cdef size_t index
    for index in range(position, position + count):
        if not write_sample(target, options, &decoding.samples[index], streaming):
            failure = describe_failure(decoding, index)
            failure.seen = True  # it is raised in the place of its batch
            return failure
        target += sample_size(options)
    return NULL


cdef Failure* run_decoding(
    HostKernel* kernel, char* target, const char* source, size_t position, size_t count, bint streaming
) noexcept nogil:
    return decode(<Decoding*>kernel, (<Decoding*>kernel).options, target, position, count, streaming)


cdef Failure* decode_unconverted(
    HostKernel* kernel, char* target, const char* source, size_t position, size_t count, bint streaming
) noexcept nogil:
    return decode(<Decoding*>kernel, (<Decoding*>kernel).unconverted, target, position, count, streaming)


cdef int use_pixels(Sample* sample, array) except -1:
    sample.pixels, sample.state = pixels_of(array), PIXELS
    sample.draws.own.height, sample.draws.own.width = sample.pixels.height, sample.pixels.width
    return 0


cdef class ImageBatch(Gather):
    """The images at `count` steps of `order`, from `step` on. Its own steps, or places, count from 0.

    Say where each image is, and run `inspection()`. What is then `undecided()` must be given to `render`
    or to `fail` before the kernel runs. If the kernel cannot finish an image, it fails with a message that
    begins with `subject` and the image's place.
    """

    cdef Decoding decoding
    cdef readonly Transform transform
    cdef list kept

    def __cinit__(
        self, Transform transform not None, SampleOrder order not None, size_t step, size_t count,
        str subject not None,
    ):
        self.transform = transform
        self.kept = []
        self.sample_shape = transform.sample_shape
        self.dtype = transform.dtype
        self.units_per_sample = 1
        self.kernel = &self.decoding
        set_up(&self.decoding, transform, 0)
        self.decoding.run = run_decoding
        self.decoding.run_unconverted = decode_unconverted
        self.decoding.subject = subject.encode(errors="replace")
        self.decoding.samples.resize(count)
        cdef size_t place
        for place in range(count):
            self.decoding.samples[place].draws.own.key = random_key(&order.state, step + place)

    cdef Sample* sample(self, size_t place) except NULL:
        return &self.decoding.samples.at(place)

    def set_files(self, FileRanges ranges not None, const int64_t[::1] rows not None):
        self.kept.append(ranges)
        self.decoding.reads_files = True
        for place in range(rows.shape[0]):
            self.sample(place).file = ranges.at(rows[place])

    def set_path(self, size_t place, bytes path not None):
        self.kept.append(path)
        self.decoding.reads_files = True
        self.sample(place).file.path = path

    def set_encoded(self, size_t place, const uint8_t[::1] data not None):
        self.kept.append(data)
        self.sample(place).encoded = &data[0]
        self.sample(place).encoded_size = data.shape[0]

    def set_pixels(self, size_t place, array):
        self.kept.append(array)
        use_pixels(self.sample(place), array)

    def draws(self):
        """For each image, its upright height and width, and its key. One that has failed has no height."""
        cdef Sample* sample
        draws = []
        for place in range(self.decoding.samples.size()):
            sample = self.sample(place)
            height = 0 if sample.state == FAILED else sample.draws.own.height
            draws.append((height, sample.draws.own.width, sample.draws.own.key))
        return draws

    def follow(self, draws):
        """Take the `draws` of the transform's leader. That must be done before any image is rendered."""
        cdef Draws* mine
        for place, draw in enumerate(draws):
            mine = &self.sample(place).draws
            mine.leader.height, mine.leader.width, mine.leader.key = draw

    def inspection(self, uint64_t most_pixels):
        """The reads that find the plain JPEGs. They also bring the files into the page cache."""
        self.decoding.most_pixels = most_pixels
        cdef Inspection reads = Inspection.__new__(Inspection)
        reads.batch = self
        reads.count = self.decoding.samples.size()
        reads.visit = inspect_sample
        reads.context = &self.decoding
        return reads

    def undecided(self):
        cdef size_t place, count = self.decoding.samples.size()
        return [place for place in range(count) if self.decoding.samples[place].state == UNDECIDED]

    def weigh(self):
        """Tell the workers how long an image takes, which decides how they share the batch.

        It must not be called once the kernel has been submitted.
        """
        cdef size_t place, total = 0, count = self.decoding.samples.size()
        cdef size_t channels = self.decoding.options.channels
        cdef Sample* sample
        for place in range(count):
            sample = &self.decoding.samples[place]
            if sample.state == PIXELS:
                total += sample.pixels.height * sample.pixels.width * channels * PIXEL_BYTE_WEIGHT
            elif sample.state != RENDERED:
                total += JPEG_WEIGHT + sample.encoded_size * JPEG_BYTE_WEIGHT
        set_up(&self.decoding, self.transform, total // max(count, <size_t>1))

    def render(self, size_t place, array=None):
        """Crop and resize one image now, or `array` in its stead, and keep only the result.

        Returns that as (views, height, width, channels), which may be changed until the kernel runs; or None
        if it failed. Threads may do this for different places at once.
        """
        cdef Sample* sample = self.sample(place)
        cdef const Options* options = &self.transform.cropping
        cdef size_t nbytes = sample_size(options)
        cdef bint is_written
        buffer = np.empty(nbytes + SLACK, np.uint8)
        cdef uint8_t[::1] crops = buffer
        if array is not None:
            use_pixels(sample, array)
        with nogil:
            is_written = write_sample(<char*>&crops[0], options, sample, False)
        sample.state, sample.crops = RENDERED if is_written else UNDECIDED, &crops[0]
        if not is_written:
            return None
        self.kept.append(buffer)
        return buffer[:nbytes].reshape(options.views, options.height, options.width, options.channels)

    def fail(self, size_t place, bytes message not None):
        self.sample(place).problem = message
        self.sample(place).state = FAILED


cdef class Inspection(SharedReads):
    cdef ImageBatch batch


# Images of one shape

cdef cppclass Cropping(Rendering):
    const OrderState* order
    Pixels image  # without its data
    size_t image_size
    HostKernel* rows  # gathers the images
    size_t units_per_row


cdef Failure* crop_each(
    Cropping* cropping, const Options* options, char* target, const uint8_t* source, size_t position,
    size_t count, bint streaming,
) noexcept nogil:
    cdef Pixels image = cropping.image
    cdef Draws draws
    cdef size_t i
    draws.own.height, draws.own.width = image.height, image.width
    for i in range(count):
        image.data = source + i * cropping.image_size
        draws.own.key = random_key(cropping.order, position + i)
        if not write_pixels(target + i * sample_size(options), options, &image, &draws, streaming):
            return no_memory()
    return NULL


cdef Failure* run_cropping(
    HostKernel* kernel, char* target, const char* source, size_t position, size_t count, bint streaming
) noexcept nogil:
    return crop(<Cropping*>kernel, (<Cropping*>kernel).options, target, position, count, streaming)


cdef Failure* crop_unconverted(
    HostKernel* kernel, char* target, const char* source, size_t position, size_t count, bint streaming
) noexcept nogil:
    cdef Cropping* cropping = <Cropping*>kernel
    return crop(cropping, cropping.unconverted, target, position, count, streaming)


cdef Failure* crop(
    Cropping* cropping, const Options* options, char* target, size_t position, size_t count, bint streaming
) noexcept nogil:
    cdef size_t length = options.views * options.format.length
    cdef size_t group = min(max(GATHERED_BYTES // (cropping.image_size + length), <size_t>1), count)
    # Small samples are converted a group at a time, since each conversion ends by waiting for its stores.
    cdef bint converts_groups = options.converts and group > 1
    cdef Options unconverted = options[0]
    unconverted.converts = False
    cdef size_t units = cropping.units_per_row
    cdef Contents* gathered = thread_contents()
    cdef Failure* failure = NULL
    cdef char* samples
    if not gathered.resize(group * (cropping.image_size + converts_groups * length)):
        failure = no_memory()
    while count and failure == NULL:
        group = min(group, count)
        failure = cropping.rows.run(
            cropping.rows, <char*>gathered.data, NULL, position * units, group * units, False
        )
        if failure == NULL and converts_groups:
            samples = <char*>gathered.data + group * cropping.image_size
            failure = crop_each(cropping, &unconverted, samples, gathered.data, position, group, False)
            if failure == NULL:
                gather_part(target, options.format, samples, 0, group * length, streaming)
        elif failure == NULL:
            failure = crop_each(cropping, options, target, gathered.data, position, group, streaming)
        target += group * sample_size(options)
        position += group
        count -= group
    if failure != NULL:
        failure.seen = True  # the loader raises it with its batch
    return failure


cdef class ArrayImages(Gather):
    """Transforms what `rows` gathers in `order`: uint8 images, whose shape has been checked."""

    cdef Cropping cropping
    cdef object kept

    def __cinit__(self, Transform transform not None, SampleOrder order not None, Gather rows not None):
        self.kept = (transform, order, rows)
        self.sample_shape = transform.sample_shape
        self.dtype = transform.dtype
        self.units_per_sample = 1
        self.kernel = &self.cropping
        self.guards = rows.guards
        self.cropping.run = run_cropping
        self.cropping.run_unconverted = crop_unconverted
        self.cropping.order = &order.state
        self.cropping.image = contiguous_pixels(rows.sample_shape)
        self.cropping.image_size = self.cropping.image.height * self.cropping.image.row_stride
        set_up(&self.cropping, transform, self.cropping.image_size * PIXEL_BYTE_WEIGHT)
        self.cropping.rows = rows.kernel
        self.cropping.units_per_row = rows.units_per_sample
        self.cropping.reads_files = rows.kernel.reads_files
