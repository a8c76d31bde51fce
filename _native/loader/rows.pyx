"""The table of a column's stored rows: where each lies, and how it is read safely from a mapped file."""

from cpython.buffer cimport PyBUF_STRIDES, PyBuffer_Release, PyObject_GetBuffer
from libc.stdint cimport int32_t, int64_t
from libc.string cimport memset
from libcpp.algorithm cimport upper_bound

from aiotensor._native.io.mapped_file cimport (
    ask_for_pages,
    check_all_unchanged,
    install_guard,
    read_guarded,
    unreadable,
)
from aiotensor._native.kernels.convert cimport element_type
from aiotensor._native.kernels.strided cimport read_layout
from aiotensor._native.loader.order cimport SampleOrder, locate


cdef class RowTable:
    """The rows of arrays, end to end. All are added before any is read.

    Each array comes with the mapped file that it lies in, or None. `guards` are given to its gathers.
    """

    def __cinit__(self):
        self.kept, self.guards, self.files, self.dtypes = [], [], set(), set()

    def __dealloc__(self):
        for shard in self.table.shards:
            del shard.layout

    def add_rows(self, array, MappedFile file):
        """A row for each index of the array's first axis."""
        self.add_shard(array, file, len(array), 1)

    def add_row(self, array, MappedFile file):
        """One row, which is the whole array."""
        self.add_shard(array, file, 1, 0)

    def add_lists(self, items, MappedFile file, offsets):
        """The rows `items[offsets[r]:offsets[r + 1]]`.

        The offsets are contiguous int32 or int64 in memory that nobody changes, and have been checked.
        """
        cdef const unsigned char[::1] raw = offsets.view("u1")
        cdef Shard* shard = self.add_shard(items, file, len(offsets) - 1, 0)
        self.kept.append(offsets)
        shard.offsets = &raw[0]
        shard.wide_offsets = offsets.itemsize == 8
        shard.stride = shard.item_bytes

    cdef Shard* add_shard(self, array, MappedFile file, size_t rows, int first_axis) except NULL:
        """A row has the array's axes from `first_axis` on."""
        cdef Shard shard
        cdef Py_buffer view
        dtype = array.dtype
        memset(&shard, 0, sizeof(shard))
        if dtype is self.last_dtype:  # as for most of a batch's samples
            shard.type = self.table.shards.back().type
        else:
            shard.type = element_type(dtype)
            self.dtypes.add(dtype)
        PyObject_GetBuffer(array, &view, PyBUF_STRIDES)
        cdef Py_ssize_t nbytes = view.itemsize
        cdef bint contiguous = True
        shard.item_bytes, shard.row_items = nbytes, 1
        for axis in range(view.ndim - 1, first_axis - 1, -1):
            contiguous &= view.shape[axis] == 1 or view.strides[axis] == nbytes
            shard.item_bytes, shard.row_items = nbytes, view.shape[axis]
            nbytes *= view.shape[axis]
        shard.data = <const char*>view.buf
        shard.stride = view.strides[0] if first_axis else 0
        PyBuffer_Release(&view)

        if file is not None:
            shard.file = file.mapping
            self.files.add(file)
            self.table.has_files = True
        self.kept.append(array)
        self.last_dtype = dtype
        self.table.ends.push_back(rows + (0 if self.table.ends.empty() else self.table.ends.back()))
        self.table.shards.push_back(shard)
        cdef Shard* added = &self.table.shards.back()
        if nbytes and not (contiguous and dtype.isnative):
            self.table.has_layouts = True
            added.layout = new Layout()
            read_layout(added.layout, array)
        return added

    def watch(self, MappedFile file not None):
        """Have `begin_epoch` look after a file that Python reads."""
        self.files.add(file)

    def begin_epoch(self, size_t cached_bytes):
        """After the first epoch, accept files that were rewritten in place.

        If the files hold more than `cached_bytes`, pages are read only where rows are asked for.
        """
        cdef MappedFile file
        cdef size_t nbytes = 0
        for file in self.files:
            nbytes += file.mapping.nbytes
        for file in self.files:
            if self.has_begun:
                file.reopen()
            if nbytes > cached_bytes and not file.mapping.cold:
                file.expect_random_reads()
        self.has_begun = True

    cdef void guard_reads(self) noexcept:
        if self.table.has_files:
            install_guard()

    def longest(self, SampleOrder order not None, size_t step, size_t count):
        """The most items in any of `count` rows of `order`, from `step` on."""
        cdef Found found
        cdef size_t i, most = 0
        while count:
            find_rows(&self.table, &order.state, step, min(count, <size_t>GROUP), &found)
            for i in range(found.count):
                most = max(most, found.items[i])
            step += found.count
            count -= found.count
        return most


cdef inline size_t offset_at(const Shard* shard, size_t row) noexcept nogil:
    if shard.wide_offsets:
        return (<const int64_t*>shard.offsets)[row]
    return (<const int32_t*>shard.offsets)[row]


cdef void find_rows(
    const Shards* table, const OrderState* order, size_t step, size_t count, Found* found
) noexcept nogil:
    cdef const uint64_t* ends = table.ends.const_data()
    cdef const Shard* shard
    cdef size_t i, row, index, shards = table.ends.size()
    found.count = count
    locate(order, step, found.numbers, count)
    cdef Shard only
    if shards == 1 and table.shards.const_data().offsets == NULL:  # the usual case, in one quick loop
        shard = table.shards.const_data()
        only = shard[0]
        for i in range(count):
            row = found.numbers[i]
            found.shards[i], found.firsts[i], found.items[i] = shard, row, only.row_items
            found.data[i] = only.data + <Py_ssize_t>row * only.stride
        return
    for i in range(count):
        index = upper_bound(ends, ends + shards, found.numbers[i]) - ends
        found.shards[i] = table.shards.const_data() + index
        found.firsts[i] = found.numbers[i] - (ends[index - 1] if index else 0)
    for i in range(count):  # a loop of its own, so that the cache misses overlap
        shard, row = found.shards[i], found.firsts[i]
        found.items[i] = shard.row_items
        if shard.offsets != NULL:
            found.firsts[i] = offset_at(shard, row)
            found.items[i] = offset_at(shard, row + 1) - found.firsts[i]
        found.data[i] = shard.data + <Py_ssize_t>found.firsts[i] * shard.stride


cdef Mapping* file_at(const Found* found, const char* address) noexcept nogil:
    """The file of the row that begins nearest below `address`."""
    cdef size_t i, distance, least = <size_t>-1
    cdef Mapping* nearest = NULL
    for i in range(found.count):
        distance = <size_t>address - <size_t>found.data[i]
        if found.shards[i].file != NULL and distance <= least:
            least, nearest = distance, found.shards[i].file
    return nearest


cdef Failure* read_rows(
    const Shards* table, const OrderState* order, size_t step, size_t count, size_t most_items, Found* found,
    Routine read, void* argument,
) noexcept nogil:
    cdef vector[Mapping*] touched
    cdef const Shard* shard
    cdef const char* lost
    cdef Mapping* last = NULL
    cdef size_t i, visits
    while count:
        find_rows(table, order, step, min(count, <size_t>GROUP), found)
        step += found.count
        count -= found.count
        visits = found.count if table.has_files else 0
        if visits and table.shards.size() == 1 and not found.shards[0].file.cold:
            visits = 1
        for i in range(visits):
            shard = found.shards[i]
            if shard.file == NULL:
                continue
            if shard.file != last:
                last = shard.file
                touched.push_back(last)
            if shard.file.cold and shard.layout == NULL:  # so that the reads from the disk overlap
                ask_for_pages(found.data[i], min(found.items[i], most_items) * shard.item_bytes)
        if last == NULL:
            read(argument)
            continue
        lost = read_guarded(read, argument)
        if lost != NULL:
            return unreadable(file_at(found, lost) or last)
    return check_all_unchanged(touched)
