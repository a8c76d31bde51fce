"""The fine-tuning run in examples/ is killed, and resumes to the weights of a run that was not."""

import importlib.util
import re
import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).parents[2] / "examples" / "fine_tune.py"


@pytest.mark.slowest
@pytest.mark.torch
@pytest.mark.timeout(400)
def test_a_killed_run_resumes_bit_for_bit():
    if importlib.util.find_spec("transformers") is None:
        pytest.skip("it needs transformers")
    try:
        pytest.importorskip("huggingface_hub").hf_hub_download(
            "sentence-transformers/all-MiniLM-L6-v2", "config.json"
        )
    except OSError as error:
        pytest.skip(f"the model cannot be downloaded: {error}")
    result = subprocess.run([sys.executable, EXAMPLE], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert re.search("Resuming after step [48]\n", result.stdout)
    whole, resumed = re.findall(r"Weights: (\w+)", result.stdout)
    assert whole == resumed
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", result.stdout)]
    assert losses[-1] < losses[0]
