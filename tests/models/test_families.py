import json
import re
import sys
from pathlib import Path

import pytest
import torch
from huggingface_hub import save_torch_state_dict
from safetensors.torch import save_file
from torch.testing import assert_close

from rl_dlm.errors import UserError
from rl_dlm.models.checkpoints.backbone import skeleton, stock_config
from rl_dlm.models.checkpoints.families import find_family
from rl_dlm.models.checkpoints.layout import to_authors
from rl_dlm.models.checkpoints.load import load_model
from rl_dlm.models.checkpoints.shapes import SHAPES, random_model


def logits_of(checkpoint):
    return load_model(checkpoint.folder, **checkpoint.options).logits(checkpoint.ids)


def test_logits_and_spec_match_the_authors(reference, capfd):
    facts = reference.facts
    attention = facts["attention"] if reference.name == "a2d_qwen3" else None
    model = load_model(reference.folder, attention=attention, block_size=facts["block_size"])
    assert_close(model.logits(reference.ids), reference.logits, atol=5e-4, rtol=0)
    spec = model.spec
    assert (spec.attention, spec.logit_shift) == (facts["attention"], facts["logit_shift"])
    assert spec.block_origin == (facts["block_origin"] or "prompt_end")
    assert spec.mask_id == facts["mask_id"]
    assert sorted(spec.stop_ids) == sorted(facts["eos_ids"])
    assert model.tokenizer.decode(spec.stop_ids[0]) in model.tokenizer.chat_template
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("family", ["llada", "llada2"], indirect=True)
def test_shards_load_like_one_file(family):
    expected = logits_of(family)
    (family.folder / "model.safetensors").unlink()
    save_torch_state_dict(family.tensors, family.folder, max_shard_size=20_000)
    assert torch.equal(logits_of(family), expected)
    shard = sorted(family.folder.glob("model-*"))[1]
    shard.unlink()
    with pytest.raises(UserError, match=shard.name):
        load_model(family.folder, **family.options)


def test_a2d_needs_attention(published):
    folder = published("a2d_qwen3").folder
    with pytest.raises(UserError, match="`attention`"):
        load_model(folder)
    assert load_model(folder, attention="block_causal").spec.block_size == 32


def test_fast_dllm_is_dream_with_blocks(published):
    expected = logits_of(published("dream"))
    checkpoint = published("dream", model_type="Fast_dLLM_Qwen", bd_size=24)  # One block is the whole input.
    model = load_model(checkpoint.folder)
    assert (model.spec.attention, model.spec.block_size) == ("block_causal", 24)
    assert_close(model.logits(checkpoint.ids), expected)


def test_llada_with_biases_grouped_heads_and_a_tied_head(published):
    """Each of these has a twin without it: zero biases, repeated heads, a copy of the embeddings."""

    def twin(tensors):
        tensors["model.transformer.ff_out.weight"] = tensors["model.transformer.wte.weight"].clone()
        for name in [name for name in tensors if "k_proj" in name or "v_proj" in name]:
            tensors[name] = tensors[name].view(4, 16, 64)[[0, 0, 2, 2]].reshape(64, 64)

    def variant(tensors):
        del tensors["model.transformer.ff_out.weight"]
        for name in [name for name in tensors if name[-13:-7] in ("q_proj", "k_proj", "v_proj")]:
            if "q_proj" not in name:
                tensors[name] = tensors[name].view(4, 16, 64)[[0, 2]].reshape(32, 64)
            tensors[name.replace("weight", "bias")] = torch.zeros(len(tensors[name]))

    expected = logits_of(published("llada", twin))
    checkpoint = published("llada", variant, weight_tying=True, n_kv_heads=2, include_qkv_bias=True)
    assert_close(logits_of(checkpoint), expected, atol=1e-4, rtol=0)


def test_llada2_without_a_shared_expert(published):
    def shared_names(tensors):
        return [name for name in tensors if "shared_experts" in name]

    expected = logits_of(published("llada2", lambda tensors: [tensors[name].zero_() for name in shared_names(tensors)]))
    checkpoint = published("llada2", lambda t: [t.pop(name) for name in shared_names(t)], num_shared_experts=None)
    assert_close(logits_of(checkpoint), expected)


@pytest.mark.parametrize("name", ["llada_moe", "llada2"])
def test_a_key_that_the_authors_ignore_is_ignored(published, name):
    expected = logits_of(published(name))
    assert torch.equal(logits_of(published(name, norm_topk_prob=name == "llada_moe")), expected)


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("llada2", {"expert_capacity": 48}, r"LLaDA2\.2"),
        ("dream", {"model_type": "diffusion_gemma"}, "DiffusionGemma checkpoint must have the key 'text_config'"),
        ("nemotron_diffusion", {"dlm_paradigm": "autoregressive"}, "dlm_paradigm"),
        ("nemotron_diffusion", {"sliding_window": 8}, "sliding_window"),
        ("dream", {"model_type": "mamba"}, "'mamba'.*llada"),
        ("llada", {"alibi": True}, "alibi"),
        ("llada", {"scale_logits": True}, "scale_logits"),
        ("llada", {"block_type": "sequential"}, "block_type"),
        ("llada_moe", {"shared_expert_intermediate_size": 8}, "shared_expert_intermediate_size"),
        ("llada_moe", {"clip_qkv": 8.0}, "clip_qkv"),
        ("sdar", {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 1}, "sliding"),
        ("sdar", {"hidden_size": "wide"}, "hidden_size"),
        ("llada", {"mask_token_id": "121"}, "mask_token_id.*whole numbers"),
        ("sdar", {"quantization_config": {}}, "already quantised"),
        ("sdar", {"num_hidden_layers": 3}, "11 missing: model.layers.2"),
        ("llada", {"n_layers": 1}, "9 unexpected: model.layers.1"),
        ("llada2", {"moe_intermediate_size": 8}, "wrong shape"),
    ],
)
def test_what_does_not_map_is_refused(published, name, changes, message):
    with pytest.raises(UserError, match=message):
        load_model(published(name, **changes).folder)


@pytest.mark.parametrize("tensor", ["lm_head.weight", "model.layers.1.mlp.experts.7.up_proj.weight"])
def test_one_missing_tensor_is_an_error(published, tensor):
    with pytest.raises(UserError, match=f"1 missing: {tensor}"):
        load_model(published("llada2", lambda tensors: tensors.pop(tensor)).folder)


# Exact counts are the `total_size` of the published weight indexes over two bytes; the others are to three figures.
PUBLISHED_SIZES = {
    "LLaDA-8B-Instruct": 8_015_581_184,
    "Dream-v0-Instruct-7B": 7_615_616_512,
    "SDAR-4B-Chat": 4_411_424_256,
    "SDAR-8B-Chat": pytest.approx(8.19e9, rel=2e-3),
    "SDAR-1.7B-Chat": pytest.approx(2.03e9, rel=2e-3),
    "LLaDA2.0-mini": 16_255_643_392 - 19 * 256,  # The routers' biases are buffers.
    "LLaDA-MoE-7B-A1B-Base": pytest.approx(7.36e9, rel=2e-3),
    "Qwen3-0.6B-diffusion-mdlm-v0.1.RECONSTRUCTED": pytest.approx(0.596e9, rel=2e-3),
}


def build_on_meta(config_file):
    return skeleton(stock_config(json.loads(config_file.read_text())))


def test_real_configs_build_models_of_the_published_size(shared):
    files = [file for file in (shared / "checkpoints/real_configs").iterdir() if "generation" not in file.name]
    models = {file.stem: build_on_meta(file) for file in files}
    assert {name: model.num_parameters() for name, model in models.items()} == PUBLISHED_SIZES
    assert all(parameter.is_meta for model in models.values() for parameter in model.parameters())


@pytest.mark.parametrize(
    ("shape", "real"), [("LLaDA-8B", "LLaDA-8B-Instruct"), ("SDAR-8B", "SDAR-8B-Chat"), ("SDAR-4B", "SDAR-4B-Chat")]
)
def test_benchmark_shapes_are_the_published_ones(shared, tmp_path, shape, real):
    (tmp_path / "config.json").write_text(json.dumps(SHAPES[shape][0]))
    ours, theirs = (
        build_on_meta(tmp_path / "config.json"),
        build_on_meta(shared / f"checkpoints/real_configs/{real}.json"),
    )
    assert [p.shape for p in ours.parameters()] == [p.shape for p in theirs.parameters()]


def test_random_model_runs_on_ids(monkeypatch, ids):
    config, spec = SHAPES["SDAR-8B"]
    monkeypatch.setitem(SHAPES, "narrow", ({**config, "hidden_size": 8, "intermediate_size": 8}, spec))
    model = random_model("narrow", "bfloat16", "cpu", layers=1)
    logits = model.logits(ids)
    assert (logits.shape, logits.dtype) == ((2, 12, 151936), torch.bfloat16)
    assert model.backbone.config.num_hidden_layers == 1
    with pytest.raises(UserError, match="LLaDA-8B"):
        random_model("LLaDA")


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak resident size from /proc")
def test_a_checkpoint_is_never_in_memory_twice(published):
    def peak():
        return int(re.search(r"VmHWM:\s+(\d+) kB", Path("/proc/self/status").read_text())[1]) * 1024

    load_model(published("llada2").folder)  # Imports take memory too.
    checkpoint = published("llada2", hidden_size=1024, moe_intermediate_size=256, num_experts=16, num_hidden_layers=9)
    config = checkpoint.config
    shapes = to_authors(build_on_meta(checkpoint.folder / "config.json").state_dict(), find_family(config), config)
    file = checkpoint.folder / "model.safetensors"
    save_file({name: torch.ones(tensor.shape, dtype=torch.bfloat16) for name, tensor in shapes.items()}, file)
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before = peak()
    load_model(checkpoint.folder, dtype="bfloat16", device="cpu")
    assert peak() - before < 1.4 * file.stat().st_size
