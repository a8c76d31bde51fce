"""Replaces a file in one step: writes go to a draft beside it, which is flushed and then renamed.

Every system call is made by a worker. A write that fails only notes its error; the commit removes the draft
and reports it. So the caller sees the OSError itself, and nothing is left for a loop's thread to clean up.
"""

import os

from libc.errno cimport EINTR, EINVAL, errno
from libc.stdio cimport rename
from libcpp.atomic cimport atomic
from libcpp.string cimport string
from posix.fcntl cimport O_CLOEXEC, O_CREAT, O_EXCL, O_RDONLY, O_WRONLY, open
from posix.stat cimport fchmod, stat, struct_stat
from posix.unistd cimport close, fsync, pwrite, unlink

from aiotensor._native.failure cimport Failure, system_failure
from aiotensor._native.recipes cimport Procedure
from aiotensor._native.steps cimport CUSTOM, Recipe
from aiotensor._native.threads cimport generation


cdef extern from "<mutex>" nogil:
    cppclass Mutex "std::mutex":
        void lock()
        void unlock()


cdef cppclass Slot:
    string path
    string folder
    Mutex renaming  # like `opening`, never held together with the process's lock
    size_t committed  # the turn of the draft that is in place


cdef cppclass Sheet:
    Slot* slot
    size_t turn
    string path
    string header
    Mutex opening
    int descriptor  # -1 before the first write and after the commit
    atomic[int] error  # an errno


cdef cppclass Stroke(Recipe):
    Sheet* sheet


cdef int write_fully(int descriptor, const char* data, size_t nbytes, size_t offset) noexcept nogil:
    cdef Py_ssize_t written
    while nbytes:
        written = pwrite(descriptor, data, nbytes, offset)
        if written >= 0:
            data += written
            offset += written
            nbytes -= written
        elif errno != EINTR:
            return errno
    return 0


cdef int create(Sheet* sheet) noexcept nogil:
    cdef struct_stat old
    cdef bint replaces = stat(sheet.slot.path.c_str(), &old) == 0
    cdef int mode = old.st_mode & 0o777 if replaces else 0o666
    sheet.descriptor = open(sheet.path.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, mode)
    if sheet.descriptor < 0:
        return errno
    if replaces:
        fchmod(sheet.descriptor, mode)  # undoes the umask; a file system without modes may refuse
    return write_fully(sheet.descriptor, sheet.header.data(), sheet.header.size(), 0)


cdef bint note(Sheet* sheet, int error) noexcept nogil:
    """Keep the first error, and say whether all is still well."""
    cdef int none = 0
    sheet.error.compare_exchange_strong(none, error)
    return sheet.error.load() == 0


cdef bint is_writable(Sheet* sheet) noexcept nogil:
    # Made at first use, so a save whose tensors have failed, and which never runs, leaves no file.
    sheet.opening.lock()
    if sheet.descriptor < 0 and sheet.error.load() == 0:
        note(sheet, create(sheet))
    sheet.opening.unlock()
    return sheet.error.load() == 0


cdef Failure* run_write(
    Recipe* recipe, char* target, const char* source, size_t position, size_t count, bint streaming
) noexcept nogil:
    cdef Sheet* sheet = (<Stroke*>recipe).sheet
    if is_writable(sheet):
        note(sheet, write_fully(sheet.descriptor, source, count, sheet.header.size() + position))
    return NULL


cdef int flush_folder(Slot* slot) noexcept nogil:
    cdef int descriptor = open(slot.folder.c_str(), O_RDONLY | O_CLOEXEC)
    if descriptor < 0:  # a folder may be writable and not readable
        return 0
    cdef int error = errno if fsync(descriptor) != 0 and errno != EINVAL else 0  # EINVAL: it has no such call
    close(descriptor)
    return error


cdef bint put_in_place(Sheet* sheet) noexcept nogil:
    """Rename the draft, unless that of a later save has overtaken it."""
    cdef Slot* slot = sheet.slot
    cdef bint renamed = False
    slot.renaming.lock()
    if sheet.turn > slot.committed:
        renamed = note(sheet, errno if rename(sheet.path.c_str(), slot.path.c_str()) != 0 else 0)
        if renamed:
            slot.committed = sheet.turn
    slot.renaming.unlock()
    return renamed


cdef Failure* run_commit(
    Recipe* recipe, char* target, const char* source, size_t position, size_t count, bint streaming
) noexcept nogil:
    cdef Sheet* sheet = (<Stroke*>recipe).sheet
    if is_writable(sheet) and fsync(sheet.descriptor) != 0:
        note(sheet, errno)
    if sheet.descriptor >= 0:
        if note(sheet, errno if close(sheet.descriptor) != 0 else 0) and put_in_place(sheet):
            note(sheet, flush_folder(sheet.slot))
        else:
            unlink(sheet.path.c_str())
        sheet.descriptor = -1
    if sheet.error.load():
        return system_failure(sheet.error.load(), sheet.slot.path)
    return NULL


cdef class Destination:
    """An absolute path. Of the drafts that share one Destination, the last made is the one that stays."""

    cdef Slot slot
    cdef size_t drafts
    cdef object __weakref__

    def __cinit__(self, bytes path not None):
        self.slot.path = path
        self.slot.folder = <bytes>os.path.dirname(path)


cdef class Draft(Procedure):
    """Writes its source's bytes to a new file, at their position after `header`."""

    cdef Sheet sheet
    cdef Stroke state
    cdef Destination destination
    cdef int generation

    def __cinit__(self, Destination destination not None, bytes name not None, bytes header not None):
        self.sheet.descriptor = -1
        self.generation = generation()
        self.destination = destination
        destination.drafts += 1
        self.sheet.turn = destination.drafts
        self.sheet.slot = &destination.slot
        self.sheet.path = <bytes>os.path.join(<bytes>destination.slot.folder, name)
        self.sheet.header = header
        self.recipe = set_up(&self.state, &self.sheet)
        self.recipe.source_size = 1
        self.recipe.run = run_write

    def __dealloc__(self):
        # The commit never ran, because the device failed part of the way through.
        if self.sheet.descriptor >= 0 and self.generation == generation():
            unlink(self.sheet.path.c_str())
            close(self.sheet.descriptor)


cdef class Commit(Procedure):
    """Run for one unit, after the draft's writes. It puts the draft in place, or removes it and fails."""

    cdef Stroke state
    cdef Draft draft

    def __cinit__(self, Draft draft not None):
        self.draft = draft
        self.recipe = set_up(&self.state, &draft.sheet)
        self.recipe.run = run_commit


cdef Recipe* set_up(Stroke* stroke, Sheet* sheet) noexcept:
    stroke.kind = CUSTOM
    stroke.weight = 1
    stroke.reads_files = True
    stroke.sheet = sheet
    return stroke
