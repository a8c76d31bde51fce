"""The two copies of one allocation, and the map of its byte ranges.

Nodes that end do not visit the map. It is tidied where a call looks at it, and as a whole each time it has
doubled, which keeps the cost of an operation flat however many are pending.

A read of many spans with pending writes, such as a table written row by row, would need an edge from each
writer, and so would every such read. So it folds them: neighbours become one span whose writer and reader are
joins of theirs. Folds nest as a radix tree over the bytes, and a narrower call unfolds only those that its
ends fall in. So each call is still ordered by exactly its own bytes, at a logarithmic cost.
"""

from cython.operator cimport dereference, predecrement

from aiotensor._native.core.graph cimport (
    AS_OWN,
    ERRORS,
    LEASE,
    ORDER,
    PendingNodes,
    depend,
    new_node,
    release,
    release_weak,
    retain,
    retain_weak,
    satisfy,
)
from aiotensor._native.memory.buffers cimport (
    expect_return,
    new_buffer,
    release_buffer,
    release_memory,
    retain_buffer,
)

cdef enum:
    FEW_SPANS = 64
    FEW_READERS = 16
    LEAST_FOLDED = 8  # spans
    FOLD_BITS = 4  # of a byte's position, for each level of folds
    MOST_FOLDED_READERS = 4


cdef Storage* new_storage(Memory* memory, size_t nbytes, Side home, uint64_t id) noexcept nogil:
    cdef Storage* storage = new Storage()
    storage.memory = memory
    memory.references += 1
    storage.id = id
    storage.nbytes = nbytes
    storage.home = home
    storage.references = 1
    storage.tidy_at = FEW_SPANS
    storage.buffers[0] = new_buffer(memory, HOST, nbytes, id)
    if memory.device.unified:
        storage.buffers[1] = retain_buffer(storage.buffers[0])
    else:
        storage.buffers[1] = new_buffer(memory, DEVICE, nbytes, id)
    if nbytes:
        storage.spans[0].end = nbytes
    return storage


cdef void release_storage(Storage* storage) noexcept nogil:
    storage.references -= 1
    if storage.references == 0:
        if storage.freeing != NULL:
            release_weak(storage.freeing)
        release_memory(storage.memory)
        del storage


cdef void empty_storage(Storage* storage) noexcept nogil:
    cdef Span* span = &storage.spans[0] if storage.nbytes else NULL
    while span != NULL:
        clear_span(span)
        span = span.after
    storage.spans.clear()
    cdef Buffer* buffer
    cdef bint is_held
    cdef int side
    for side in range(2):
        buffer = storage.buffers[side]
        storage.buffers[side] = NULL
        is_held = buffer.references > 1 and buffer != storage.buffers[1 - side]
        release_buffer(buffer)
        if is_held:
            expect_return(buffer, False)
        storage.evicting[side] = NULL


cdef void delete_fold(Fold* fold) noexcept nogil:
    cdef size_t index
    for index in range(fold.parts.size()):
        release(fold.parts[index].writer)
        for reader in fold.parts[index].readers:
            release_weak(reader)
        if fold.parts[index].fold != NULL:
            delete_fold(fold.parts[index].fold)
    if fold.readers != NULL:
        release_weak(fold.readers)
    del fold


cdef inline void drop_fold(Span* span) noexcept nogil:
    if span.fold != NULL:
        delete_fold(span.fold)
        span.fold = NULL


cdef void clear_span(Span* span) noexcept nogil:
    drop_fold(span)
    release(span.writer)
    span.writer = NULL
    for reader in span.readers:
        release_weak(reader)
    span.readers.clear()
    cdef int side
    for side in range(2):
        release(span.pending_sync[side])
        if span.latest[side] != NULL:
            release_weak(span.latest[side])
        span.pending_sync[side] = NULL
        span.latest[side] = NULL


cdef void forget_side(Span* span, int side) noexcept nogil:
    span.current &= ~(1 << side)
    release(span.pending_sync[side])
    span.pending_sync[side] = NULL


cdef void copy_span(Span* target, Span* source) noexcept nogil:
    """Give a cleared span the state of another."""
    target.writer = retain(source.writer)
    for reader in source.readers:
        target.readers.push_back(retain_weak(reader))
    target.current = source.current
    target.written = source.written
    cdef int side
    for side in range(2):
        target.pending_sync[side] = <Sync*>retain(source.pending_sync[side])
        if source.latest[side] != NULL:
            target.latest[side] = retain_weak(source.latest[side])


cdef void settle_sync(Storage* storage, Span* span, int side) noexcept nogil:
    cdef Sync* sync = span.pending_sync[side]
    span.pending_sync[side] = NULL
    if sync.delivered and not sync.withdrawn:
        span.current |= 1 << side
    elif span.current == 0 and span.pending_sync[1 - side] == NULL:
        # A move out and a move back were both queued, and the first found no memory: the bytes are gone.
        span.current = bit(storage.home)
        release(span.writer)
        span.writer = retain(sync)
        drop_fold(span)
    release(sync)


cdef void tidy(Storage* storage, Span* span) noexcept nogil:
    if span.writer != NULL and span.writer.ended.load() and span.writer.failure == NULL:
        release(span.writer)
        span.writer = NULL
    while not span.readers.empty() and span.readers.back().ended.load():
        release_weak(span.readers.back())
        span.readers.pop_back()
    if span.writer == NULL and span.readers.empty():
        drop_fold(span)
    cdef int side
    for side in range(2):
        sync = span.pending_sync[side]
        if sync != NULL and (sync.settled or sync.withdrawn):
            settle_sync(storage, span, side)
        if span.latest[side] != NULL and span.latest[side].ended.load():
            release_weak(span.latest[side])
            span.latest[side] = NULL


cdef inline bint have_same_sides(Span* one, Span* other) noexcept nogil:
    return (
        one.current == other.current
        and one.written == other.written
        and one.pending_sync[0] == other.pending_sync[0]
        and one.pending_sync[1] == other.pending_sync[1]
        and one.latest[0] == other.latest[0]
        and one.latest[1] == other.latest[1]
    )


cdef bint is_alike(Span* one, Span* other) noexcept nogil:
    return (
        one.writer == other.writer
        and one.fold == other.fold
        and have_same_sides(one, other)
        and one.readers.size() <= FEW_READERS
        and one.readers == other.readers
    )


cdef void join(Storage* storage, Span* first, size_t end) noexcept nogil:
    cdef Span* gone
    while first.end < end:
        gone = first.after
        first.end = gone.end
        first.after = gone.after
        clear_span(gone)
        storage.spans.erase(<size_t>gone.begin)


cdef Span* span_at(Storage* storage, size_t position) noexcept nogil:
    entry = storage.spans.upper_bound(position)
    predecrement(entry)
    cdef Span* span = &dereference(entry).second
    tidy(storage, span)
    return span


cdef Span* find(Storage* storage, Range range) noexcept nogil:
    if range.begin == range.end:
        return NULL
    cdef Span* first = span_at(storage, range.begin)
    while first.fold != NULL and (first.begin < range.begin or first.end > range.end):
        unfold(storage, first)
        first = span_at(storage, range.begin)
    cdef Span* span = first
    while span.end < range.end:
        tidy(storage, span.after)
        if span.after.fold != NULL and span.after.end > range.end:
            unfold(storage, span.after)
        elif is_alike(span, span.after):
            join(storage, span, span.after.end)
        else:
            span = span.after
    return first


cdef void gather_readers(Storage* storage, Span* span) noexcept nogil:
    """Let one join stand for a span's readers, so that the list is cheap to copy."""
    # The last one stays apart. It may be the call being planned, whose write would then wait for itself.
    cdef Node* last = span.readers.back()
    span.readers.pop_back()
    cdef Node* folded = span.fold.readers if span.fold != NULL else NULL
    cdef Node* readers = new_node(&storage.memory.pending, "readers")
    cdef size_t kept = 0
    for reader in span.readers:
        if reader == folded:  # it is the first
            kept = 1
        else:
            depend(readers, reader, ORDER)
            release_weak(reader)
    span.readers.resize(kept)
    span.readers.push_back(retain_weak(readers))
    span.readers.push_back(last)
    satisfy(readers)
    release(readers)


cdef Span* split(Storage* storage, Span* span, size_t at) noexcept nogil:
    if span.readers.size() > FEW_READERS:
        gather_readers(storage, span)
    cdef Span* rest = &storage.spans[at]
    copy_span(rest, span)
    rest.begin = at
    rest.end = span.end
    rest.after = span.after
    span.end = at
    span.after = rest
    return rest


cdef Span* cut_and_count(Storage* storage, Range range, size_t* count) noexcept nogil:
    if storage.spans.size() >= storage.tidy_at:
        find(storage, Range(0, storage.nbytes))
        storage.tidy_at = 2 * storage.spans.size() + FEW_SPANS
    cdef Span* first = find(storage, range)
    if first == NULL:
        return NULL
    if first.begin < range.begin:
        first = split(storage, first, range.begin)
    cdef Span* last = first
    while last.end < range.end:
        last = last.after
        count[0] += 1
    if last.end > range.end:
        split(storage, last, range.end)
    return first


cdef Span* cut_for_write(Storage* storage, Range range) noexcept nogil:
    cdef size_t count = 0
    return cut_and_count(storage, range, &count)


cdef Span* cut(Storage* storage, Range range) noexcept nogil:
    cdef size_t count = 0
    cdef Span* first = cut_and_count(storage, range, &count)
    if count >= FEW_SPANS:
        fold_range(storage, first, range.end)
    return first


cdef Span* cut_unfolded(Storage* storage, Range range) noexcept nogil:
    cdef Span* first = cut_for_write(storage, range)
    cdef Span* span = first
    while span != NULL:
        if span.fold != NULL:
            unfold(storage, span)
        else:
            tidy(storage, span)
            span = following(span, range)
    return first


# Folding. The first span of a range stays where it is in memory, so pointers to it stay valid.

cdef bint can_be_folded(Storage* storage, Span* span) noexcept nogil:
    # The call being planned must not come to wait for itself, and a withdrawn lease looks for its own edges.
    cdef PendingNodes* pending = &storage.memory.pending
    cdef Node* newest = pending.work.back() if not pending.work.empty() else NULL
    if span.writer != NULL and (span.writer == newest or span.writer.role == LEASE):
        return False
    return span.readers.empty() or span.readers.back() != newest


cdef void fold_range(Storage* storage, Span* first, size_t end) noexcept nogil:
    cdef Span* last
    cdef size_t count, stop
    while first != NULL and first.begin < end:
        last = first
        count = can_be_folded(storage, first)
        while count and last.end < end and have_same_sides(first, last.after):
            if not can_be_folded(storage, last.after):
                break
            last = last.after
            count += 1
        stop = last.end
        last = last.after
        if count >= LEAST_FOLDED:
            fold_run(storage, first, stop)
        first = last


cdef void fold_run(Storage* storage, Span* start, size_t end) noexcept nogil:
    """Fold the spans that share an aligned run of bytes, for ever longer runs."""
    cdef Span* first
    cdef Span* last
    cdef size_t count
    cdef int shift = -1
    while True:
        shift += FOLD_BITS
        first = start
        while first != NULL and first.begin < end:
            last = first
            count = 1
            while last.end < end and (last.after.end - 1) >> shift == first.begin >> shift:
                last = last.after
                count += 1
            if count >= LEAST_FOLDED:
                fold(storage, first, last.end, shift)
                last = first
            first = last.after
        if (end - 1) >> shift == start.begin >> shift:
            return


cdef void fold(Storage* storage, Span* first, size_t end, int shift) noexcept nogil:
    cdef Fold* folded = new Fold()
    cdef Node* writers = new_node(&storage.memory.pending, "writers")
    cdef Node* readers = new_node(&storage.memory.pending, "readers")
    cdef FoldedSpan* part
    cdef Span* span = first
    while span != NULL:
        if span.fold != NULL and span.fold.shift >= shift:  # which keeps the tree shallow
            unfold(storage, span)
            continue
        if span.readers.size() > MOST_FOLDED_READERS:
            gather_readers(storage, span)
        depend(writers, span.writer, ERRORS | AS_OWN)
        for reader in span.readers:
            depend(readers, reader, ORDER)
        folded.parts.resize(folded.parts.size() + 1)
        part = &folded.parts.back()
        part.begin = span.begin
        part.end = span.end
        part.readers.swap(span.readers)
        part.writer = span.writer
        part.fold = span.fold
        span.writer = NULL
        span.fold = NULL
        span = span.after if span.end < end else NULL
    join(storage, first, end)
    folded.shift = shift
    folded.readers = retain_weak(readers)
    first.fold = folded
    first.writer = writers
    first.readers.push_back(retain_weak(readers))
    satisfy(writers)
    satisfy(readers)
    release(readers)


cdef void unfold(Storage* storage, Span* span) noexcept nogil:
    """Put the parts back, each with the sides and the later readers of the whole."""
    if span.readers.size() > 3:
        gather_readers(storage, span)
    cdef Fold* folded = span.fold
    span.fold = NULL
    release(span.writer)
    span.writer = NULL
    if not span.readers.empty() and span.readers.front() == folded.readers:
        release_weak(folded.readers)
        span.readers.erase(span.readers.begin())
    cdef FoldedSpan* part
    cdef Span* target
    cdef size_t index
    for index in reversed(range(folded.parts.size())):
        part = &folded.parts[index]
        target = split(storage, span, part.begin) if index else span
        target.writer = part.writer
        target.fold = part.fold
        target.readers.insert(target.readers.begin(), part.readers.begin(), part.readers.end())
    folded.parts.clear()
    delete_fold(folded)
