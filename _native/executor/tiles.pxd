from libcpp.vector cimport vector

from aiotensor._native.devices.device cimport Device
from aiotensor._native.executor.staging cimport Step, TiledKernel
from aiotensor._native.kernels.box cimport Axis, Elements
from aiotensor._native.memory.buffers cimport Buffer


cdef cppclass TiledCopy(TiledKernel):
    # A copy whose target or source is strided or indexed. Its units are tiles: boxes of about one size.
    vector[Axis] axes  # in the target's order, outermost first; none has fewer than two positions
    Elements elements
    # Whether a transfer may take in the bytes between the elements, which saves commands.
    bint may_read_gaps
    bint may_write_gaps
    # Of a source on the device, the parts that are current only on the host: begin, end, begin, end...
    vector[size_t] host_parts
    Buffer* host_copy

    vector[size_t] tile  # its length along each axis
    bint launches  # the device's kernel does the work on that side, if it can be had
    bint is_direct  # otherwise: each run of bytes is one command, with no mirror


# Cuts the copy into tiles that suit the sides of the step's operands, and sets the step's count.
cdef void plan_tiles(Step* step) noexcept nogil
# Whether a source on the device would reach a target there without crossing to the host.
cdef bint can_stay_on_device(Device* device, TiledCopy* copy) noexcept nogil
# Whether the tiles must run one after another.
cdef bint is_serial(Step* step) noexcept nogil
