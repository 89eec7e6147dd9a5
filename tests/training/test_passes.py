"""How often an update runs the model, and what it keeps meanwhile."""

import weakref

import peft
import pytest
import torch

from oracles import make_model
from runs import finish, metrics, start, train, trainer_for, weights
from several_runs import continue_runs

SETTINGS = {
    "sampling": {"max_new_tokens": 24, "stop_at_eos": False},
    "estimator": {"name": "full_block", "options": {"views": 4}},
    "extra": {"adam_epsilon": 1e-4},
}


class Watch:
    """Counts the positions that a layer runs with gradient, and the most activations that are alive at once."""

    def __init__(self, trainer):
        self.positions = self.alive = self.peak = 0
        for layer in trainer.policy.backbone.modules():
            if hasattr(layer, "input_layernorm"):
                layer.input_layernorm.register_forward_hook(self.seen)

    def seen(self, _, __, output):
        if torch.is_grad_enabled():
            size = output[..., 0].numel()
            self.positions, self.alive = self.positions + size, self.alive + size
            self.peak = max(self.peak, self.alive)
            weakref.finalize(output.untyped_storage(), lambda: setattr(self, "alive", self.alive - size))


def update(folder, kind, **settings):
    trainer = trainer_for(folder, make_model(kind), **SETTINGS | settings)
    watch = Watch(trainer)
    trainer.train()
    return watch


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize(("kind", "limit"), [("bidirectional", 900), ("bidirectional", 200), ("block_causal", 300)])
def test_an_update_runs_the_layers_at_most_twice_in_bounded_memory(tmp_path, kind, limit, checkpointing):
    plain = update(tmp_path / "plain", kind, positions_per_pass=10**6)
    small = update(tmp_path / "small", kind, positions_per_pass=limit, activation_checkpointing=checkpointing)
    completions_fit = limit > 200
    repeated_prompts = 1.05 if kind == "block_causal" else 1
    assert small.positions <= plain.positions * repeated_prompts * (1 if completions_fit and not checkpointing else 2)
    assert small.peak <= 2 * limit < plain.peak / 3  # there are two layers
    torch.testing.assert_close(weights(tmp_path / "small/final"), weights(tmp_path / "plain/final"), atol=2e-5, rtol=0)


def test_a_long_block_causal_completion_stays_whole_under_checkpointing(tmp_path):
    """Its chunks would each repeat the clean text, and keep more than one checkpointed pass does."""
    settings = {"estimator": "full_block", "peft_config": peft.LoraConfig(r=2), "gradient_accumulation_steps": 12}
    plain = update(tmp_path / "plain", "block_causal", **settings)
    small = update(tmp_path / "small", "block_causal", positions_per_pass=8, activation_checkpointing=True, **settings)
    assert small.positions == 2 * plain.positions


@pytest.mark.parametrize("kind", ["block_causal", "bidirectional"])
def test_supervised_micro_batches_change_nothing(workshop, tmp_path, kind):
    common = [f"model.name={workshop / kind}", "training.extra.adam_epsilon=1e-4", "training.max_steps=2"]
    small = ["training.positions_per_pass=20", "training.activation_checkpointing=true"]
    results = [train(workshop, tmp_path / str(len(more)), *common, *more, verb="sft") for more in ([], small)]
    torch.testing.assert_close(*(weights(folder / "final") for folder in results), atol=2e-5, rtol=0)


@pytest.mark.processes
def test_chunks_under_zero_get_the_plain_update_in_full_weights_and_in_bfloat16(workshop, tmp_path, zero3):
    full = [f"model.name={workshop}/bidirectional", "lora=null", "training.extra.adam_epsilon=1e-4"]
    bfloat16 = ["model.dtype=bfloat16", "training.max_steps=1", "data.eval=null"]
    runs = {
        "zero2": [*full, "training.deepspeed=zero2", "training.offload_optimizer=true"],
        "zero3": [*full, f"training.deepspeed={zero3}", "training.activation_checkpointing=true"],
        "bfloat16": [*bfloat16, "objective=null", f"training.deepspeed={zero3}"],
    }
    chunked = [workshop / "recipe.yaml", "training.positions_per_pass=20"]
    continue_runs(2, [[*chunked, f"training.output_dir={tmp_path / name}", *each] for name, each in runs.items()])
    plain = weights(train(workshop, tmp_path / "one", *full) / "final")
    for name in ("zero2", "zero3"):
        torch.testing.assert_close(weights(tmp_path / name / "final"), plain, atol=2e-5, rtol=0)
    one = train(workshop, tmp_path / "one-bfloat16", *bfloat16, chunked[1], verb="sft")
    assert metrics(tmp_path / "bfloat16")[0]["grad_norm"] == pytest.approx(metrics(one)[0]["grad_norm"], rel=0.02)


@pytest.mark.processes
def test_a_separate_chunk_runs_again_under_the_same_dropout(workshop, tmp_path):
    common = [f"model.name={workshop}/bidirectional", "lora.dropout=0.5", "training.positions_per_pass=20"]
    common += ["training.extra.adam_epsilon=1e-4", "objective=null", "data.eval=null"]
    sharded = [f"training.output_dir={tmp_path}/zero3", "training.deepspeed=zero3"]
    process = start("sft", workshop / "recipe.yaml", *common, *sharded)
    plain = train(workshop, tmp_path / "plain", *common, verb="sft")
    finish(process)
    torch.testing.assert_close(weights(tmp_path / "zero3/final"), weights(plain / "final"), atol=2e-5, rtol=0)
