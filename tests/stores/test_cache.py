"""The cache is private, gives the right bytes or none whatever befalls it, and stays within its limit."""

import contextlib
import errno
import io
import os
import resource
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from aiotensor.stores import progress
from aiotensor.stores.cache import Cache
from aiotensor.stores.paths import as_location
from aiotensor.stores.row_cache import RowCache
from aiotensor.threads import map_on_threads

ROW_BYTES = 20_000


def entry(cache, version, write, source="source", nbytes=0):
    return cache.entry(source, version, lambda path: Path(path).read_bytes() or None, write, nbytes)


def writing(data):
    return lambda file: file.write(data)


def stored(folder, pattern="*.*"):
    return [path for path in folder.rglob(pattern) if path.is_file()]


@contextlib.contextmanager
def files_limited_to(nbytes):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (nbytes, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


def start(program, *arguments):
    prelude = (
        "import os, sys\nfrom aiotensor.stores.cache import Cache\n"
        "from aiotensor.stores.row_cache import RowCache\ncache = Cache('Test', sys.argv[1], 1_000_000)\n"
    )
    command = [sys.executable, "-c", prelude + program, *map(str, arguments)]
    return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE)


# Entries


def test_an_entry_is_written_once_and_replaces_only_its_older_versions(tmp_path):
    cache = Cache("Test", tmp_path, 0)
    assert entry(cache, 1, writing(b"one")) == entry(cache, 1, pytest.fail) == b"one"
    [first] = stored(tmp_path)
    (first.parent / "notes.entry").write_bytes(b"the user's")
    entry(cache, 1, writing(b"other"), "another source")
    assert entry(cache, 2, writing(b"two")) == b"two"
    assert {path.read_bytes() for path in stored(tmp_path)} == {b"two", b"other", b"the user's"}


def test_a_damaged_entry_is_written_again(tmp_path):
    cache = Cache("Test", tmp_path)
    entry(cache, 1, writing(b"one"))
    stored(tmp_path)[0].write_bytes(b"")
    assert entry(cache, 1, writing(b"again")) == b"again"


def test_only_its_user_can_enter_the_cache(tmp_path):
    entry(Cache("Test", tmp_path), 1, writing(b"private"))
    [folder] = tmp_path.iterdir()
    assert folder.stat().st_mode & 0o777 == 0o700
    folder.chmod(0o755)
    entry(Cache("Test", tmp_path), 1, pytest.fail)
    assert folder.stat().st_mode & 0o777 == 0o700


def test_of_many_who_want_an_entry_one_writes_it(tmp_path):
    together, writers = threading.Barrier(4, timeout=30), []

    def want(number):
        together.wait()
        return entry(Cache("Test", tmp_path), 1, lambda file: writers.append(file.write(b"%d" % number)))

    assert len(set(map_on_threads(want, range(4), 4))) == len(writers) == 1


def test_a_writer_that_is_killed_leaves_no_entry_and_no_lock(tmp_path):
    program = """
def write(file):
    file.write(b"half"), file.flush(), print(flush=True), input()
cache.entry("source", 1, open, write)
"""
    with start(program, tmp_path) as writer:
        writer.stdout.readline()
        writer.kill()
    assert [path.suffix for path in stored(tmp_path)] == [".partial"]
    assert entry(Cache("Test", tmp_path), 1, writing(b"whole")) == b"whole"
    assert len(stored(tmp_path)) == 1


def test_an_entry_that_has_no_room_is_refused_and_leaves_nothing(tmp_path):
    cache = Cache("Test", tmp_path)
    with pytest.raises(OSError, match="(?s)bytes are needed.*pass cache_dir=") as caught:
        entry(cache, 1, pytest.fail, nbytes=1 << 60)
    assert caught.value.errno == errno.ENOSPC
    with files_limited_to(1000), pytest.raises(OSError, match="pass cache_dir="):
        entry(cache, 1, writing(bytes(2000)))
    assert not stored(tmp_path)


@pytest.mark.parametrize("lacking", ["nothing", "takes_ranges", "sends_tags", "sends_lengths"])
def test_a_download_is_kept_until_its_object_is_replaced(tmp_path, web, lacking):
    setattr(web, lacking, False)
    cache = Cache("Test", tmp_path, 0)
    for data, signature, requests in [(b"first", 1, 2), (b"first", 2, 1), (b"second", 3, 2), (b"", 4, 2)]:
        web.files["/a"], web.requests = data, []
        with cache.download(as_location("Test", f"{web.url}/a?X-Amz-Signature={signature}", None)) as copy:
            assert copy.read() == data
        assert len(web.requests) == requests and len(stored(tmp_path)) == 1


# Rows


def row(number):
    return bytes([number]) * ROW_BYTES


def fill(cache, data_set, numbers):
    rows = RowCache(cache, data_set)
    for number in numbers:
        rows.keep([(number, 7, row(number))])
    return rows


def kept(cache, data_set):
    rows = RowCache(cache, data_set)
    found = {number: rows.get(number, 7) for number in range(100)}
    assert all(data in (None, row(number)) for number, data in found.items())
    return [number for number, data in found.items() if data]


def test_a_row_is_given_only_for_its_version(tmp_path):
    rows = fill(Cache("Test", tmp_path), "a", [3])
    assert (rows.get(3, 7), rows.get(3, 8), rows.get(2, 7), rows.get(10**12, 7)) == (row(3), None, None, None)


def test_at_the_limit_older_data_sets_give_way_and_then_no_more_are_kept(tmp_path):
    cache = Cache("Test", tmp_path, 11 * ROW_BYTES)
    for age, name in enumerate(["oldest", "older"]):
        before = set(stored(tmp_path, "*.rows"))
        fill(cache, name, range(4))
        os.utime(*set(stored(tmp_path, "*.rows")) - before, (age, age))
    (notes := stored(tmp_path)[0].with_name("notes.rows")).write_bytes(bytes(ROW_BYTES))
    fill(cache, "new", range(4))
    assert (kept(cache, "oldest"), kept(cache, "older")) == ([0, 1], [0, 1, 2, 3])
    fill(cache, "new", range(50))
    assert sum(path.stat().st_blocks * 512 for path in stored(tmp_path) if path != notes) <= cache.limit
    assert (kept(cache, "new"), kept(cache, "oldest"), kept(cache, "older")) == (list(range(10)), [], [])
    assert notes.exists()


def test_a_data_set_that_is_open_keeps_its_rows(tmp_path):
    cache = Cache("Test", tmp_path, 5 * ROW_BYTES)
    training = fill(cache, "training", range(10))
    fill(cache, "validation", range(10))
    assert training.get(3, 7) == row(3) and not kept(cache, "validation")


def test_a_limit_of_zero_keeps_and_makes_nothing(tmp_path):
    assert fill(Cache("Test", tmp_path, 0), "a", [1]).get(1, 7) is None
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize("ending", ["rows", "slots"])
def test_damage_loses_rows_and_changes_none(tmp_path, ending):
    cache = Cache("Test", tmp_path)
    fill(cache, "a", range(8))
    [path] = stored(tmp_path, f"*.{ending}")
    whole = path.read_bytes()
    eighth = len(whole) // 8
    for damaged in (whole[: 4 * eighth + 9], whole[eighth:] + whole[:eighth], b"\xff" * len(whole), b""):
        path.write_bytes(damaged)
        assert len(kept(cache, "a")) <= 4
    fill(cache, "a", range(8))
    assert kept(cache, "a") == list(range(8))


def test_a_full_disk_ends_the_keeping_and_nothing_else(tmp_path, logged):
    cache = Cache("Test", tmp_path)
    with files_limited_to(int(2.5 * ROW_BYTES)):
        fill(cache, "a", range(6))
    assert "no more rows are kept" in logged.pop().getMessage()
    assert kept(cache, "a") == [0, 1]


def test_ranks_share_the_rows_and_the_limit_though_one_is_killed_in_mid_write(tmp_path):
    program = """
rank, write = int(sys.argv[2]), os.pwrite
cache.limit *= 10 if rank == 2 else 1  # so that it writes, however late it comes
rows = RowCache(cache, "a")
def write_half(file, data, offset):
    write(file, data[: len(data) // 2], offset), os.kill(os.getpid(), 9)
print(flush=True), input()
if rank == 2:
    os.pwrite = write_half
for number in range(rank, 100, 3):
    rows.keep([(number, 7, bytes([number]) * 20_000)])
"""
    ranks = [start(program, tmp_path, rank) for rank in range(3)]
    for rank in ranks:
        rank.stdout.readline()
    for rank in ranks[::-1]:
        rank.stdin.write(b"\n"), rank.stdin.flush()
    for rank in ranks:
        rank.communicate()
    assert [rank.returncode for rank in ranks] == [0, 0, -signal.SIGKILL]
    assert len(numbers := kept(Cache("Test", tmp_path), "a")) in (48, 49) and 2 not in numbers


@pytest.mark.parametrize(("is_terminal", "quiet", "is_shown"), [(1, 0, 1), (0, 0, 0), (1, 1000, 0)])
def test_long_work_shows_its_progress_on_a_terminal(tmp_path, web, monkeypatch, is_terminal, quiet, is_shown):
    monkeypatch.setattr(progress, "_QUIET_SECONDS", quiet)
    monkeypatch.setattr(sys, "stderr", screen := io.StringIO())
    screen.isatty = lambda: is_terminal
    web.files["/a"] = bytes(3_000_000)
    Cache("Table", tmp_path).download(as_location("Table", f"{web.url}/a?key=dummy", None)).close()
    last = screen.getvalue().rpartition("\r")[2]
    assert last == is_shown * f"Table: downloading {web.url}/a: 3 of 3 MB (100%)\x1b[K\n"
