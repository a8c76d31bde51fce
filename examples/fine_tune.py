"""Fine-tunes a real model and saves as it goes. Once killed, it resumes to the same weights, bit for bit.

Usage: python examples/fine_tune.py [checkpoint.safetensors]

With a path it trains, from that checkpoint if there is one. Without, it shows the whole story: one run that
is left alone, and one that is killed and started again. The model is MiniLM, and it learns which module of
the standard library a docstring comes from. It needs PyTorch and transformers.
"""

import hashlib
import importlib
import inspect
import os
import subprocess
import sys
import tempfile

import aiotensor as at

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
MODULES = ["math", "os", "operator", "socket"]
STEPS, SAVE_EVERY, BATCH_SIZE = 20, 4, 16


def docstrings() -> tuple[list[str], list[int]]:
    texts, labels = [], []
    for label, name in enumerate(MODULES):
        functions = inspect.getmembers(importlib.import_module(name), inspect.isroutine)
        found = [function.__doc__ for _, function in functions if function.__doc__][:48]
        texts += found
        labels += [label] * len(found)
    return texts, labels


def train(path: str) -> None:
    import numpy as np
    import torch
    from transformers import AutoModelForSequenceClassification, AutoTokenizer, logging

    logging.set_verbosity_error()  # it would point out that the classifier is new
    logging.disable_progress_bar()
    torch.manual_seed(0)
    model = AutoModelForSequenceClassification.from_pretrained(MODEL, num_labels=len(MODULES)).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-4)
    scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1.0, 0.1, total_iters=STEPS)
    texts, labels = docstrings()
    tokens = AutoTokenizer.from_pretrained(MODEL)(texts, max_length=16, padding=True, truncation=True)
    columns = {name: np.array(values) for name, values in {**tokens, "labels": labels}.items()}

    with (
        at.Runtime("cpu") as rt,
        at.DataLoader(rt, columns, BATCH_SIZE, shuffle=True, framework="torch") as loader,
    ):
        parts = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "loader": loader}
        step, saved = 0, None
        if os.path.exists(path):
            state = at.load_blocking(rt, path, into=parts, framework="torch")
            torch.set_rng_state(state["rng"])  # dropout draws from it
            step = state["step"]
            print(f"Resuming after step {step}", flush=True)

        while step < STEPS:
            for batch in loader:
                loss = model(**batch).loss
                loss.backward()
                optimizer.step()
                optimizer.zero_grad()
                scheduler.step()
                step += 1
                print(f"Step {step}: loss {loss.item():.3f}", flush=True)
                if step == STEPS:
                    break
                if step % SAVE_EVERY == 0:
                    if saved is not None:
                        saved.wait()  # raises if it failed
                    state = parts | {"rng": torch.get_rng_state(), "step": step}
                    saved = at.save(path, state, rt=rt)  # the next step may change the weights at once
        if saved is not None:
            saved.wait()

    print("Weights:", hashlib.sha256(at.run(at.dumps(model))).hexdigest())


def run(path: str, kill_at: str | None = None) -> str:
    """Train in a process of its own, and return the last line that it printed."""
    line = ""
    with subprocess.Popen([sys.executable, __file__, path], stdout=subprocess.PIPE, text=True) as process:
        for line in process.stdout:
            print("   ", line, end="", flush=True)
            if kill_at is not None and line.startswith(kill_at):
                process.kill()
                return line
    if process.returncode:
        sys.exit("The training failed.")
    return line


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        print("A run that is left alone:")
        expected = run(f"{folder}/whole.safetensors")
        print("A run that is killed just after a save has begun:")
        run(f"{folder}/killed.safetensors", kill_at=f"Step {2 * SAVE_EVERY + 1}:")
        print("The same command again:")
        if run(f"{folder}/killed.safetensors") != expected:
            sys.exit("The weights differ.")
    print("The weights are the same, bit for bit.")


if __name__ == "__main__":
    train(sys.argv[1]) if len(sys.argv) > 1 else main()
