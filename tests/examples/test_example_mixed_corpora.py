"""examples/mixed_corpora.py is stopped on two real ranks, and goes on with three. They talk over loopback."""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import aiotensor as at

from .test_example_distributed import TORCHRUN_ON_LOOPBACK

EXAMPLE = Path(__file__).parents[2] / "examples/mixed_corpora.py"

# The example itself, which also saves the windows that each rank has trained on.
RECORDING = f"""
import sys, numpy
sys.path.insert(0, {str(EXAMPLE.parent)!r})
import mixed_corpora as example
example.report = lambda step, rank, loss, windows: numpy.save(f"{{sys.argv[1]}}/{{step}}-{{rank}}", windows)
example.main()
"""


def torchrun(folder, ranks, steps):
    (folder / "recording.py").write_text(RECORDING)
    launch = [sys.executable, "-c", TORCHRUN_ON_LOOPBACK, f"--nproc-per-node={ranks}"]
    arguments = [folder / "recording.py", folder, "--device=cpu", f"--steps={steps}"]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    with subprocess.Popen([*launch, *arguments], env=environment) as process:
        try:
            assert process.wait(300) == 0
        finally:
            process.terminate()  # torchrun passes it on


@pytest.mark.slowest
def test_a_run_that_changes_its_ranks_has_the_steps_of_one_that_never_stopped(tmp_path):
    torchrun(tmp_path, 2, 13)
    torchrun(tmp_path, 3, 40)

    spec = importlib.util.spec_from_file_location("mixed_corpora", EXAMPLE)
    spec.loader.exec_module(example := importlib.util.module_from_spec(spec))
    steps = {}
    example.report = lambda step, rank, loss, windows: steps.update({step: (loss, windows.numpy().copy())})
    example.write_corpora(tmp_path / "alone")
    with at.Runtime("cpu") as rt:
        example.train(rt, tmp_path / "alone", 40, 0, 1)
        models = [example.GPT(), example.GPT()]
        for model, folder in zip(models, (tmp_path, tmp_path / "alone"), strict=True):
            at.load_blocking(rt, folder / "checkpoint.safetensors", into={"model": model})

    assert len(steps) == 40 and steps[40][0] < 0.7 * steps[1][0]
    for step, (_, windows) in steps.items():
        shares = [np.load(tmp_path / f"{step}-{rank}.npy") for rank in range(2 if step <= 13 else 3)]
        assert np.array_equal(np.concatenate(shares), windows)
        assert (windows == ord("=")).any(axis=1).sum() == 3
    ids = torch.from_numpy(steps[40][1][:, :-1])
    torch.testing.assert_close(models[0](ids), models[1](ids), rtol=0, atol=1e-3)
