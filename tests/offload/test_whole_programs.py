"""A compiled model, and examples/offload_gpt2.py with the real GPT-2."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.offload.models import LAYER, Chain, resident, rows, uploads

EXAMPLE = Path(__file__).parents[2] / "examples" / "offload_gpt2.py"


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")  # the compiler's advice
def test_a_compiled_model_still_fetches_its_weights(offload, where):
    model, device, x = Chain(3), offload(LAYER), rows(where)
    twin, compiled = resident(model, where), torch.compile(device.add(model), backend="eager")
    assert torch.equal(compiled(x), twin(x)) and uploads(device, lambda: compiled(x)) == 3 * LAYER


@pytest.mark.slow
def test_gpt2_generates_in_a_third_of_its_size():
    done = subprocess.run([sys.executable, EXAMPLE], capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    weights, _, _, peak, _, uploaded = (
        float(n.replace(",", "")) for n in re.findall(r"(\S+) MiB", done.stdout)
    )
    assert peak <= weights / 3 and uploaded > weights and "equal those of the resident model" in done.stdout
