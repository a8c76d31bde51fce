"""Draws what each step of `at.augment` does to a view, and has it done."""

from libc.math cimport exp, log, rint, sqrt

cdef enum:
    ATTEMPTS = 10  # at a box to erase that fits
    PICKS = 64

MOST_PICKS = PICKS
# In the order of the enumerations in operations.h and resize.h.
OPERATIONS = (
    "identity", "brightness", "contrast", "saturation", "hue", "posterize", "solarize", "autocontrast",
    "equalize", "sharpness", "blur", "shear_x", "shear_y", "translate_x", "translate_y", "rotate", "erase",
)
INTERPOLATIONS = ("nearest", "bilinear", "bicubic")


cdef struct Pick:
    Operation operation
    double amount


cdef class Steps:
    """Consecutive native steps of a recipe, each given as its number there and a checked `NativeStep`."""

    def __cinit__(self, numbered):
        cdef Step* step
        cdef Choice* choice
        for number, given in numbered:
            self.steps.resize(self.steps.size() + 1)
            step = &self.steps.back()
            step.number, step.probability, step.picks = number, given.probability, given.picks
            step.settings.radius_x, step.settings.radius_y = given.radii
            step.settings.interpolation = INTERPOLATIONS.index(given.interpolation)
            step.settings.fill[0], step.settings.fill[1], step.settings.fill[2] = given.fill
            step.ratio[0], step.ratio[1] = given.ratio
            step.levels = given.levels
            for operation, amounts in given.amounts.items():
                step.choices.resize(step.choices.size() + 1)
                choice = &step.choices.back()
                choice.operation, choice.amounts = OPERATIONS.index(operation), amounts
                choice.is_range = not given.picks

    def apply(self, uint8_t[:, :, ::1] planes not None, uint64_t key, size_t view):
        """Change one view of a sample in place. It is CHW, and of the size that the steps were made for."""
        cdef Planes image = Planes(&planes[0, 0, 0], planes.shape[1], planes.shape[2], planes.shape[0])
        cdef bint is_done
        with nogil:
            is_done = apply_steps(&self.steps, image, view_key(key, view))
        if not is_done:
            raise MemoryError("Image: there is no memory to augment an image")

    def drawn(self, uint64_t key, size_t view=0):
        """The operations that `apply` does, in order, each with its amount."""
        cdef Pick picks[PICKS]
        cdef uint64_t random
        drawn = []
        for index in range(self.steps.size()):
            for i in range(draw(picks, &self.steps[index], view_key(key, view), &random)):
                drawn.append((OPERATIONS[<int>picks[i].operation], picks[i].amount))
        return drawn


cdef Pick pick(const Choice* choice, uint64_t* random) noexcept nogil:
    if choice.is_range:
        return Pick(choice.operation, between(random, choice.amounts[0], choice.amounts[1]))
    return Pick(choice.operation, choice.amounts[up_to(random, choice.amounts.size() - 1)])


cdef size_t draw(Pick* picks, const Step* step, uint64_t key, uint64_t* random) noexcept nogil:
    """Returns the number of picks. `random` is left for the step's further draws."""
    cdef size_t i, other
    random[0] = derived_key(key, ~<uint64_t>step.number)
    if next_uniform(random) >= step.probability:
        return 0
    for i in range(step.picks):
        picks[i] = pick(&step.choices[up_to(random, step.choices.size() - 1)], random)
    if step.picks:
        return step.picks
    for i in range(step.choices.size()):  # a shuffle, which places each as it comes
        picks[i] = pick(&step.choices[i], random)
        other = up_to(random, i)
        picks[i], picks[other] = picks[other], picks[i]
    return step.choices.size()


cdef void erase(Planes image, const Step* step, uint64_t* random) noexcept nogil:
    cdef const double* scale = step.choices[0].amounts.const_data()
    cdef size_t top, left, y, x, channel, plane = image.height * image.width
    cdef double area, ratio, height, width
    cdef uint64_t bits
    for _ in range(ATTEMPTS):
        area = plane * between(random, scale[0], scale[1])
        ratio = exp(between(random, log(step.ratio[0]), log(step.ratio[1])))
        height, width = rint(sqrt(area * ratio)), rint(sqrt(area / ratio))
        if height < image.height and width < image.width:
            break
    else:
        return
    top, left = up_to(random, image.height - <size_t>height), up_to(random, image.width - <size_t>width)
    for y in range(top, top + <size_t>height):
        for x in range(y * image.width + left, y * image.width + left + <size_t>width):
            bits = next_random(random)
            for channel in range(image.channels):
                image.data[channel * plane + x] = step.levels[channel * 256 + (bits >> 8 * channel & 255)]


cdef bint apply_steps(const StepList* steps, Planes image, uint64_t key) noexcept nogil:
    cdef Pick picks[PICKS]
    cdef const Step* step
    cdef uint64_t random
    cdef size_t index, i
    for index in range(steps.size()):
        step = steps.const_data() + index
        for i in range(draw(picks, step, key, &random)):
            if picks[i].operation == ERASE:
                erase(image, step, &random)
            elif not operate(image, picks[i].operation, picks[i].amount, step.settings):
                return False
    return True
