"""The queue and descriptor through which native threads wake an event loop."""

import os

from posix.unistd cimport close, read, write

from aiotensor._native.threads cimport after_unlock, lock, unlock


cdef Port* open_port() except NULL:
    if hasattr(os, "eventfd"):
        writer = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)
        try:
            reader = os.dup(writer)
        except OSError:
            os.close(writer)
            raise
    else:
        reader, writer = os.pipe()
        os.set_blocking(reader, False)
    cdef Port* port = new Port()
    port.reader = reader
    port.writer = writer
    port.references.store(1)
    return port


cdef void release_port(Port* port) noexcept nogil:
    # The reader is the waker's to close: any thread may come here, while the loop is still unregistering it.
    if port.references.fetch_sub(1) == 1:
        close(port.writer)
        del port


cdef void ring(void* port) noexcept nogil:
    cdef uint64_t one = 1
    <void>write((<Port*>port).writer, &one, sizeof(one))
    release_port(<Port*>port)


cdef void post(Port* port, uint64_t ticket) noexcept nogil:
    port.tickets.push_back(ticket)
    if port.tickets.size() == 1:  # later tickets share this wake-up
        after_unlock(ring, port)
    else:
        release_port(port)


cdef void collect(Port* port, vector[uint64_t]& tickets) noexcept nogil:
    # The descriptor is emptied first: the other way round, a ring in between would be lost.
    cdef uint64_t rings[8]
    <void>read(port.reader, rings, sizeof(rings))
    lock()
    tickets.swap(port.tickets)
    unlock()
