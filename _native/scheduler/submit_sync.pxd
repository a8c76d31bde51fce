from aiotensor._native.devices.device cimport Side
from aiotensor._native.scheduler.scheduler cimport Call
from aiotensor._native.storage.storage cimport Range, Storage, Sync


cdef void submit_sync(Call* call, Storage* storage, Range range, Side side, bint keep_other) noexcept nogil
cdef void submit_free(Call* call, Storage* storage) noexcept nogil
# Leaves `call.node` NULL if the writes and syncs of the range are done.
cdef void submit_wait(Call* call, Storage* storage, Range range) noexcept nogil
cdef bint is_settled(Storage* storage, Range range) noexcept nogil

# The parts of a sync, for the planners that need one of their own. It starts with `request_memory` and
# a `satisfy`.
cdef bint check_side(Call* call, Storage* storage, Side side) noexcept nogil
cdef Sync* plan_sync(Call* call, Storage* storage, Range range, Side side) noexcept nogil
cdef void after_write(Call* call, Storage* storage, Range range, Side side) noexcept nogil
