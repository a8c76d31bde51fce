"""Checkpoints of DTensors: saved by all the ranks, and loaded on any number of them."""

import contextlib
import datetime
import os
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.distributed import checkpoint, fsdp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor, parallel

import aiotensor as at

from . import ranks
from .arrays import plain

pytestmark = pytest.mark.slow
needs_fsdp2 = pytest.mark.skipif(not hasattr(fsdp, "fully_shard"), reason="FSDP2 is public from PyTorch 2.6")


def data_mesh():
    return init_device_mesh("cpu", (dist.get_world_size(),), mesh_dim_names=("data",))


VALUES = torch.arange(42.0).reshape(7, 6)


def exchange_with_pytorch(folder):
    mesh = data_mesh()
    tree = {"rows": distribute_tensor(VALUES, mesh, [Shard(0)]), "inner": {"count": torch.ones(1)}}
    tree |= {"columns": distribute_tensor(VALUES, mesh, [Shard(1)])}
    tree |= {"few": distribute_tensor(VALUES[:1], mesh, [Shard(0)])}
    checkpoint.save(
        tree, storage_writer=checkpoint.HuggingFaceStorageWriter(f"{folder}/theirs", save_distributed=True)
    )
    at.save(f"{folder}/ours", tree).wait()
    ours, theirs = (at.trees.map_leaves(tree, torch.Tensor, torch.zeros_like) for _ in range(2))
    checkpoint.load(ours, storage_reader=checkpoint.HuggingFaceStorageReader(f"{folder}/ours"))
    with at.Runtime("cpu") as rt:
        at.load_blocking(rt, f"{folder}/theirs", into=theirs)
    shards = [plain(at.trees.map_leaves(each, DTensor, DTensor.to_local)) for each in (tree, ours, theirs)]
    assert shards[0] == shards[1] == shards[2]


@pytest.mark.skipif(torch.__version__ < "2.9", reason="PyTorch writes sharded safetensors from 2.9")
def test_pytorch_reads_our_shards_and_we_read_its(tmp_path):
    ranks.launch((exchange_with_pytorch, 3, tmp_path))
    with at.Runtime("cpu") as rt:
        for key in (..., np.s_[2:6, ::4], np.s_[-1], np.s_[None, 1::3, ..., 3], np.s_[3, 4], np.s_[4:4]):
            loaded = at.load_blocking(rt, tmp_path / "theirs", slices={"rows": key, "columns": key})
            assert plain([loaded["rows"], loaded["columns"]]) == plain([np.asarray(VALUES.numpy()[key])] * 2)
        next((tmp_path / "theirs").glob("shard-00002-*")).unlink()
        with pytest.raises(at.FormatError, match="A rank's file is missing"):
            at.load_blocking(rt, tmp_path / "theirs")


def new_run(seed, mesh=None):
    """Its sizes give uneven shards, and empty ones for the last layer. Two layers are tied."""
    torch.manual_seed(seed)
    model = torch.nn.Sequential(
        *(torch.nn.Linear(*sizes) for sizes in [(5, 6), (6, 5), (5, 5), (5, 5), (5, 1)])
    )
    model[3].weight = model[2].weight
    model.register_buffer("scale", torch.full((2,), float(seed)))
    if mesh is not None and mesh.ndim == 2:
        styles = {"0": parallel.ColwiseParallel(), "1": parallel.RowwiseParallel()}
        parallel.parallelize_module(model, mesh["tensor"], styles)
    if mesh is not None:
        fsdp.fully_shard(model, mesh=mesh["data"])
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.1, foreach=False)
    return {
        "model": model,
        "optimizer": optimizer,
        "scheduler": torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.9),
    }


def train(run):
    run["model"](torch.arange(10.0).reshape(2, 5)).square().mean().backward()
    run["optimizer"].step()
    run["optimizer"].zero_grad()
    run["scheduler"].step()


def whole(run):
    states = {name: part.state_dict() for name, part in run.items()}
    return plain(at.trees.map_leaves(states, DTensor, lambda tensor: tensor.full_tensor()))


@contextlib.contextmanager
def rows_loader():
    options = {"rank": dist.get_rank(), "world_size": dist.get_world_size(), "framework": "numpy"}
    with (
        at.Runtime("cpu") as rt,
        at.DataLoader(
            rt, np.arange(24), 6 // options["world_size"], shuffle=True, seed=1, **options
        ) as loader,
    ):
        yield loader


def two_ranks_save(folder):
    rank, mesh = dist.get_rank(), data_mesh()
    first, second = new_run(1, mesh), new_run(2, mesh)
    train(first)
    own = {"rng": torch.Generator().manual_seed(rank).get_state(), "stream": {"at": 10 + rank, "of": 50}}
    with rows_loader() as loader:
        seen = [row for _, batch in zip(range(2), loader, strict=False) for row in batch.tolist()]
        saved = at.save(f"{folder}/run", first | own | {"step": 1, "loader": loader})
    Path(folder, f"rows-before-{rank}").write_text(" ".join(map(str, seen)))
    Path(folder, f"expected-{rank}").write_text(repr(whole(first)))  # collectives, beside the save
    train(first)
    with at.Runtime("cpu") as rt:
        loaded = at.load_blocking(rt, f"{folder}/run", into=second, framework="torch")
    assert saved.done() and plain({name: loaded[name] for name in own}) == plain(own)
    train(second)
    assert whole(second) == whole(first)


def assert_resumes(folder, run):
    with at.Runtime("cpu") as rt:
        with pytest.raises(ValueError, match=r"'rng', 'stream.at' .* the 2 ranks .*names=\['model', 'opt"):
            at.load_blocking(rt, f"{folder}/run", into=run)
        totals = []
        options = {"names": [*run, "step"], "progress": lambda done, total: totals.append(total)}
        assert at.load_blocking(rt, f"{folder}/run", into=run, **options)["step"] == 1
    assert repr(whole(run)) == Path(folder, "expected-0").read_text()
    tensors = [*run["model"].parameters(), run["model"].scale]
    tensors += [tensor for state in run["optimizer"].state.values() for tensor in state.values()]
    assert totals[0] == sum(getattr(tensor, "to_local", tensor.detach)().nbytes for tensor in tensors)


def three_ranks_resume(folder):
    assert_resumes(folder, run := new_run(3, data_mesh()))
    train(run)
    with rows_loader() as loader, at.Runtime("cpu") as rt:
        at.load_blocking(rt, f"{folder}/run", into={"loader": loader}, names=["loader"])
        seen = [row for batch in loader for row in batch.tolist()]
    Path(folder, f"rows-after-{dist.get_rank()}").write_text(" ".join(map(str, seen)))


def a_mesh_of_two_dimensions_resumes_and_saves(folder):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "tensor"))
    assert_resumes(folder, run := new_run(4, mesh))
    at.save(f"{folder}/again", run, max_shard_size=200).wait()

    values, stage = torch.arange(35.0).reshape(5, 7), mesh.get_coordinate()[0]
    layouts = [
        [Shard(0), Shard(1)],
        [Replicate(), Shard(1)],
        [Shard(1), Shard(1)],
        [Replicate(), Replicate()],
    ]
    tree = {str(n): distribute_tensor(values + n, mesh, layout) for n, layout in enumerate(layouts)}
    # A mesh of some of the ranks may hold a replica, or else another stage of a pipeline.
    tree["replica"] = distribute_tensor(values, mesh["tensor"], [Shard(0)])
    tree["stage"] = distribute_tensor(values + stage, mesh["tensor"], [Shard(0)])
    at.save(f"{folder}/layouts", tree).wait()
    into = {name: torch.zeros_like(tensor) for name, tensor in tree.items()}
    into |= {str(n): distribute_tensor(values * 0, mesh, layout) for n, layout in enumerate(layouts[::-1])}
    with at.Runtime("cpu") as rt:
        at.load_blocking(rt, f"{folder}/layouts", into=into)
    assert all(torch.equal(into[name].full_tensor(), tree[name].full_tensor()) for name in tree)
    with pytest.raises(ValueError, match=r"tree\[0\] has the placements.*redistribute"):
        at.save(f"{folder}/partial", [DTensor.from_local(values, mesh, [Partial(), Replicate()])])
    with pytest.raises(TypeError, match="is a DTensor.*folder"):
        at.save(f"{folder}/a.safetensors", tree)


@needs_fsdp2
def test_a_run_moves_between_meshes_and_into_one_process(tmp_path):
    jobs = [(two_ranks_save, 2), (three_ranks_resume, 3), (a_mesh_of_two_dimensions_resumes_and_saves, 4)]
    ranks.launch(*[(*job, tmp_path) for job in jobs])
    assert sorted(int(row) for file in tmp_path.glob("rows-*") for row in file.read_text().split()) == [
        *range(24)
    ]
    assert_resumes(tmp_path, new_run(5))
    with at.Runtime("cpu") as rt:
        at.load_blocking(rt, tmp_path / "again", into=(run := new_run(6)))
        assert repr(whole(run)) == (tmp_path / "expected-0").read_text()
        stored = at.run(at.describe(tmp_path / "layouts"))
        assert sorted(stored) == ["0", "1", "2", "3", "replica", "stage@0", "stage@2"]
        files = list((tmp_path / "layouts").glob("*.safetensors"))
        assert (
            sum(
                info.shape[0] * info.shape[1] for file in files for info in at.run(at.describe(file)).values()
            )
            == 7 * 35
        )
        files[-1].unlink()
        with pytest.raises(FileNotFoundError, match=files[-1].name):
            at.load_blocking(rt, tmp_path / "layouts", names=["0"])


def version(step, mesh):
    return {"w": DTensor.from_local(torch.full((2, 3), float(step)), mesh, [Shard(0)], run_check=False)}


@contextlib.contextmanager
def timeout_of(seconds):
    ranks.store.set_timeout(datetime.timedelta(seconds=seconds))
    yield
    ranks.store.set_timeout(datetime.timedelta(seconds=60))


def saves_fail_together(folder):
    rank, mesh = dist.get_rank(), data_mesh()

    def assert_holds(step):
        with at.Runtime("cpu") as rt:
            assert at.load_blocking(rt, folder, framework="numpy")["w"].tolist() == [[step] * 3] * 4
        assert len(os.listdir(folder)) == 3

    at.save(folder, version(1, mesh)).wait()
    with pytest.raises((ValueError, RuntimeError), match="must give the same folder"):
        at.save(f"{folder}-{rank}", version(2, mesh)).wait()
    with pytest.raises((TypeError, RuntimeError), match="no dtype for 'odd'"):
        at.save(folder, version(2, mesh) | ({"odd": np.zeros(1, "c16")} if rank else {})).wait()
    if rank == 0:  # the other never calls
        with timeout_of(0.3), pytest.raises(TimeoutError, match=r"from the ranks \[1\] in 0.3 s"):
            at.save(folder, version(3, mesh)).wait()
    dist.barrier()
    assert_holds(1)
    dist.barrier()
    at.save(folder, version(4, mesh)).wait()
    assert_holds(4)
    dist.barrier()

    if rank == 1:  # it dies with its file written, and not yet in place
        at.files.contents._FileOfCopies.flush = lambda file: os._exit(0)
    with timeout_of(2), pytest.raises(TimeoutError, match=r"from the ranks \[1\]"):
        at.save(folder, version(5, mesh)).wait()
    assert_holds(4)


def test_a_rank_that_fails_or_never_calls_leaves_the_old_checkpoint(tmp_path):
    ranks.launch((saves_fail_together, 2, tmp_path / "run"))
