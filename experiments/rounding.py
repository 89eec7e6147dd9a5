"""Whether bfloat16 rollouts follow a LoRA policy at the 8B recipes' rank and learning rate.

After 50 and 200 steps, the sampler's change in log-probability is regressed on the float32 policy's. A slope of 1 keeps
all of the update. The baseline merges by rounding to the nearest bfloat16.
"""

from pathlib import Path
from typing import Any

import numpy as np
import torch
import yaml
from scipy.stats import bootstrap

from experiments._harness import Experiment, Row, start
from rl_dlm import SamplingConfig, generate, load_model
from rl_dlm.data.load import load_rows
from rl_dlm.estimators.config import EstimatorConfig
from rl_dlm.estimators.plan import Response
from rl_dlm.estimators.planning import plan_group
from rl_dlm.estimators.scorer import Scorer
from rl_dlm.models.checkpoints.export import export_model
from rl_dlm.recipe.config import Recipe
from rl_dlm.recipe.load import load_recipe

STEPS, TOKENS = (50, 200), 10_240
LIKE_8B = ["model.dtype=bfloat16", "lora={r: 128, alpha: 64}", "training.learning_rate=3e-6", "training.max_steps=200"]
LIKE_8B += ["training.save_steps=50", "training.lr_scheduler_type=constant", "training.warmup_steps=0"]
SUBJECTS = ["The river", "My neighbour", "A good teacher", "The old bridge", "Our team", "This winter", "The engine"]


def characters(completions: list[str], **_: Any) -> list[float]:
    return [float(len(text)) for text in completions]


def sudoku(experiment: Experiment, seed: int) -> tuple[str, Path]:
    """The demo's recipe, from its warm start stored in bfloat16."""
    base = experiment.folder / f"sudoku-base-{seed}"
    if not (base / "final/config.json").exists():
        warm = experiment.train("sft", "sudoku-tiny-sft", f"sudoku-sft-{seed}", seed)
        export_model(str(warm / "final"), base / "final", dtype="bfloat16")
    return "sudoku-tiny", base


def smollm2(experiment: Experiment, seed: int) -> tuple[str, Path]:
    """SmolLM2, paid for long words. In blocks of one token it needs no conversion."""
    base, prompts = experiment.folder / "smollm2-base", experiment.folder / "prompts.csv"
    if not (base / "final/config.json").exists():
        settings = {"attention": "block_causal", "block_size": 1, "mask_token": "<empty_output>"}
        export_model("HuggingFaceTB/SmolLM2-135M-Instruct", base / "final", **settings)
    prompts.write_text("\n".join(["prompt", *SUBJECTS]))
    recipe = {
        "model": {"name": str(base / "final")},
        "data": {"train": str(prompts), "chat": False},
        "rewards": [f"{__file__}:characters"],
        "sampling": {"max_new_tokens": 8, "temperature": 0.9},
        "objective": {"group_size": 4},
        "training": {"prompts_per_step": 1},
    }
    (experiment.folder / "smollm2.yaml").write_text(yaml.safe_dump(recipe))
    return str(experiment.folder / "smollm2.yaml"), base


def slope(x: np.ndarray, y: np.ndarray) -> Row:
    """Regresses [rollouts, tokens] y on x. The 95% interval resamples whole rollouts."""

    def fit(rows: np.ndarray) -> float:
        return np.polyfit(x[rows].ravel(), y[rows].ravel(), 1)[0]

    rows = np.arange(len(x))
    low, high = bootstrap((rows,), fit, n_resamples=1000, method="percentile", rng=0).confidence_interval
    return {"slope": fit(rows), "low": low, "high": high}


@torch.no_grad()
def measure(recipe: Recipe, base: Path, checkpoint: Path, seed: int) -> Row:
    temperature = recipe.sampling.temperature
    config = SamplingConfig(max_new_tokens=16, temperature=temperature, order="random", stop_at_eos=False)
    rows = load_rows(recipe.data, "train")
    prompts = [rows[index % len(rows)]["prompt"] for index in range(TOKENS // 16 // 8)]

    model = load_model(checkpoint, dtype="bfloat16")  # the weights that the run's sampler had
    rollouts = generate(model, prompts, config, samples=8, seed=seed)
    responses = [Response.from_rollout(model.spec, rollout) for rollout in rollouts]
    plans = plan_group(EstimatorConfig(name="trajectory"), responses, (0, 0, 0))

    def replay(model: Any) -> np.ndarray:
        scores = Scorer(model, temperature, 2048)(plans)
        return scores.sum_by_position(scores.log_probs)[:, :16].numpy()

    policy = load_model(checkpoint, dtype="float32")
    after, sampled = replay(policy), np.array([rollout.log_probs[:16] for rollout in rollouts])
    change = after - replay(load_model(base / "final", dtype="float32"))
    before = replay(load_model(base / "final", dtype="bfloat16"))
    for rounded, exact in zip(model.parameters(), policy.parameters(), strict=True):
        rounded.copy_(exact)
    nearest = replay(model)
    return {
        "tokens": change.size,
        "policy_change": float(change.std()),
        "sampler": slope(change, sampled - before) | {"distance": float(np.abs(sampled - after).mean())},
        "nearest": slope(change, nearest - before) | {"distance": float(np.abs(nearest - after).mean())},
    }


def both_steps(experiment: Experiment, name: str, seed: int) -> list[Row]:
    recipe, base = {"sudoku": sudoku, "smollm2": smollm2}[name](experiment, seed)
    run = experiment.train("train", recipe, f"{name}-{seed}", seed, *LIKE_8B, model=base)
    rows = [measure(load_recipe(recipe), base, run / f"checkpoint-{step}", seed) for step in STEPS]
    return [{"model": name, "seed": seed, "step": step, **row} for step, row in zip(STEPS, rows, strict=True)]


if __name__ == "__main__":
    experiment = start("rounding", __doc__, [0, 1, 2])
    jobs = [*(("sudoku", seed) for seed in experiment.seeds), ("smollm2", experiment.seeds[0])]
    experiment.summarise({"rows": [row for rows in experiment.map(both_steps, jobs) for row in rows]})
