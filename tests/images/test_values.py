"""Images as Python's values: in `rt.stack`, and in a dataset's samples."""

import io
import threading

import numpy as np
import pytest
from PIL import Image

import aiotensor as at
from aiotensor.batches.conversions.images import pillow
from aiotensor.system_limits import usable_cores
from tests.images.pictures import RAW, centre, difference, encode, loaded, noise, opened, resized, stacked

JPEG = encode(noise(40, 50))
PIXELS = np.asarray(opened(JPEG))
PNG = encode(PIXELS, "PNG")
CONVERSION = at.Image(16, resize=20, **RAW)
EXPECTED = centre(resized(opened(JPEG), 20), 16, 16)


def every_form(folder):
    (folder / "a.jpg").write_bytes(JPEG)
    (folder / "a.png").write_bytes(PNG)
    unloaded = Image.open(io.BytesIO(PNG))
    return [
        *(JPEG, PNG, bytearray(JPEG), memoryview(PNG), np.frombuffer(JPEG, np.uint8)),
        *(PIXELS, memoryview(PIXELS), opened(JPEG), unloaded, unloaded),
        *(folder / "a.jpg", folder / "a.png", {"bytes": JPEG, "path": "elsewhere.jpg"}),
    ]


@pytest.mark.parametrize("on_device", [False, True])
async def test_a_stack_takes_every_form_of_image(rt, tmp_path, on_device):
    tensors = [rt.tensor(PIXELS), rt.tensor(PIXELS, on_device=True), rt.tensor(np.frombuffer(PNG, np.uint8))]
    samples = [*every_form(tmp_path), *tensors]
    got = await rt.stack(samples, convert=CONVERSION, on_device=on_device).numpy()
    assert difference(got, np.stack([EXPECTED] * len(samples))) <= 2


def test_a_stack_takes_another_runtimes_tensor(rt, make_runtime):
    tensor = make_runtime().tensor(PIXELS, on_device=True)
    assert difference(stacked(rt, [tensor], CONVERSION)[0], EXPECTED) <= 2


def test_a_dataset_may_give_every_form_of_image(cpu, tmp_path):
    samples = [
        *every_form(tmp_path),
        str(tmp_path / "a.jpg"),
        {"bytes": None, "path": str(tmp_path / "a.png")},
    ]
    dataset = [{"image": sample, "number": number} for number, sample in enumerate(samples)]
    for batch_size in (1, len(samples)):
        loader = at.DataLoader(cpu, dataset, batch_size, convert={"image": CONVERSION}, framework="numpy")
        got = np.concatenate([batch["image"] for batch in loader])
        assert difference(got, np.stack([EXPECTED] * len(samples))) <= 2


@pytest.mark.torch
@pytest.mark.slow
def test_pytorchs_tensors_are_images_too(cpu):
    torch = pytest.importorskip("torch")
    samples = [torch.tensor(PIXELS), torch.tensor(list(JPEG), dtype=torch.uint8)]
    assert difference(stacked(cpu, samples, CONVERSION), np.stack([EXPECTED] * 2)) <= 2
    assert difference(loaded(cpu, samples, CONVERSION), np.stack([EXPECTED] * 2)) <= 2


def test_a_table_may_hold_encoded_images_or_their_paths(cpu, tmp_path):
    pa = pytest.importorskip("pyarrow")
    (tmp_path / "a.jpg").write_bytes(JPEG)
    path = str(tmp_path / "a.jpg")
    structs = [{"bytes": PNG, "path": "a.png"}, {"bytes": None, "path": path}]
    for column in ([JPEG, PNG], structs):
        got = loaded(cpu, at.Table(pa.table({"image": column})), CONVERSION)
        assert difference(got, np.stack([EXPECTED] * 2)) <= 2


def test_an_error_names_the_path_that_came_with_the_bytes(cpu):
    with pytest.raises(at.FormatError, match="b.jpg is empty"):
        loaded(cpu, [{"bytes": b"", "path": "b.jpg"}], CONVERSION)


@pytest.fixture
def held_pillow(monkeypatch):
    """Pillow decodes nothing until this event is set. Its `reached` is set when a decode waits."""
    release, decode = threading.Event(), pillow.decode
    release.reached = threading.Event()

    def held(*arguments):
        release.reached.set()
        return release.wait(30) and decode(*arguments)

    monkeypatch.setattr(pillow, "decode", held)
    yield release
    release.set()


async def test_a_stack_does_not_wait_for_pillow(rt, held_pillow):
    slow = rt.stack([JPEG, PNG], convert=CONVERSION)
    quick = await rt.stack([JPEG], convert=CONVERSION).numpy()
    values = slow.numpy()
    assert not values.done()
    held_pillow.set()
    assert np.array_equal(await values, np.concatenate([quick, quick]))


def test_closing_the_runtime_does_not_wait_for_pillow(held_pillow):
    with at.Runtime("cpu") as rt:
        values = rt.stack([PNG], convert=CONVERSION).numpy()
        assert held_pillow.reached.wait(30)
    held_pillow.set()
    with pytest.raises((at.ClosedError, at.DependencyError)):
        values.wait()


def test_many_stacks_at_once_decode_only_an_image_for_each_core(cpu, monkeypatch):
    decoding, most, release, decode = [], [], threading.Event(), pillow.decode

    def counted(*arguments):
        decoding.append(1)
        most.append(len(decoding))
        release.wait(30)
        decoding.pop()
        return decode(*arguments)

    monkeypatch.setattr(pillow, "decode", counted)
    batches = [cpu.stack([PNG], convert=CONVERSION) for _ in range(40)]
    release.set()
    for batch in batches:
        batch.wait()
    assert len(most) == 40 and max(most) <= min(usable_cores(), 16)


async def test_a_stack_reads_buffers_at_the_call_and_tensors_in_their_turn(rt):
    gate, encoded, pixels = rt.event(), bytearray(PNG), PIXELS.transpose(1, 0, 2).copy()
    tensor = rt.zeros(PIXELS.shape, "uint8")
    tensor.copy_from(PIXELS, after=gate)
    batch = rt.stack([encoded, pixels.transpose(1, 0, 2), tensor], convert=CONVERSION, after=iter([gate]))
    tensor.fill(0)
    encoded[:], pixels[:] = bytes(len(PNG)), 0
    gate.set_result(None)
    assert difference(await batch.numpy(), np.stack([EXPECTED] * 3)) <= 2


async def test_a_failed_gate_fails_the_stack(rt):
    gate = rt.event()
    batch = rt.stack([PNG], convert=CONVERSION, after=gate)
    gate.set_exception(KeyError("no image came"))
    with pytest.raises(at.DependencyError, match="no image came"):
        await batch


@pytest.mark.parametrize(
    ("sample", "error", "message"),
    [
        ("photo.jpg", TypeError, "position 1 is text.*pathlib.Path"),
        ({"path": "photo.jpg"}, TypeError, "position 1 is text"),
        (3, TypeError, "position 1 is of type int"),
        (None, at.FormatError, "position 1 is missing"),
        (PIXELS / 255, TypeError, "position 1 has dtype float64"),
        (PIXELS.transpose(2, 0, 1), ValueError, "position 1 has shape.*channels last"),
    ],
)
def test_what_is_no_image_is_refused_at_the_call(cpu, sample, error, message):
    with pytest.raises(error, match=message):
        cpu.stack([JPEG, sample], convert=CONVERSION)


def test_a_missing_file_fails_the_stack(cpu, tmp_path):
    with pytest.raises(at.FormatError, match="position 1 cannot be read.*gone.jpg"):
        stacked(cpu, [JPEG, tmp_path / "gone.jpg"], CONVERSION)


def test_a_sample_larger_than_the_staging_buffer_reaches_the_device(rt):
    batch = rt.stack([np.full((3, 3, 3), 255, np.uint8)] * 2, convert=at.Image(1000), on_device=True)
    assert (batch.numpy().wait() == 1).all()
