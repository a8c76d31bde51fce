"""transformers' models, unchanged: in memory, and from the meta device and a checkpoint."""

import os
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from torch import nn

import aiotensor as at
from tests.offload.models import LAYER, Chain, resident, rows, size_of

pytestmark = pytest.mark.skipif(not transformers.is_torch_available(), reason="it needs a newer PyTorch")

SIZES = {"vocab_size": 96, "hidden_size": 64, "num_hidden_layers": 4, "num_attention_heads": 4}
TOKENS = {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
GREEDY = {"do_sample": False, "max_new_tokens": 5, "min_new_tokens": 5}


def gpt2():
    return transformers.GPT2LMHeadModel(transformers.GPT2Config(**SIZES, **TOKENS, n_positions=32))


def llama(tied=False):
    config = transformers.LlamaConfig(**SIZES, **TOKENS, intermediate_size=128, tie_word_embeddings=tied)
    return transformers.LlamaForCausalLM(config)


def t5():
    sizes = {"vocab_size": 96, "d_model": 64, "d_kv": 16, "d_ff": 128, "num_layers": 2, "num_heads": 4}
    return transformers.T5ForConditionalGeneration(transformers.T5Config(**sizes, decoder_start_token_id=0))


def mixtral():
    sizes = {"intermediate_size": 32, "num_key_value_heads": 2, "num_local_experts": 4}
    return transformers.MixtralForCausalLM(transformers.MixtralConfig(**SIZES, **TOKENS, **sizes))


def assert_generates_alike(model, twin, where):
    prompt = torch.randint(3, 96, (2, 6), device=where)
    options = GREEDY | {"output_logits": True, "return_dict_in_generate": True}
    ours, theirs = (
        m.generate(prompt, attention_mask=torch.ones_like(prompt), **options) for m in (model, twin)
    )
    assert torch.equal(ours.sequences, theirs.sequences)
    assert torch.equal(torch.stack(ours.logits), torch.stack(theirs.logits))


@pytest.mark.parametrize("build", [gpt2, llama, lambda: llama(tied=True), t5, mixtral])
def test_generate_gives_the_same_bits_in_a_third_of_the_size(offload, where, build):
    model = build().eval()
    twin, size = resident(model, where), size_of(model)
    device = offload(size // 3)
    assert device.add(model).device == torch.device(where)
    assert_generates_alike(model, twin, where)
    assert device.rt.stats().host.peak <= 1.05 * size and device.stats().bytes_to_device > size
    is_tied = model.lm_head.weight is model.get_input_embeddings().weight
    assert is_tied == (twin.lm_head.weight is twin.get_input_embeddings().weight)


def test_whisper_holds_a_view_of_its_positions_through_the_decoder(offload, where):
    sizes = {"vocab_size": 96, "d_model": 64, "num_mel_bins": 8, "max_source_positions": 8}
    for side in ("encoder", "decoder"):
        sizes |= {f"{side}_layers": 2, f"{side}_attention_heads": 4, f"{side}_ffn_dim": 64}
    config = transformers.WhisperConfig(**sizes, **TOKENS, max_target_positions=16, decoder_start_token_id=1)
    model = transformers.WhisperModel(config).eval()
    twin = resident(model, where)
    inputs = {
        "input_features": torch.randn(1, 8, 16).to(where),
        "decoder_input_ids": torch.tensor([[1, 5]]).to(where),
    }
    offload(3 * LAYER + 1024).add(model)
    assert torch.equal(model(**inputs).last_hidden_state, twin(**inputs).last_hidden_state)


def on_meta(build):
    with torch.device("meta"):
        return build().eval()


@pytest.mark.parametrize("host_share", [None, 0.5, 0], ids=["pinned", "half mapped", "mapped"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=["as stored", "converted"])
def test_a_model_on_the_meta_device_runs_from_its_checkpoint(offload, where, tmp_path, host_share, dtype):
    stored = gpt2().eval()
    stored.save_pretrained(tmp_path, max_shard_size="300KB")
    twin, model = resident(stored.to(dtype), where), on_meta(gpt2).to(dtype)
    size = size_of(model)
    device = offload(size // 3, host_limit=None if host_share is None else int(size * host_share) + 256)
    assert_generates_alike(device.add(model, tmp_path), twin, where)
    assert model.lm_head.weight is model.transformer.wte.weight
    pinned = device.rt.stats().host.in_use
    assert device.stats().mapped_bytes + pinned == pytest.approx(size, rel=0.02)
    assert pinned == pytest.approx(size * (1 if host_share is None else host_share), rel=0.1, abs=256)
    device.remove(model)
    torch.testing.assert_close(model.state_dict(), stored.state_dict(), rtol=0, atol=0)


def test_a_write_to_a_mapped_weight_lasts_and_leaves_the_file_alone(offload, where, tmp_path):
    stored, path, x = Chain(), tmp_path / "chain.safetensors", rows(where)
    at.save(path, stored.state_dict()).wait()
    before, twin, device = path.read_bytes(), resident(stored, where), offload(LAYER, host_limit=256)
    model = device.add(on_meta(Chain), path)
    assert str(path) in Path("/proc/self/maps").read_text()
    for chain in (model, twin):
        chain.layers[3].weight.data.neg_()
    assert torch.equal(model(x), twin(x))
    device.remove(model)
    model.layers[4].weight.data.zero_()
    assert path.read_bytes() == before


def test_a_checkpoint_that_is_rewritten_under_the_model_is_an_error(offload, where, tmp_path):
    stored, path, x = Chain(), tmp_path / "chain.safetensors", rows(where)
    at.save(path, stored).wait()
    first = offload(LAYER, host_limit=256).add(on_meta(Chain), path)
    at.save(path, Chain()).wait()  # a new file takes its name
    assert torch.equal(first(x), resident(stored, where)(x))

    os.utime(path, (0, 0))  # so that the write shows however coarse the clock is
    second = offload(LAYER, host_limit=256).add(on_meta(Chain), path)
    second(x)
    with path.open("r+b") as file:
        file.seek(-4, os.SEEK_END)
        file.write(bytes(4))
    with pytest.raises(at.FormatError, match="chain.safetensors: the file was changed.*add it"):
        second(x)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_weights_that_cannot_be_mapped_as_they_are_stored_are_copied(offload, where, tmp_path, save):
    stored, x = Chain(2), rows(where)
    save(tmp_path / "chain.npz", **{name: np.asfortranarray(v) for name, v in stored.state_dict().items()})
    model = offload(LAYER, host_limit=256).add(on_meta(lambda: Chain(2)), tmp_path / "chain.npz")
    assert torch.equal(model(x), resident(stored, where)(x))


def test_a_rotary_table_on_the_meta_device_is_refused_with_a_remedy_that_works(offload, where, tmp_path):
    stored, model, device = llama().eval(), on_meta(llama), offload(200_000)
    stored.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="lacks model.rotary_emb.inv_freq.*build that module again"):
        device.add(model, tmp_path)
    assert all(parameter.is_meta for parameter in model.parameters())
    model.model.rotary_emb = type(model.model.rotary_emb)(model.config)
    assert_generates_alike(device.add(model, tmp_path), resident(stored, where), where)
    with pytest.raises(ValueError, match="added already"):
        device.add(model, tmp_path)


def test_a_base_models_checkpoint_fills_a_model_with_a_head(offload, where, tmp_path):
    stored = gpt2().eval()
    stored.transformer.save_pretrained(tmp_path)
    assert_generates_alike(offload(200_000).add(on_meta(gpt2), tmp_path), resident(stored, where), where)


def test_stored_buffers_and_strides_are_kept_and_so_is_an_adapter(offload, where, tmp_path):
    def build():
        return nn.Sequential(nn.Conv2d(4, 8, 3), nn.BatchNorm2d(8)).to(memory_format=torch.channels_last)

    stored, model, x = build(), on_meta(build), torch.randn(2, 4, 6, 6)
    stored(x)
    at.save(tmp_path / "model.safetensors", stored.eval().state_dict()).wait()
    adapter = nn.Linear(4, 4)
    twin = resident(stored.append(adapter), where)
    offload("1MiB", host_limit=256).add(model.append(adapter), tmp_path)
    assert model[0].weight.stride() == twin[0].weight.stride()
    assert torch.equal(model(x.to(where)), twin(x.to(where)))


def test_the_model_is_found_in_the_checkpoint_of_a_whole_run(offload, where, tmp_path):
    stored, x = Chain(2), rows(where)
    at.save(tmp_path, {"average": Chain(2), "model": stored, "step": 7}).wait()
    model = offload(LAYER, host_limit=256).add(on_meta(lambda: Chain(2)), tmp_path)
    assert torch.equal(model(x), resident(stored, where)(x))


def test_another_models_checkpoint_is_refused_and_changes_nothing(offload, tmp_path):
    device, model, path = offload("1MiB"), nn.Linear(4, 4), tmp_path / "other.safetensors"
    before = model.weight.clone()
    for other, message in [
        (nn.Linear(4, 8), r"weight is \(8, 4\) there and \(4, 4\) in the model"),
        (nn.Sequential(nn.Linear(4, 4)), "lacks weight, bias. It has 0.bias, 0.weight"),
        (nn.Linear(4, 4, bias=False), "lacks bias. To fill only a part"),
    ]:
        at.save(path, other.state_dict()).wait()
        with pytest.raises(ValueError, match=message):
            device.add(model, path)
    with pytest.raises(FileNotFoundError):
        device.add(model, tmp_path / "missing.safetensors")
    assert type(model.weight) is nn.Parameter and torch.equal(model.weight, before)
