# Raises AbsentError if it is not installed, and DeviceError if it is but does not load.
cdef void* open_library(str name, str remedy) except NULL
