"""Columns behind URLs give the batches of local files, fetch little more than they use, and fail loudly."""

import gzip
import io
import os
import pickle
import shutil
import struct
import tarfile
import threading

import numpy as np
import pytest

import aiotensor as at
from aiotensor.data.columns import tar_scans
from tests.files import servers
from tests.files.servers import assert_tells_no_secret

Picture = pytest.importorskip("PIL.Image")

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
RECIPE = at.Image(16, crop="random_resized", flip=True, mean=MEAN, std=STD)
COUNT = 24  # samples in the three shards


def jpeg(number):
    pixels = np.random.default_rng(number).integers(0, 256, (100, 120 + number, 3), np.uint8)
    Picture.fromarray(pixels).save(file := io.BytesIO(), "JPEG", quality=95)
    return file.getvalue()


JPEGS = [jpeg(number) for number in range(COUNT)]


def write_shards(folder, label=str, written=0):
    for shard in range(3):
        with tarfile.open(folder / f"train-{shard:03}.tar", "w", format=tarfile.USTAR_FORMAT) as archive:
            for number in range(8 * shard, 8 * shard + 8):
                members = {"jpg": JPEGS[number], "cls": label(number).encode(), "txt": b"x" * (number % 3)}
                for ending, data in members.items():
                    header = tarfile.TarInfo(f"{number}.{ending}")
                    header.size, header.mtime = len(data), written
                    archive.addfile(header, io.BytesIO(data))


def shards_in(store, **options):
    return at.TarShards(f"{store.url}/train-{{000..002}}.tar", **store.options, **options)


@pytest.fixture
def tars(store):
    write_shards(store.folder)
    store.upload()
    return store


def plain(batch):
    if isinstance(batch, dict):
        return {name: plain(field) for name, field in batch.items()}
    return batch if isinstance(batch, list) else (str(batch.dtype), batch.tolist())


def loader_of(rt, source, **options):
    return at.DataLoader(rt, source, 5, **{"shuffle": True, "seed": 3, "framework": "numpy"} | options)


def epoch(rt, source, **options):
    return list(map(plain, loader_of(rt, source, **options)))


def images_of(shards):
    return {"image": shards["jpg"], "label": shards["cls"]}


# The same batches


@pytest.mark.parametrize(
    "options", [{}, {"shuffle": False}, {"rank": 1, "world_size": 2}, {"weights": [9] + [1] * 23}]
)
def test_tar_shards(cpu, tars, options):
    local, remote = at.TarShards(tars.folder / "*.tar"), pickle.loads(pickle.dumps(shards_in(tars)))
    for convert in (None, {"jpg": RECIPE}):
        assert epoch(cpu, remote, convert=convert, **options) == epoch(cpu, local, convert=convert, **options)


def test_files(cpu, store):
    names = [f"{number} é.jpg" for number in range(7)]
    for name, data in zip(names, JPEGS, strict=False):
        (store.folder / name).write_bytes(data)
    store.upload()
    local = at.Files([store.folder / name for name in names])
    remote = at.Files([f"{store.url}/{name}" for name in names], **store.options)
    assert not store.web.requests
    for convert in (None, RECIPE):
        assert epoch(cpu, pickle.loads(pickle.dumps(remote)), convert=convert) == epoch(
            cpu, local, convert=convert
        )


def test_an_image_folder(cpu, bucket):
    names = [
        "a/2.jpg",
        "a/10.JPG",
        "a/b/1.jpg",
        "a/z.jpg",
        "a-b/1.jpg",
        "a-b/bare",
        "c/d-e/1.jpg",
        "c/d/e/1.jpg",
    ]
    passed_over = ["a/.1.jpg", "__MACOSX/a/1.jpg", ".cache/1.jpg", "loose.jpg", "c/notes.txt"]
    for name, data in [*zip(names + passed_over, JPEGS, strict=False), ("c/LICENSE", b"text")]:
        (bucket.folder / "train" / name).parent.mkdir(parents=True, exist_ok=True)
        (bucket.folder / "train" / name).write_bytes(data)
    bucket.upload()
    local, remote = (
        at.ImageFolder(bucket.folder / "train"),
        at.ImageFolder("s3://models/train", **bucket.options),
    )
    assert remote.classes == local.classes == ["a", "a-b", "c"] and len(remote["image"]) == len(names)
    assert epoch(cpu, remote) == epoch(cpu, local)
    with pytest.raises(FileNotFoundError, match="no subfolder of s3://models/other"):
        at.ImageFolder("s3://models/other", **bucket.options)
    with pytest.raises(ValueError, match="cannot list"):
        at.ImageFolder(f"{bucket.web.url}/models/train")


@pytest.mark.parametrize("options", [{}, {"shuffle": False, "convert": at.Convert("int64")}])
def test_tokens(cpu, store, options):
    ids = np.arange(70_000, 70_300, dtype="<i4")
    np.save(store.folder / "0.npy", ids.astype(">i4"))
    np.save(store.folder / "1.npy", ids[:5])
    ids.tofile(store.folder / "2.bin")
    index = struct.pack("<9sQBQQiqq", b"MMIDIDX\0\0", 1, 4, 1, 1, len(ids), 0, 0)
    (store.folder / "2.idx").write_bytes(index)
    store.upload()
    names = "{0.npy,1.npy,2.bin}"
    remote = pickle.loads(pickle.dumps(at.Tokens(f"{store.url}/{names}", 33, stride=32, **store.options)))
    assert epoch(cpu, remote, **options) == epoch(
        cpu, at.Tokens(store.folder / names, 33, stride=32), **options
    )


def test_npy_columns(cpu, store):
    arrays = {
        "wide": np.arange(2200.0).reshape(11, 2, 100),
        "label": np.arange(11),
        "fortran": np.asfortranarray(np.arange(2200).reshape(11, 200)),
        "text": np.array([str(number) * 40 for number in range(11)]),
    }
    for name, array in arrays.items():
        np.save(store.folder / f"{name}-0.npy", array[:4].copy("K"))
        np.save(store.folder / f"{name}-1.npy", array[4:].copy("K"))
    store.upload()
    remote = {name: [f"{store.url}/{name}-{shard}.npy" for shard in range(2)] for name in arrays}
    assert epoch(cpu, remote, **store.options) == epoch(cpu, arrays)
    assert epoch(cpu, f"{store.url}/wide-{{0..1}}.npy", **store.options) == epoch(cpu, arrays["wide"])
    with pytest.raises(ValueError, match="label-0.npy has samples of shape"):
        epoch(cpu, {"mixed": [remote["wide"][0], remote["label"][0]]}, **store.options)
    with pytest.raises(ValueError, match="the source has none"):
        epoch(cpu, arrays, **store.options)


@pytest.mark.torch
def test_the_stand_in_for_pytorch_s_loader(tars):
    import aiotensor.torch

    dataset = aiotensor.torch.ColumnDataset({"jpg": shards_in(tars)["jpg"]})
    loader = aiotensor.torch.DataLoader(dataset, 5, num_workers=2)
    assert [data for batch in loader for data in batch["jpg"]] == JPEGS


# What is fetched


def test_only_the_rows_are_fetched_and_neighbours_together(cpu, store):
    np.arange(64_000, dtype="u2").tofile(store.folder / "ids.bin")
    store.upload()
    windows = at.Tokens(f"{store.url}/ids.bin", 1000, cache_limit=0, **store.options)
    store.sent()
    epoch(cpu, windows)
    assert store.sent() == 128_000
    epoch(cpu, windows, shuffle=False)
    assert len(store.web.requests) == 13 and store.sent() == 128_000


def test_rows_of_many_batches_are_on_their_way_at_once(cpu, bucket):
    bucket.web.files = {f"/models/{number:02}": b"%d" % number for number in range(40)}
    files, together = at.Files("s3://models/*", **bucket.options), threading.Barrier(40, timeout=30)

    def hold(request):
        together.wait()

    bucket.web.before = hold
    assert [data for batch in epoch(cpu, files, shuffle=False) for data in batch] == list(
        bucket.web.files.values()
    )


def test_a_second_run_fetches_neither_the_index_nor_the_rows(cpu, tars):
    expected = epoch(cpu, images_of(shards_in(tars)))
    tars.sent()
    assert epoch(cpu, images_of(shards_in(tars))) == expected
    assert tars.sent() == 3 * 512


def test_a_limit_below_one_shard_keeps_what_fits(cpu, tars, tmp_path):
    source = images_of(shards_in(tars, cache_dir=tmp_path / "cache", cache_limit="60KB"))
    tars.sent()
    expected, used = epoch(cpu, source), sum(map(len, JPEGS))
    assert used <= tars.sent() <= 1.1 * used
    assert epoch(cpu, source) == expected
    assert used - 60_000 <= tars.sent() <= used - 20_000
    assert sum(path.stat().st_size for path in (tmp_path / "cache").glob("*/rows/*")) <= 60_000


def test_a_cache_that_cannot_be_written_does_not_end_the_run(cpu, store, tmp_path, logged):
    store.web.files["/models/a"] = b"data"
    (tmp_path / "file").touch()
    assert epoch(cpu, at.Files([f"{store.url}/a"], cache_dir=tmp_path / "file", **store.options)) == [
        [b"data"]
    ]
    assert "no more rows are kept" in logged.pop().getMessage()


# Objects that are replaced


@pytest.mark.parametrize("when", ["between epochs", "within one"])
def test_a_shard_that_is_replaced_is_an_error_that_is_not_skipped(cpu, tars, when):
    loader = loader_of(
        cpu, images_of(shards_in(tars, cache_limit=0)), on_error=pytest.fail, concurrency=0, prefetch=0
    )
    batches = iter(loader)
    next(batches) if when == "within one" else list(batches)
    write_shards(tars.folder, written=1)
    tars.upload()
    with pytest.raises(at.FormatError, match=r"train-00\d.tar changed while it was read"):
        list(batches if when == "within one" else loader)


def test_cached_rows_keep_their_version_and_a_new_column_has_the_new_one(cpu, store):
    def rows(column):
        return epoch(cpu, column, shuffle=False)[0]

    def columns(**options):
        files = at.Files([f"{store.url}/a.bin", f"{store.url}/b.bin"], **store.options, **options)
        return files, at.Tokens(f"{store.url}/a.bin", 1, **store.options, **options)

    store.web.files = {"/models/a.bin": b"\1\0", "/models/b.bin": b"b" * 1000}
    old, uncached = columns(), columns(cache_limit=0)
    assert list(map(rows, old)) == list(map(rows, uncached)) == [[b"\1\0", b"b" * 1000], ("uint16", [[1]])]
    store.web.files["/models/a.bin"] = b"\2\0"
    assert list(map(rows, old)) == [[b"\1\0", b"b" * 1000], ("uint16", [[1]])]
    for column in uncached:
        with pytest.raises(at.FormatError, match="a.bin changed"):
            rows(column)
    store.sent()
    assert list(map(rows, columns())) == [[b"\2\0", b"b" * 1000], ("uint16", [[2]])]
    assert store.sent() < 500


# Failures


@pytest.mark.parametrize(("status", "error"), [(503, OSError), (403, PermissionError)])
def test_a_store_s_failure_is_not_a_bad_sample(cpu, tars, status, error):
    query = "?signature=dummy" * tars.url.startswith("http")
    sources = shards_in(tars)["jpg"], at.Files([f"{tars.url}/train-000.tar{query}"], **tars.options)
    tars.web.before = lambda request: status
    for source in sources:
        with pytest.raises(error, match=str(status)) as caught:
            epoch(cpu, source, on_error=pytest.fail)
        assert_tells_no_secret(caught.value, f"{tars.url}/train-00")


def test_closing_does_not_wait_for_a_store_that_has_stalled(cpu, bucket):
    bucket.web.files = {f"/models/{number:02}": b"data" for number in range(10)}
    loader = loader_of(cpu, at.Files("s3://models/*", **bucket.options), shuffle=False)
    released, stalled = threading.Event(), threading.Semaphore(0)

    def stall(request):
        if request.path >= "/models/05":
            stalled.release()
            released.wait()

    bucket.web.before = stall
    try:
        batches = iter(loader)
        assert next(batches) == [b"data"] * 5 and stalled.acquire(timeout=30)
        loader.close()
    finally:
        released.set()


def test_a_file_that_is_missing_or_damaged_is_a_bad_sample(cpu, web):
    web.files = {"/0.jpg": JPEGS[0], "/2.jpg": b"not a picture"}
    files, skipped = at.Files(web.url + "/{0..2}.jpg?signature=dummy"), []
    [(_, images)] = epoch(cpu, files, shuffle=False, convert=RECIPE, on_error=skipped.append)
    assert len(images) == 1 and list(map(type, skipped)) == [FileNotFoundError, at.FormatError]
    for number, error in enumerate(skipped, 1):
        assert_tells_no_secret(error, f"{web.url}/{number}.jpg")
    assert "dummy" not in repr(files)


def test_what_cannot_be_read_by_ranges_is_refused_at_once(store):
    store.web.files = {"/models/empty.tar": b"", "/models/a.tar": gzip.compress(os.urandom(9000))}
    for name, error, message in [
        ("empty.tar", at.FormatError, "empty.tar is empty"),
        ("a.tar", at.FormatError, "gzip -d"),
        ("folder", FileNotFoundError, "if that is a folder"),
    ]:
        with pytest.raises(error, match=message):
            at.TarShards(f"{store.url}/{name}", **store.options)
    assert store.sent() < 2000
    for lacking in ("sends_strong_tags", "takes_ranges"):
        store.web.sends_strong_tags = True
        setattr(store.web, lacking, False)
        with pytest.raises(ValueError, match="no ranges or gives no strong ETag.*Download"):
            at.Tokens(f"{store.url}/a.tar", 1, **store.options)


# Indexes


def test_a_saved_index_serves_urls_and_paths_and_some_of_the_shards(cpu, tars, tmp_path):
    local = at.TarShards(tars.folder / "*.tar")
    local.save_index(tars.folder / "of-paths")
    shards_in(tars, cache_dir=tmp_path / "other").save_index(tars.folder / "of-urls")
    tars.upload()
    for name in ("of-paths", "of-urls"):
        tars.sent()
        remote = shards_in(tars, index=f"{tars.url}/{name}")
        assert tars.sent() == 3 * 512 + (tars.folder / name).stat().st_size
        assert epoch(cpu, remote) == epoch(cpu, local)
        last = tars.folder / "train-002.tar"
        assert epoch(cpu, at.TarShards(last, index=tars.folder / name)) == epoch(cpu, at.TarShards(last))


def test_an_index_that_does_not_fit_is_refused(cpu, tars, tmp_path):
    at.TarShards(tars.folder / "*.tar").save_index(tmp_path / "of-paths")
    at.TarShards(tars.folder / "train-000.tar").save_index(tmp_path / "of-one")
    shards_in(tars).save_index(tmp_path / "of-urls")
    (tmp_path / "cut").write_bytes((tmp_path / "of-urls").read_bytes()[:-100])
    write_shards(tars.folder, lambda number: str(number + 1), written=1)
    tars.upload()
    for name, cause in [
        ("of-one", "does not have .*train-001.tar"),
        ("of-urls", "train-000.tar has changed since"),
        ("of-paths", "is not the shard that the index was made from"),
        ("cut", "is damaged"),
    ]:
        with pytest.raises(at.FormatError, match=f"{cause}.*save_index"):
            epoch(cpu, images_of(shards_in(tars, index=tmp_path / name)), on_error=pytest.fail)


def test_labels_that_were_corrected_after_the_index_was_saved_are_refused(cpu, tars, tmp_path):
    at.TarShards(tars.folder / "*.tar").save_index(index := tmp_path / "index")
    write_shards(tars.folder, lambda number: "6" if number == 5 else str(number))  # with the same headers
    tars.upload()
    shards_in(tars, index=index).save_index(passed_on := tmp_path / "passed-on")
    local = at.TarShards(tars.folder / "*.tar", index=index)
    for shards in (local, shards_in(tars, index=index), shards_in(tars, index=passed_on)):
        with pytest.raises(at.FormatError, match="5.cls in .*train-000.tar has changed since.*save_index"):
            epoch(cpu, shards["cls"], convert=at.Convert("int32"), on_error=pytest.fail)


def test_a_large_local_shard_is_scanned_once_for_each_version(cpu, tmp_path, monkeypatch):
    scanned, scan = [], tar_scans.index_tar
    monkeypatch.setattr(tar_scans, "_LEAST_CACHED_BYTES", 0)
    monkeypatch.setattr(tar_scans, "index_tar", lambda *arguments: scanned.append(1) or scan(*arguments))

    def first_label(**options):
        return epoch(cpu, at.TarShards(tmp_path / "train-000.tar", **options)["cls"], shuffle=False)[0][1][0]

    write_shards(tmp_path)
    assert (first_label(), first_label(), len(scanned)) == (0, 0, 1)
    (tmp_path / "new").mkdir()
    write_shards(tmp_path / "new", lambda number: "7")
    os.replace(tmp_path / "new/train-000.tar", tmp_path / "train-000.tar")
    assert first_label() == first_label(cache_dir=tmp_path / "train-001.tar") == 7


# A real S3 server


@pytest.mark.slowest
@pytest.mark.torch
def test_training_from_shards_in_s3_resumes_without_reading_what_it_has_passed(s3, tmp_path, monkeypatch):
    import torch
    from obstore.store import from_url

    from aiotensor.stores.remote import Url

    write_shards(tmp_path, lambda number: str(number % 4))
    prefix = f"s3://{servers.BUCKET}/{os.urandom(4).hex()}"
    for path in tmp_path.glob("*.tar"):
        from_url(prefix, client_options={"allow_http": True}, **s3).put(path.name, path)
    at.TarShards(f"{prefix}/*.tar", storage_options=s3).save_index(f"{prefix}/index")
    shutil.rmtree(os.environ["XDG_CACHE_HOME"])
    fetched, read = [], Url.read
    monkeypatch.setattr(Url, "read", lambda *arguments: fetched.append(data := read(*arguments)) or data)

    def train(paths, resume=False, stop=None, **options):
        torch.manual_seed(int(resume))
        model = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(3 * 16 * 16, 4))
        optimizer, keys = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9), []
        with at.Runtime("cpu") as rt:
            shards = at.TarShards(paths, **options)
            source = images_of(shards) | {"key": shards["__key__"]}
            loader = at.DataLoader(rt, source, 4, shuffle=True, convert={"image": RECIPE}, framework="torch")
            run = {"model": model, "optimizer": optimizer, "loader": loader}
            if resume:
                at.load_blocking(rt, tmp_path / "run.safetensors", into=run)
            for step, batch in enumerate(loader, 1):
                optimizer.zero_grad()
                torch.nn.functional.cross_entropy(model(batch["image"]), batch["label"]).backward()
                optimizer.step()
                keys += batch["key"]
                if step == stop:
                    at.save(tmp_path / "run.safetensors", run).wait()
                    break
        return model[1].weight.tolist(), keys

    shards = prefix + "/train-{000..002}.tar"
    options = {"storage_options": s3, "index": f"{prefix}/index", "cache_limit": 0}
    expected, order = train(tmp_path / "*.tar")
    assert train(shards, **options) == (expected, order)
    train(tmp_path / "*.tar", stop=4)
    fetched.clear()
    assert train(shards, resume=True, **options) == (expected, order[16:])
    assert sorted(map(bytes, fetched)) == sorted(JPEGS[int(key)] for key in order[16:])
    train(shards, stop=2, **options)
    assert train(shards, resume=True, **options) == (expected, order[8:])
