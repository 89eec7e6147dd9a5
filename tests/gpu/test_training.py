"""Tiny runs on the device, from a recipe."""

import pytest
import torch

from rl_dlm import load_model
from runs import metrics, train, weights

# A larger epsilon keeps Adam from blowing rounding noise in a zero gradient up to a full step.
STEADY = "training.extra.adam_epsilon=1e-4"


def assert_same_weights(run, expected):
    """Not to the bit: a GPU adds up gradients in no fixed order."""
    torch.testing.assert_close(weights(run / "final"), weights(expected / "final"), atol=2e-4, rtol=0)


@pytest.mark.parametrize(
    ("verb", "kind", "cache"),
    [
        ("train", "block_causal", "exact"),
        ("train", "bidirectional", "exact"),
        ("train", "bidirectional", "dual"),
        ("sft", "block_causal", "exact"),
    ],
)
def test_a_run_gives_the_weights_of_the_cpu(workshop, tmp_path, device, verb, kind, cache):
    settings = [STEADY, f"model.name={workshop / kind}", "model.dtype=float32", "training.max_steps=2"]
    settings += [f"sampling.cache={cache}", f"estimator.cache={cache}"]
    expected = train(workshop, tmp_path / "cpu", *settings, "model.device=cpu", verb=verb)
    assert_same_weights(train(workshop, tmp_path / "device", *settings, f"model.device={device}", verb=verb), expected)
    assert max(tensor.abs().max() for name, tensor in weights(expected / "final").items() if "lora_B" in name) > 5e-3


@pytest.mark.parametrize("teacher", ["self", "{workshop}/bidirectional"])
def test_a_run_with_a_teacher_and_credit_by_token_gives_the_weights_of_the_cpu(workshop, tmp_path, device, teacher):
    settings = [STEADY, "model.dtype=float32", "training.max_steps=2", f"rewards=[{workshop}/rewards.py:by_token]"]
    settings += [f"teacher={teacher.format(workshop=workshop)}", "objective.entropy_weight=0.1"]
    expected = train(workshop, tmp_path / "cpu", *settings, "model.device=cpu")
    assert_same_weights(train(workshop, tmp_path / "device", *settings, f"model.device={device}"), expected)


@pytest.mark.parametrize(("kind", "lora"), [("block_causal", "{r: 8}"), ("bidirectional", "null")])
def test_a_run_in_bfloat16_learns(workshop, tmp_path, device, report, kind, lora):
    settings = [f"model={{name: {workshop / kind}, device: '{device}', dtype: bfloat16}}", f"lora={lora}"]
    settings += ["objective={group_size: 8}", "sampling={max_new_tokens: 8, steps_per_block: 2, order: random}"]
    settings += ["training.max_steps=16", "training.save_steps=100", "training.activation_checkpointing=true"]
    run = train(workshop, tmp_path, *settings, "eval.samples=16")
    before, after = (line["eval/reward"] for line in metrics(run) if "eval/reward" in line)
    report(f"A tiny {kind} run: held-out reward {before:.2f} before, {after:.2f} after, of at most 7.2.")
    assert after > before + 1.5
    assert load_model(run / "final", device=device).device == device


@pytest.mark.parametrize("lora", ["{r: 2}", "null"])
def test_a_run_resumes_between_two_updates_on_one_batch(workshop, tmp_path, device, lora):
    settings = [STEADY, f"model.device={device}", "model.dtype=float32", f"lora={lora}"]
    unbroken = train(workshop, tmp_path / "unbroken", *settings)
    train(workshop, tmp_path / "resumed", *settings, "training.max_steps=1")
    assert_same_weights(train(workshop, tmp_path / "resumed", *settings, resume=True), unbroken)


def test_a_resume_restores_the_generator_that_dropout_draws_from(workshop, tmp_path, device):
    settings = [STEADY, f"model.device={device}", "model.dtype=float32", "lora.dropout=0.5", "rewards=[]"]
    unbroken = train(workshop, tmp_path / "unbroken", *settings, verb="sft")
    train(workshop, tmp_path / "resumed", *settings, "training.max_steps=2", verb="sft")
    assert_same_weights(train(workshop, tmp_path / "resumed", *settings, verb="sft", resume=True), unbroken)
