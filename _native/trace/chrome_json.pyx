"""Lays a recorded timeline out in rows and writes it as Chrome's JSON, which Perfetto opens.

The text is made here, without the GIL: a million records through `json` would hold up the loop for seconds.
"""

import json

from libc.stdio cimport snprintf
from libcpp.algorithm cimport sort
from libcpp.queue cimport priority_queue
from libcpp.string cimport string, to_string
from libcpp.utility cimport pair
from libcpp.vector cimport vector

cdef enum:
    BATCH = 4096  # records to one write

ctypedef pair[int64_t, int64_t] Keyed
ctypedef void (*Printer)(string&, RowLayout*, size_t index) noexcept nogil

cdef tuple LANE_NAMES = ("host", "upload", "download", "device", "file", "write")
cdef tuple TRACK_NAMES = (
    "loader waits", "leases", "functions", "in the call",
    *[f"{lane} {part}" for lane in LANE_NAMES for part in ("lane", "worker")],
    "no work", "memory waits", "events", "streams",
)


cdef struct RowLayout:
    Timeline* timeline
    uint32_t rows[<int>TRACK_COUNT]
    uint32_t first_thread[<int>TRACK_COUNT]


cdef void lay_out_track(RowLayout* layout, int track) noexcept nogil:
    """Give each slice the highest row that is free: a viewer takes slices that overlap in a row as nested."""
    cdef deque[Slice]* slices = &layout.timeline.slices
    cdef vector[Keyed] by_start
    cdef priority_queue[Keyed] busy  # keys are negated, since a priority_queue gives its largest first
    cdef priority_queue[int64_t] free
    cdef Slice* slice
    cdef size_t index
    for index in range(slices.size()):
        if slices[0][index].track == track:
            by_start.push_back(Keyed(slices[0][index].start, index))
    sort(by_start.begin(), by_start.end())
    for entry in by_start:
        slice = &slices[0][entry.second]
        slice.stop = max(slice.stop, slice.start + 1)  # viewers attach no arrow to an empty slice
        if not is_worker_track(track):
            while not busy.empty() and -busy.top().first <= slice.start:
                free.push(busy.top().second)
                busy.pop()
            slice.row = layout.rows[track] if free.empty() else -free.top()
            if not free.empty():
                free.pop()
            busy.push(Keyed(-slice.stop, -<int64_t>slice.row))
        layout.rows[track] = max(layout.rows[track], slice.row + 1)


cdef void lay_out(RowLayout* layout) noexcept nogil:
    cdef uint32_t thread = 2  # a viewer treats the thread whose number is the process's as special
    cdef int track
    for track in range(<int>TRACK_COUNT):
        layout.rows[track] = 0
        lay_out_track(layout, track)
        layout.first_thread[track] = thread
        thread += layout.rows[track]


# Each record begins with the comma that ends the one before it.

cdef void put_number(string& text, const char* key, uint64_t number) noexcept nogil:
    text.append(key).append(to_string(number))


cdef void put_time(string& text, const char* key, int64_t time) noexcept nogil:
    cdef char digits[32]  # not "%f", whose point depends on the locale
    snprintf(digits, sizeof(digits), "%lld.%03d", <long long>(time // 1000), <int>(time % 1000))
    text.append(key).append(<const char*>digits)


cdef void put_place(string& text, RowLayout* layout, Slice* slice, int64_t time) noexcept nogil:
    put_number(text, ',"pid":1,"tid":', layout.first_thread[slice.track] + slice.row)
    put_time(text, ',"ts":', time)


cdef const char* category_of(int track) noexcept nogil:
    if track == LOADER_TRACK:
        return "loader"
    if track == LEASE_TRACK:
        return "lease"
    if track > NO_WORK_TRACK:
        return "wait"
    if is_worker_track(track):
        return "worker"
    return "operation"


cdef void put_slice(string& text, RowLayout* layout, size_t index) noexcept nogil:
    cdef Slice* slice = &layout.timeline.slices[index]
    text.append(',\n{"ph":"X","name":"').append(slice.name)
    text.append('","cat":"').append(category_of(slice.track)).append('"')
    put_place(text, layout, slice, slice.start)
    put_time(text, ',"dur":', slice.stop - slice.start)
    put_number(text, ',"args":{"batch":' if slice.track == LOADER_TRACK else ',"args":{"id":', slice.number)
    if slice.tensor:
        put_number(text, ',"tensor":', slice.tensor)
    if slice.track == MEMORY_TRACK:
        put_number(text, ',"bytes":', slice.nbytes)
    elif LOADER_TRACK < slice.track <= NO_WORK_TRACK and not is_worker_track(slice.track):
        put_number(text, ',"bytes":', slice.nbytes)
        put_time(text, ',"waited_us":', slice.start - slice.submitted)
        put_time(text, ',"queued_us":', slice.start - slice.dispatched)
    if slice.outcome != SUCCEEDED:
        text.append(',"failed":true' if slice.outcome == FAILED else ',"unfinished":true')
    text.append("}}")


cdef void put_arrow(string& text, RowLayout* layout, size_t index) noexcept nogil:
    cdef Slice* source = &layout.timeline.slices[layout.timeline.arrows[index].source]
    cdef Slice* target = &layout.timeline.slices[layout.timeline.arrows[index].target]
    # The source may end after the target has begun: a lease waits for its stream only at its end.
    cdef int64_t arrival = min(max(target.start, source.stop), target.stop - 1)
    put_number(text, ',\n{"ph":"s","name":"dependency","cat":"dependency","id":', index + 1)
    put_place(text, layout, source, min(source.stop - 1, arrival))
    put_number(text, '},\n{"ph":"f","bp":"e","name":"dependency","cat":"dependency","id":', index + 1)
    put_place(text, layout, target, arrival)
    text.append("}")


cdef void put_sample(string& text, RowLayout* layout, size_t index) noexcept nogil:
    cdef Sample* sample = &layout.timeline.samples[index]
    text.append(',\n{"ph":"C","pid":1,"name":"').append("device" if sample.side else "host")
    put_time(text, ' pool","ts":', sample.time)
    put_number(text, ',"args":{"in_use":', sample.in_use)
    put_number(text, ',"reserved":', sample.reserved)
    put_number(text, ',"waiting":', sample.waiting)
    text.append("}}")


cdef void put_row_names(string& text, RowLayout* layout, int track, const char* name) noexcept nogil:
    cdef uint32_t row
    for row in range(layout.rows[track]):
        put_number(text, ',\n{"ph":"M","name":"thread_name","pid":1,"tid":', layout.first_thread[track] + row)
        text.append(',"args":{"name":"').append(name)
        if is_worker_track(track):
            put_number(text, " ", row + 1)
        text.append('"}}')


cdef int write_all(file, RowLayout* layout, Printer put, size_t count) except -1:
    cdef string text
    cdef size_t index = 0, stop
    while index < count:
        with nogil:
            text.clear()
            stop = min(index + BATCH, count)
            while index < stop:
                put(text, layout, index)
                index += 1
        file.write(<bytes>text)
    return 0


cdef int write_json(Timeline* timeline, str device, file) except -1:
    cdef RowLayout layout
    cdef string text
    cdef const char* name
    cdef int track
    layout.timeline = timeline
    with nogil:
        lay_out(&layout)

    about = {"device": device, "max_records": timeline.most_records, "dropped_records": timeline.dropped}
    events = [{"ph": "M", "name": "process_name", "pid": 1, "args": {"name": f"aiotensor on {device}"}}]
    if timeline.dropped:
        notice = f"trace full: {timeline.dropped} later records dropped; raise max_records"
        events.append({"ph": "i", "s": "g", "name": notice, "pid": 1, "ts": timeline.full_at / 1000.0})
    file.write(f'{{"displayTimeUnit":"ns","otherData":{json.dumps(about)},"traceEvents":[\n'.encode())
    file.write(",\n".join(map(json.dumps, events)).encode())
    for track in range(<int>TRACK_COUNT):
        encoded = TRACK_NAMES[track].encode()
        name = encoded
        with nogil:
            put_row_names(text, &layout, track, name)
    file.write(<bytes>text)
    write_all(file, &layout, put_slice, timeline.slices.size())
    write_all(file, &layout, put_arrow, timeline.arrows.size())
    write_all(file, &layout, put_sample, timeline.samples.size())
    file.write(b"\n]}\n")
    return 0
