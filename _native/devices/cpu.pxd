from aiotensor._native.devices.device cimport Device, Region, Side
from aiotensor._native.failure cimport Failure


cdef Failure* map_pages(Device* device, Side side, size_t nbytes, Region* region) noexcept nogil
cdef void unmap_pages(Device* device, Side side, Region* region) noexcept nogil
cdef void unmap_gradually(char* start, size_t nbytes) noexcept nogil
cdef Device* new_host_device(const char* name) noexcept nogil
