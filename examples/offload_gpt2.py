"""GPT-2 generates in a third of its size, and gives the tokens that it gives with all its weights in place.

Without a GPU it runs on "emulated", where the uploads are real copies and the CPU computes.

Usage: python examples/offload_gpt2.py [device]        It needs torch and transformers, and downloads 550 MB.
"""

import sys

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, PreTrainedModel, logging

import aiotensor as at
from aiotensor.torch import Offload

NAME = "openai-community/gpt2"
PROMPT = "The best way to carry a piano up the stairs is"


def generate(model: PreTrainedModel, prompt: torch.Tensor) -> list[int]:
    ids = prompt.to(model.device)
    options = {"max_new_tokens": 24, "do_sample": False, "pad_token_id": model.config.eos_token_id}
    return model.generate(ids, attention_mask=torch.ones_like(ids), **options)[0].tolist()


def main(device_name: str) -> None:
    logging.disable_progress_bar()
    tokenizer, model = AutoTokenizer.from_pretrained(NAME), AutoModelForCausalLM.from_pretrained(NAME)
    prompt = tokenizer(PROMPT, return_tensors="pt").input_ids
    size = sum(parameter.nbytes for parameter in model.parameters())

    with at.Runtime(device_name) as rt, Offload(rt, size // 3) as device:
        device.add(model)
        tokens = generate(model, prompt)
        print(repr(tokenizer.decode(tokens)))
        print(device.stats())
        where = model.device

    assert tokens == generate(model.to(where), prompt)
    print("The tokens equal those of the resident model.")


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) > 1 else "cuda" if torch.cuda.is_available() else "emulated")
