"""The FLOPs that a run logs and a dry run predicts, against torch's own count."""

from math import prod

import psutil
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode, sdpa_backward_flop_count, sdpa_flop_count
from transformers import TrainerCallback

from layouts import write_checkpoint
from rl_dlm.recipe.load import load_recipe
from rl_dlm.recipe.resolve import resolve
from rl_dlm.training.dry_run.report import dry_run_report
from rl_dlm.training.metrics.usage import step_seconds
from runs import lines, train, trainer_of

aten = torch.ops.aten
# The CPU's kernels that torch's counter lacks. Their formulas are those that it has for a GPU's.
KERNELS = {
    aten._scaled_dot_product_flash_attention_for_cpu: lambda q, k, v, *_, **__: sdpa_flop_count(q, k, v),
    aten._scaled_dot_product_flash_attention_for_cpu_backward: lambda *s, **_: sdpa_backward_flop_count(*s[:4]),
    aten._grouped_mm: lambda a, b, *_, **__: 2 * prod(a) * b[-1],
}
CHECKPOINTED = "training.activation_checkpointing=true"


class CountByTorch(TrainerCallback):
    def on_step_begin(self, *_, **__):
        self.mode = FlopCounterMode(display=False, custom_mapping=KERNELS).__enter__()

    def on_step_end(self, *_, **__):
        self.mode.__exit__(None, None, None)


@pytest.mark.parametrize(
    ("family", "verb", "overrides"),
    [
        ("llada", "train", ["objective.kl_weight=0.1", "training.merge_for_rollouts=false"]),
        ("llada", "train", ["lora=null", "training.positions_per_pass=64", "sampling.order=random"]),
        ("dream", "train", ["sampling.cache=dual", "estimator.cache=exact", CHECKPOINTED]),
        ("llada_moe", "train", ["sampling.cache=prefix", "lora=null"]),
        ("llada", "train", ["sampling.cache=dual", "estimator={name: trajectory, cache: dual, options: {steps: 4}}"]),
        ("sdar", "train", []),
        ("sdar", "sft", ["lora=null", "objective=null"]),
    ],
)
def test_the_flops_of_a_step(tmp_path, family, verb, overrides):
    (tmp_path / "rows.csv").write_text(f"prompt,completion\n{'ab' * 12},{'c' * 15}\n{'de' * 12},{'f' * 15}")
    (tmp_path / "rewards.py").write_text("def spread(completions, **_): return [i**2 for i in range(len(completions))]")
    (tmp_path / "recipe.yaml").write_text("""
        model: {name: model, dtype: float32, block_size: 8}
        lora: {r: 8}
        data: {train: rows.csv, chat: false}
        rewards: ["rewards.py:spread"]
        sampling: {max_new_tokens: 16, steps_per_block: 4, stop_at_eos: false}
        objective: {group_size: 4}
        training: {prompts_per_step: 2, max_steps: 1}""")
    write_checkpoint(family, tmp_path / "model")
    recipe = resolve(load_recipe(tmp_path / "recipe.yaml", [f"training.output_dir={tmp_path}/run", *overrides]), verb)
    trainer_of(recipe, verb, [counter := CountByTorch()]).train()
    (line,) = lines(tmp_path / "run/metrics.jsonl")
    logged = line["flops_per_second"] * step_seconds(line)
    # Torch also counts the masked pairs of packed attention, which weigh much in a model this narrow.
    packed = family == "sdar" or recipe.estimator.cache != "exact"
    assert logged == pytest.approx(counter.mode.get_total_flops(), rel=0.15 if packed else 0.05)
    assert dry_run_report(recipe, verb, overwrite=True)["flops"]["step"] == pytest.approx(logged, rel=1e-3)


def test_tokens_a_second_and_peak_memory(workshop, tmp_path):
    settings = ["sampling.stop_at_eos=false", f"model.name={workshop}/bidirectional", "training.max_steps=2"]
    _, sampled, reused = lines(train(workshop, tmp_path / "rl", *settings) / "metrics.jsonl")
    assert sampled["tokens_per_second"] * sampled["seconds/rollout"] == pytest.approx(3 * 3 * 10)
    assert "tokens_per_second" not in reused and reused["flops_per_second"] == reused["flops_per_second/update"] > 0
    assert reused["peak_memory_gb"] >= 0.9 * psutil.Process().memory_info().rss / 1e9
    _, line, _ = lines(train(workshop, tmp_path / "sft", *settings, verb="sft") / "metrics.jsonl")
    assert line["tokens_per_second"] * line["seconds/update"] == pytest.approx(3 * 10)
