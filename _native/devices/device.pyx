"""The interface that every back end fills in. It is described in device.pxd."""


cdef class Backend:
    def __dealloc__(self):
        if self.device != NULL:
            self.device.destroy(self.device)


cdef Backend as_backend(Device* device):
    cdef Backend backend = Backend.__new__(Backend)
    backend.device = device
    return backend
