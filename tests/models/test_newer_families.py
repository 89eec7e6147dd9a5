"""Fast-dLLM v2, Nemotron, RND1, SDAR-MoE and Stable-DiffCoder, and checkpoints that name code we do not know."""

import json

import pytest
import torch
from safetensors.torch import load_file
from torch.testing import assert_close

from layouts import NEWER
from rl_dlm import SamplingConfig, compare_estimators, estimate_log_likelihood, generate, load_model
from rl_dlm.errors import UserError
from rl_dlm.models.checkpoints.backbone import skeleton, stock_config
from rl_dlm.models.checkpoints.export import export_model
from rl_dlm.models.checkpoints.save import save_model
from runs import metrics, train


@pytest.mark.parametrize("reference", NEWER, indirect=True)
def test_a_family_has_its_authors_logits_and_keeps_its_own_through_training_and_export(reference, workshop, tmp_path):
    facts, ids = reference.facts, reference.ids
    base = load_model(reference.folder)
    spec = base.spec
    assert_close(base.logits(ids), reference.logits, atol=1e-4, rtol=0)
    assert (spec.attention, spec.block_size, spec.logit_shift) == tuple(
        map(facts.get, ("attention", "block_size", "logit_shift"))
    )
    assert (spec.mask_id, sorted(spec.stop_ids)) == (facts["mask_id"], sorted(facts["eos_ids"]))

    settings = [f"model={reference.folder}", f"rewards=[{workshop}/rewards.py:ids]", "estimator=trajectory"]
    settings += ["training.max_steps=1", "data.eval=null", "sampling={max_new_tokens: 8, threshold: 0.5}"]
    run = train(workshop, tmp_path / "run", *settings)
    assert metrics(run)[0]["sampler_gap"] < 1e-4
    trained = load_model(run / "final")
    assert (trained.logits(ids) - reference.logits).abs().max() > 0.01

    save_model(trained, tmp_path / "full")
    export_model(str(tmp_path / "full"), tmp_path / "exported")
    (tmp_path / "exported/diffusion.json").unlink()  # as the authors' tools see it
    ours, theirs = (load_file(folder / "model.safetensors") for folder in (tmp_path / "exported", reference.folder))
    assert {name: tensor.shape for name, tensor in ours.items()} == {
        name: tensor.shape for name, tensor in theirs.items()
    }
    prompts, greedy = (
        [facts["generations"][0]["prompt_ids"]],
        SamplingConfig(max_new_tokens=8, temperature=0, threshold=0.7),
    )
    for name in ("full", "exported"):
        again = load_model(tmp_path / name)
        assert again.spec == spec
        assert_close(again.logits(ids), trained.logits(ids), atol=1e-4, rtol=0)
        assert (
            generate(again, prompts, greedy)[0].completion_ids == generate(trained, prompts, greedy)[0].completion_ids
        )


def test_real_configs_build_models_of_the_published_size(shared):
    def size(name):
        config = json.loads((shared / f"checkpoints/real_configs/next_generation/{name}.json").read_text())
        return skeleton(stock_config(config)).num_parameters()

    assert size("Fast_dLLM_v2_7B") == 7_615_616_512
    assert size("SDAR-30B-A3B-Chat") == size("RND1-Base-0910.RECONSTRUCTED") == 30_532_122_624
    assert size("Nemotron-Labs-Diffusion-8B") == pytest.approx(8.49e9, rel=2e-3)
    assert size("Stable-DiffCoder-8B-Instruct.RECONSTRUCTED") == pytest.approx(8.25e9, rel=2e-3)
    assert size("diffusiongemma-26B-A4B-it") == pytest.approx(25.2e9, rel=4e-3)  # without its vision tower
    assert skeleton(stock_config({"model_type": "rnd1", "rope_scaling": False})).num_parameters() == 30_532_122_624


def test_nemotrons_first_tokens_come_from_its_authors_causal_logits(shared):
    folder = shared / "checkpoints/nemotron_diffusion"
    expected = load_file(folder / "expected.safetensors")
    model, ids = load_model(folder), expected["input_ids"][0].tolist()
    end = next(end for end in range(20, 0, -1) if ids[end] != model.spec.mask_id)  # past the query scale's 16
    logits = expected["causal_logits"][0, end - 1].index_fill(0, torch.tensor(model.spec.mask_id), -torch.inf)
    found = estimate_log_likelihood(model, [ids[:end]], [[ids[end]]])
    assert_close(found[0], logits.log_softmax(0)[ids[end]], atol=1e-4, rtol=0)
    with pytest.raises(UserError, match="only the open block is noisy"):
        estimate_log_likelihood(model, [ids[:end]], [[ids[end]]], estimator="sequence")


def test_the_variance_lab_takes_the_estimators_that_a_causal_prefix_allows(published):
    model = load_model(published("nemotron_diffusion").folder)
    rollouts = generate(model, [[5, 6]], SamplingConfig(max_new_tokens=4), samples=2)
    names = {row["estimator"] for row in compare_estimators(model, rollouts, [0, 1], 2, repeats=3)}
    assert "random_block" in names and "sequence" not in names


def test_shards_may_have_any_names(published):
    checkpoint = published("sdar_moe")
    expected = load_model(checkpoint.folder).logits(checkpoint.ids)
    (checkpoint.folder / "model.safetensors").rename(checkpoint.folder / "layer-0-ep-0-of-1.safetensors")
    index = {"weight_map": dict.fromkeys(checkpoint.tensors, "layer-0-ep-0-of-1.safetensors")}
    (checkpoint.folder / "model.safetensors.index.json").write_text(json.dumps(index))
    assert torch.equal(load_model(checkpoint.folder).logits(checkpoint.ids), expected)


@pytest.mark.parametrize(
    "names", [{"architectures": ["NewDiffusionLM"]}, {"auto_map": {"AutoModelForCausalLM": "new.LlamaForCausalLM"}}]
)
def test_unknown_modelling_code_needs_its_attention_and_shift_stated(stock_folder, tmp_path, names):
    folder, _ = stock_folder()
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | names))
    for half in ({}, {"attention": "bidirectional"}, {"logit_shift": False}):
        with pytest.raises(UserError, match="names modelling code that rl-dlm does not know"):
            load_model(folder, **half)
    save_model(load_model(folder, attention="bidirectional", logit_shift=False), tmp_path / "saved")
    assert not load_model(tmp_path / "saved").spec.logit_shift


def test_a_family_that_needs_a_newer_transformers_says_so(published, monkeypatch):
    monkeypatch.setattr("rl_dlm.models.checkpoints.backbone.CONFIG_MAPPING", {})
    with pytest.raises(UserError, match="Nemotron-Labs-Diffusion needs a newer transformers"):
        load_model(published("nemotron_diffusion").folder)
