"""Reads the headers of one tar file, without the GIL."""

import os

import numpy as np

from cpython.bytes cimport PyBytes_FromStringAndSize
from libc.stdint cimport int64_t, uint8_t, uint32_t, uint64_t
from libcpp.string cimport string
from libcpp.vector cimport vector

from aiotensor.errors import FormatError


cdef extern from "io/file_range.h" namespace "io" nogil:
    const size_t TAR_BLOCK
    uint32_t fingerprint_of(const uint8_t* header)

cdef extern from "io/tar.h" namespace "io::tar" nogil:
    enum Outcome:
        WHOLE
        READ_ERROR
        BAD_HEADER
        CUT_SHORT
        NO_END
        ZEROS
        SPARSE
        REPEATED

    const int64_t NOT_A_LABEL
    const size_t ENDING_LIMIT "io::tar::MOST_ENDINGS"

    cppclass Member:
        pass

    cppclass Index:
        vector[Member] members
        string keys
        vector[string] endings
        uint64_t position
        string name
        int error

    Outcome scan(int descriptor, uint64_t file_size, Index* index) except +

NO_LABEL = NOT_A_LABEL
MOST_ENDINGS = ENDING_LIMIT
FOUND = np.dtype(
    [("offset", "u8"), ("size", "u8"), ("label", "i8")]
    + [(name, "u4") for name in ("fingerprint", "sample", "ending", "unused")]
)


def fingerprint(const uint8_t[::1] header not None):
    """What the index has for the member whose header these bytes begin with."""
    if <size_t>header.shape[0] < TAR_BLOCK:
        raise ValueError("a tar header is longer")
    return fingerprint_of(&header[0])


def index_tar(int descriptor, uint64_t size, str path not None):
    """An array of its members, as tar.h lays them out; its keys, each followed by a zero; and its endings."""
    cdef Index index
    cdef Outcome outcome
    with nogil:
        outcome = scan(descriptor, size, &index)
    if outcome == READ_ERROR and index.error > 0:
        raise OSError(index.error, os.strerror(index.error), path)
    if outcome == SPARSE:
        raise FormatError(f"TarShards: {path} has a sparse member; make it again without tar's --sparse")
    if outcome == BAD_HEADER:
        raise FormatError(
            f"TarShards: {path} is damaged, or is not a tar file: there is no valid header at byte "
            f"{index.position}. Copy it again, or leave it out"
        )
    if outcome == REPEATED:
        raise FormatError(
            f"TarShards: {path} has {os.fsdecode(<bytes>index.name)!r} twice, like every member of that "
            "sample. If the later ones are updates, unpack the shard and pack it again; if they are another "
            "sample, give each sample a key of its own"
        )
    if outcome == NO_END:
        raise FormatError(
            f"TarShards: {path} is truncated: it ends at byte {size}, with no end-of-archive marker. Copy it "
            "again. If it is whole, but its writer was never closed, `truncate -s +1024` adds the marker"
        )
    if outcome == ZEROS:
        raise FormatError(
            f"TarShards: {path} is incomplete: it has a long run of zeros from byte {index.position}, as an "
            "unfinished download leaves. Copy it again; or, if tar's -b padded it, pack it without that"
        )
    if outcome != WHOLE:
        raise FormatError(
            f"TarShards: {path} is truncated: it ends at byte {size}, inside the member at byte "
            f"{index.position}. Copy it again, or leave it out"
        )
    cdef size_t nbytes = index.members.size() * sizeof(Member)
    members = PyBytes_FromStringAndSize(<const char*>index.members.data(), nbytes)
    return np.frombuffer(members, FOUND), <bytes>index.keys, [os.fsdecode(<bytes>e) for e in index.endings]
