"""The commonest operation, a plain copy between two tensors, without the cost of an `OpBuilder`.

A small copy takes less time than describing it. So when nothing is pending on either range it is simply done,
and no node is made.
"""

from libc.string cimport memmove
from libcpp.vector cimport vector

from aiotensor._native.aio.deadlock cimport anyone_holds
from aiotensor._native.aio.wait_event cimport event_for
from aiotensor._native.bindings.view cimport View
from aiotensor._native.core.graph cimport advance_and_unlock
from aiotensor._native.core.threads cimport generation, lock, stopping
from aiotensor._native.devices.device cimport HOST
from aiotensor._native.executor.lanes cimport INLINE
from aiotensor._native.executor.staging cimport plain_copy
from aiotensor._native.kernels.copy cimport copy_bytes
from aiotensor._native.memory.buffers cimport Buffer, Memory, pointer_to
from aiotensor._native.scheduler.scheduler cimport Call
from aiotensor._native.scheduler.submit_copy cimport CopySpec, Operand, submit_copies
from aiotensor._native.storage.storage cimport Range, Span, Storage, bit, find, is_freed


cdef Span* quiet_span(Storage* storage, Range range) noexcept nogil:
    """The one span that holds `range`, if that is current in host memory and no write or move is pending."""
    if is_freed(storage) or storage.evicting[0] != NULL or storage.evicting[1] != NULL:
        return NULL
    cdef Buffer* buffer = storage.buffers[<int>storage.home]
    cdef Span* span = find(storage, range)
    if span == NULL or span.end < range.end or span.writer != NULL or not span.current & bit(storage.home):
        return NULL
    return span if buffer.present and buffer.side == HOST else NULL


cdef bint copy_now(Storage* target, Range written, Storage* source, Range read) noexcept nogil:
    cdef Memory* memory = target.memory
    if memory.pending.refusal != NULL or memory.pending.observer != NULL or not memory.device.inline_work:
        return False
    cdef Span* span = quiet_span(target, written)
    # The other side must be stale already: then the write changes no status, and nothing needs telling.
    if span == NULL or not span.readers.empty() or span.current != bit(target.home) or target.auto_download:
        return False
    if quiet_span(source, read) == NULL:
        return False
    cdef char* to = pointer_to(target.buffers[<int>target.home], written.begin)
    cdef char* origin = pointer_to(source.buffers[<int>source.home], read.begin)
    if target == source:
        memmove(to, origin, read.end - read.begin)
    else:
        copy_bytes(to, origin, read.end - read.begin, False)
    return True


def copy_plainly(View target not None, View source not None, after, value):
    """A WaitEvent for `value`, or None if the copy is not a plain one."""
    cdef Storage* to = target.storage
    cdef Storage* origin = source.storage
    if target.engine is not source.engine or to.wrapped or origin.wrapped:
        return None
    if not (target.is_contiguous and source.is_contiguous):
        return None
    if target.dtype is not source.dtype or target.shape != source.shape:
        return None
    if anyone_holds():
        target.check_not_held("copy_from", True)
        source.check_not_held("copy_from", False)
    cdef size_t nbytes = source.range.end - source.range.begin
    cdef bint copied
    if after is None and nbytes <= INLINE and target.engine.generation == generation() and not stopping():
        lock()
        copied = copy_now(to, target.range, origin, source.range)
        advance_and_unlock()
        if copied:
            return event_for(NULL, value)

    cdef Call call
    cdef vector[CopySpec] specs
    cdef Operand written = Operand(to, target.range.begin), read = Operand(origin, source.range.begin)
    specs.push_back(CopySpec(plain_copy(), written, read, 0, nbytes))
    _gates = target.engine.begin(&call, "copy_from", after)
    lock()
    submit_copies(&call, specs, NULL)
    return target.engine.finish(&call, value)
