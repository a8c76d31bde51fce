"""The loader under Lightning's Trainer, and under Accelerate on two ranks."""

import json
import os
import subprocess
import sys

import pytest
import torch
from torch.utils import data

import aiotensor as at
from aiotensor.torch import DataLoader
from tests.torch_loader import oracle

# Lightning advises on loggers, workers and accelerators, and its dependencies warn when they are imported.
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore")]


def fit(loader, folder, *, resume=None, save_every=None, seed=0, **options):
    """The indices of each batch, by epoch. Checkpoints go to `folder`, named by their step."""
    lightning = pytest.importorskip("lightning.pytorch")
    seen = {}

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.zeros(()))

        def training_step(self, batch, number):
            seen.setdefault(self.current_epoch, []).append(batch[0].tolist())
            return self.weight * torch.rand(())

        def validation_step(self, batch, number):
            pass

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    saver = lightning.callbacks.ModelCheckpoint(
        folder, "{step}", save_top_k=-1, every_n_train_steps=save_every
    )
    validation = DataLoader(oracle.tensors(), 8) if options.pop("validate", False) else None
    trainer = lightning.Trainer(
        accelerator="cpu",
        max_epochs=3,
        callbacks=saver,
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        **options,
    )
    torch.manual_seed(seed)
    trainer.fit(Model(), loader, validation, ckpt_path=resume and folder / f"step={resume}.ckpt")
    return seen


@pytest.mark.parametrize(
    ("dataset", "limit", "validate"),
    [
        (oracle.tensors, 4, False),
        (oracle.tensors, None, True),
        (oracle.OwnRandom, None, False),
        (oracle.OwnRandom, 4, True),
    ],
)
def test_lightning_resumes_in_the_middle_of_an_epoch_and_at_its_last_step(dataset, limit, validate, tmp_path):
    def run(folder, **options):
        workers = oracle.forking(0 if validate else 2)
        loader = DataLoader(dataset(), 4, shuffle=True, generator=oracle.seeded(), **workers)
        return fit(loader, tmp_path / folder, limit_train_batches=limit, validate=validate, **options)

    steps, whole = limit or 6, run("epochs")
    assert [len(epoch) for epoch in whole.values()] == [steps] * 3
    assert run("steps", save_every=2) == whole
    assert run("steps", resume=steps + 2, seed=1) == {1: whole[1][2:], 2: whole[2]}
    assert run("steps", resume=2 * steps, seed=1) == {2: whole[2]}


class Unsized(data.IterableDataset):
    def __iter__(self):
        worker = data.get_worker_info()
        return ((number,) for number in (range(worker.id, 12, worker.num_workers) if worker else range(12)))


@pytest.mark.parametrize("workers", [0, 2, None], ids=["no workers", "workers", "at.DataLoader"])
def test_lightning_resumes_a_stream_at_the_batch_that_it_had_read_ahead(workers, tmp_path):
    def run(**options):
        with at.Runtime("cpu") as rt:
            if workers is None:
                return fit(at.DataLoader(rt, Unsized(), 2, framework="torch"), tmp_path, **options)
            return fit(DataLoader(Unsized(), 2, **oracle.forking(workers)), tmp_path, **options)

    whole = run(save_every=1)
    assert [len(epoch) for epoch in whole.values()] == [6] * 3
    for done in (1, 2, 5):
        assert run(resume=6 + done) == {1: whole[1][done:], 2: whole[2]}


@pytest.mark.parametrize("workers", [0, 2])
def test_lightning_sees_pytorchs_batches(workers, tmp_path):
    def run(kind, **options):
        loader = kind(oracle.Batched(), 4, shuffle=True, **oracle.forking(workers))
        return fit(loader, tmp_path / kind.__module__, limit_train_batches=2, **options)

    ours = run(DataLoader)
    assert ours == run(data.DataLoader) and ours[0] != ours[1]
    assert run(DataLoader, resume=2) == run(data.DataLoader, resume=2)


RANK = """
import json, os
import accelerate, lightning, torch
import aiotensor as at
from aiotensor.torch import DataLoader

def make(shuffle=True, sampler=None):
    halve = {"x": at.Convert(scale=0.5)}
    return DataLoader({"x": torch.arange(16)}, 2, shuffle=shuffle, sampler=sampler, convert=halve)

store = f"file://{os.getcwd()}/store"
torch.distributed.init_process_group("gloo", store, rank=int(os.environ["RANK"]), world_size=2)
accelerator = accelerate.Accelerator(cpu=True)
torch.manual_seed(0)
prepared = accelerator.prepare(make())
sampler = torch.utils.data.DistributedSampler(range(16), accelerator.num_processes, accelerator.process_index)
seen = {
    "accelerate": [batch["x"].tolist() for batch in prepared],
    "unprepared": [batch["x"].tolist() for batch in make(False, sampler)],
    "lightning": [],
    "rebuilt": type(prepared.base_dataloader) is torch.utils.data.DataLoader,
}

class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))

    def training_step(self, batch, number):
        seen["lightning"].append(batch["x"].tolist())
        seen["ours"] = type(self.trainer.train_dataloader) is DataLoader
        return self.weight * 2

    def train_dataloader(self):
        return make()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)

options = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
lightning.Trainer(accelerator="cpu", strategy="ddp", devices=2, max_epochs=1, **options).fit(Model())
with open(f"{accelerator.process_index}.json", "w") as file:
    json.dump(seen, file)
"""


def test_under_torchrun_accelerate_and_lightning_give_each_rank_its_share(tmp_path):
    (tmp_path / "rank.py").write_text(RANK)
    # The ranks meet through files, since PyTorch's TCP store listens on every interface.
    meeting = ["--rdzv-backend=c10d", f"--rdzv-endpoint={tmp_path}/meeting", "--rdzv-conf=store_type=file"]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "2"]
    result = subprocess.run(
        [*torchrun, *meeting, "--local-addr=127.0.0.1", "rank.py"],
        cwd=tmp_path,
        env=os.environ | {"GLOO_SOCKET_IFNAME": "lo", "TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr
    ranks = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2)]
    for framework in ("accelerate", "unprepared", "lightning"):
        assert [len(seen[framework]) for seen in ranks] == [4, 4]
        values = [value for seen in ranks for batch in seen[framework] for value in batch]
        assert sorted(values) == [index / 2 for index in range(16)]
    assert all(seen["ours"] and seen["rebuilt"] for seen in ranks)
