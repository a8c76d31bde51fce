"""URLs give the right data, or an error that names the URL without its secrets."""

import asyncio
import datetime
import io
import os
import sys
import threading
import types

import numpy as np
import pytest

import aiotensor as at
from aiotensor.files import transfer
from aiotensor.stores import remote

from . import servers
from .arrays import numbers, plain
from .servers import RETRIES, assert_tells_no_secret

stores = pytest.importorskip("obstore.store")

TREE = {"w": numbers(200, 100), "rest": [numbers(5000, dtype="i2"), 7]}


@pytest.fixture(autouse=True)
def small_requests(monkeypatch):
    monkeypatch.setattr(transfer, "_REQUEST_BYTES", 2048)
    monkeypatch.setattr(remote, "_READ_AHEAD", 1024)
    yield
    for thread in threading.enumerate():
        if thread.name.startswith("aiotensor load"):
            thread.join()


@pytest.fixture
def web():
    with servers.WebServer() as server:
        yield server


@pytest.fixture(params=["http", "s3"])
def served(request, web):
    """A checkpoint on the web server: its URL with secrets, the options, and its name in messages."""
    web.files["/models/a.safetensors"] = asyncio.run(at.dumps(TREE))
    if request.param == "s3":
        url = "s3://models/a.safetensors"
        return url, servers.s3_options(web.server_port, **RETRIES), url
    name = f"{web.url}/models/a.safetensors"
    return name.replace("//", "//me:dummy-password@") + "?signature=dummy%2Fsignature", RETRIES, name


async def test_ranges_are_read_in_parallel_and_only_so_many(rt, web, served):
    url, options, _ = served
    all_arrived, released = threading.Barrier(remote.MOST_REQUESTS + 1, timeout=30), threading.Event()

    def hold(request):
        if request.range[0] and not released.is_set():
            all_arrived.wait()
            released.wait(30)

    web.before = hold
    load = asyncio.create_task(at.load(rt, url, storage_options=options, on_device=True))
    await asyncio.to_thread(all_arrived.wait)
    assert len(web.requests) == 1 + remote.MOST_REQUESTS
    released.set()
    assert plain(await load) == plain(TREE)
    assert {path.partition("?")[2] for path, _ in web.requests} == {url.partition("?")[2]}


async def test_only_what_is_asked_for_is_downloaded(rt, web, served):
    url, options, _ = served
    assert (await at.describe(url, storage_options=options))["w"].shape == (200, 100)
    assert await at.load_metadata(url, storage_options=options) == {}
    assert len(web.requests) == 2
    into = {"w": np.zeros((50, 20)).T}
    await at.load(rt, url, names=["w"], slices={"w": np.s_[100:120, ::2]}, into=into, storage_options=options)
    np.testing.assert_array_equal(into["w"], TREE["w"][100:120, ::2])
    assert sum(last + 1 - first for _, (first, last) in web.requests[3:]) <= 20 * 400


@pytest.mark.parametrize("new", [TREE | {"rest": [numbers(5000, dtype="i2", seed=1), 7]}, numbers(300)])
async def test_an_object_that_changes_in_mid_load_is_an_error(rt, web, served, new):
    url, options, name = served
    data = await at.dumps(new)
    web.before = lambda request: web.files.update({"/models/a.safetensors": data} if request.range[0] else {})
    with pytest.raises(at.FormatError, match="changed while it was read") as caught:
        await at.load(rt, url, storage_options=options)
    assert_tells_no_secret(caught.value, name)


@pytest.mark.parametrize("lacking", ["takes_ranges", "sends_tags", "sends_strong_tags"])
async def test_a_server_without_ranges_or_tags_is_read_in_one_request(rt, web, served, lacking):
    url, options, _ = served
    setattr(web, lacking, False)
    assert plain(await at.load(rt, url, storage_options=options)) == plain(TREE)
    assert [wanted for _, wanted in web.requests] == [(0, 1023), None]


@pytest.mark.parametrize("fault", [503, "cut"])
async def test_a_passing_fault_is_retried(rt, web, served, fault):
    url, options, _ = served
    web.before = lambda request: fault if len(web.requests) in (1, 5) else None
    assert plain(await at.load(rt, url, storage_options=options)) == plain(TREE)


@pytest.mark.parametrize("when", ["at once", "in mid-load", "without ranges"])
@pytest.mark.parametrize(
    ("fault", "error"), [(403, PermissionError), (404, FileNotFoundError), (503, OSError), ("cut", OSError)]
)
async def test_a_lasting_fault_names_the_url_without_its_secrets(rt, web, served, fault, error, when):
    url, options, name = served
    web.takes_ranges = when != "without ranges"
    web.before = lambda request: fault if when == "at once" or len(web.requests) > 1 else None
    with pytest.raises(error, match=None if fault == "cut" else str(fault)) as caught:
        await at.load(rt, url, storage_options=options)
    assert_tells_no_secret(caught.value, name)


async def test_cancelling_does_not_wait_for_a_server_that_has_stalled(rt, web, served):
    url, options, _ = served
    arrived, released = threading.Event(), threading.Event()

    def stall(request):
        if request.range[0]:
            arrived.set()
            released.wait(30)

    web.before = stall
    into = {"w": np.zeros((200, 100))}
    load = asyncio.create_task(at.load(rt, url, into=into, names=["w"], storage_options=options))
    await asyncio.to_thread(arrived.wait)
    load.cancel()
    with pytest.raises(asyncio.CancelledError):
        await load
    released.set()
    await rt.synchronize()
    assert not into["w"].any() and rt.stats().host.in_use == 0


async def test_numpys_formats_and_folders_on_a_web_server(rt, web, tmp_path):
    arrays = {"a": numbers(50, 40).T, "b": numbers(3000, dtype=">i4")}
    for name, write in (("stored.npz", np.savez), ("deflated.npz", np.savez_compressed)):
        write(file := io.BytesIO(), **arrays)
        web.files[f"/{name}"] = file.getvalue()
        assert plain(await at.load(rt, f"{web.url}/{name}")) == plain(
            arrays | {"b": numbers(3000, dtype="i4")}
        )
    np.save(file := io.BytesIO(), arrays["a"])
    web.files |= {"/a.npy": file.getvalue(), "/empty.npy": b""}
    assert plain(await at.load(rt, f"{web.url}/a.npy", slices={"": np.s_[3:, 5:]})) == plain(
        arrays["a"][3:, 5:]
    )
    with pytest.raises(at.FormatError, match="empty.npy is not a .npy file: it is empty"):
        await at.load(rt, f"{web.url}/empty.npy")

    await at.save(tmp_path, TREE, max_shard_size=1000)
    web.files |= {f"/my run/{path.name}": path.read_bytes() for path in tmp_path.iterdir()}
    for web.takes_ranges in (True, False):
        for ending in ("", "/", "/model.safetensors.index.json"):
            assert plain(await at.load(rt, f"{web.url}/my%20run{ending}?token=1")) == plain(TREE)


async def test_an_upload_that_is_refused_names_the_url_without_its_secrets(rt, web):
    options = servers.s3_options(web.server_port, **RETRIES)
    with pytest.raises(PermissionError, match="403") as caught:
        await at.save("s3://models/a.safetensors", TREE, rt=rt, storage_options=options)
    assert_tells_no_secret(caught.value, "s3://models/a.safetensors")


async def test_wrong_urls_and_options(rt, web, monkeypatch):
    with pytest.raises(ValueError, match="can only be read"):
        at.save(f"{web.url}/a.safetensors", TREE)
    with pytest.raises(ValueError, match="must be one of s3, .* got ftp://127.0.0.1/a.npy$"):
        await at.load(rt, "ftp://me:dummy@127.0.0.1/a.npy")
    for url in (
        "s3://key:dummy/x@models/a.npy",
        "s3://models/a.npy?sig=dummy",
        "http://me:dummy/x@127.0.0.1/a",
    ):
        with pytest.raises(ValueError, match="storage_options|percent-encode") as caught:
            await at.load(rt, url, storage_options=servers.s3_options(web.server_port))
        assert_tells_no_secret(caught.value, "load: the URL")
    with pytest.raises(ValueError, match="storage_options: .*'regoin'") as caught:
        at.save(
            "s3://models/a.npy", numbers(1), storage_options=servers.s3_options(web.server_port, regoin="x")
        )
    assert_tells_no_secret(caught.value, "s3://models/a.npy")

    def find_spec(name, *rest):
        if name == "obstore":
            raise ModuleNotFoundError(name=name)

    for name in ("obstore", "obstore.store"):
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setattr(sys, "meta_path", [types.SimpleNamespace(find_spec=find_spec), *sys.meta_path])
    with pytest.raises(ModuleNotFoundError, match=r"aiotensor\[remote\]"):
        await at.load(rt, "s3://models/a.npy", storage_options=servers.s3_options(web.server_port))
    assert not web.requests


# A real S3 server


@pytest.fixture(scope="module")
def s3(tmp_path_factory):
    with servers.s3_server(tmp_path_factory.mktemp("s3")) as port:
        yield servers.s3_options(port)


@pytest.fixture
def prefix():
    return os.urandom(4).hex()


@pytest.mark.slow
async def test_saving_to_s3_and_loading_back(rt, s3, prefix, monkeypatch):
    monkeypatch.setattr(transfer, "_REQUEST_BYTES", 1 << 20)
    url, gate = f"s3://models/{prefix}/run #1.safetensors", rt.event()
    tree = {"large": np.arange(1_200_000), "tensor": rt.full(5, 1, on_device=True), "step": 1}  # two parts
    expected = plain(tree)
    overtaken = at.save(url, TREE, rt=rt, storage_options=s3, after=gate)
    saved = at.save(url, tree, storage_options=s3)
    tree["large"][:] = 0
    tree["tensor"].fill(0)
    await saved
    gate.set_result()
    await overtaken
    assert plain(await at.load(rt, url, storage_options=s3)) == expected

    folder = f"s3://models/{prefix}/sharded"
    for tree in ([numbers(300, seed=seed) for seed in range(5)], TREE):
        await at.save(folder, tree, max_shard_size=1000, rt=rt, storage_options=s3)
        assert plain(await at.load(rt, folder, storage_options=s3)) == plain(tree)
    store = stores.from_url(folder, client_options={"allow_http": True}, **s3)
    assert len(store.list().collect()) == 3


@pytest.mark.slow
async def test_what_s3_refuses(rt, s3, prefix):
    url = f"s3://models/{prefix}/a.safetensors"
    with pytest.raises(FileNotFoundError, match=url):
        await at.load(rt, url, storage_options=s3)
    await at.save(url, TREE, storage_options=s3)
    wrong = s3 | {"secret_access_key": "dummy-wrong"}
    for attempt in (at.load(rt, url, storage_options=wrong), at.save(url, 1, storage_options=wrong)):
        with pytest.raises(PermissionError, match="SignatureDoesNotMatch") as caught:
            await attempt
        assert_tells_no_secret(caught.value, url)

    def replace(done, total):
        if not done:
            at.save(url, TREE | {"w": TREE["w"] + 1}, storage_options=s3).wait()

    with pytest.raises(at.FormatError, match="changed while it was read"):
        await at.load(rt, url, storage_options=s3, progress=replace)


@pytest.mark.slow
def test_closing_finishes_an_upload_and_a_presigned_url_reads_it(device, s3, prefix):
    import obstore

    with at.Runtime(device) as rt:
        at.save(f"s3://models/{prefix}.npy", rt.tensor(TREE["w"], on_device=True), storage_options=s3)
    store = stores.from_url("s3://models", client_options={"allow_http": True}, **s3)
    url = obstore.sign(store, "GET", f"{prefix}.npy", datetime.timedelta(minutes=5))
    assert url.startswith(s3["endpoint"])
    with at.Runtime("cpu") as rt:
        assert plain(at.load_blocking(rt, url)) == plain(TREE["w"])
