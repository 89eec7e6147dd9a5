"""The first-hour check: a short form of a recipe's run, and whether it looks right."""

import time
from collections.abc import Sequence

import torch

from rl_dlm.analysis import verdicts
from rl_dlm.analysis.runs import read_metrics
from rl_dlm.recipe.config import Recipe
from rl_dlm.recipe.load import load_recipe
from rl_dlm.recipe.resolve import resolve
from rl_dlm.training.dry_run.findings import findings
from rl_dlm.training.dry_run.gpus import find_gpu
from rl_dlm.training.dry_run.report import dry_run_report
from rl_dlm.training.from_recipe import run
from rl_dlm.training.metrics.usage import GB, peak_bytes
from rl_dlm.training.runtime import Runtime

SHORT_RUN = (
    "training.max_steps=50",
    "training.prompts_per_step=4",
    "training.eval_steps=null",
    "training.output_dir=runs/first-hour",
    "eval.stop_at_accuracy=null",
)
HELD_OUT_ROWS = 200
# By the end of a model's name and the task: the accuracy, and where it is from. docs/sizing.md has the settings.
PUBLISHED = {
    ("LLaDA-8B-Instruct", "gsm8k"): (
        0.786,
        "the authors' figure for 256 tokens in blocks of 8, a token a step (ML-GSAI/LLaDA, EVAL.md)",
    )
}


def short_recipe(name: str, overrides: Sequence[str]) -> Recipe:
    """Loads a recipe as a short run. The user's overrides come last, so they can change that too."""
    rows = [] if load_recipe(name, overrides).data.mix else [f"data.max_eval_rows={HELD_OUT_ROWS}"]
    return resolve(load_recipe(name, [*SHORT_RUN, *rows, *overrides]), "train")


def matmul_flops(device: torch.device, dtype: torch.dtype) -> float:
    """Measures the FLOPs a second of a large matrix product, which is the most that a run could reach here."""
    size, repeats = (8192, 20) if device.type == "cuda" else (256, 5)
    matrix = torch.randn(size, size, generator=torch.Generator().manual_seed(0)).to(device, dtype)
    for _ in range(2):  # the first turn warms up
        started = time.perf_counter()
        for _ in range(repeats):
            product = matrix @ matrix
        product[0, 0].item()  # waits for the device
    return repeats * 2 * size**3 / (time.perf_counter() - started)


def _published(recipe: Recipe, given: float | None) -> tuple[float | None, str]:
    if given is not None:
        return given, "the figure that you gave"
    return PUBLISHED.get((recipe.model.name.rpartition("/")[2], str(recipe.data.task)), (None, ""))


def first_hour(recipe: Recipe, published: float | None = None, overwrite: bool = False) -> list[verdicts.Verdict]:
    """Evaluates, trains and evaluates again in this process, and judges the run. It prints what to expect first."""
    device, dtype = Runtime(recipe.model).placement()
    rate, capacity = matmul_flops(device, dtype), None
    if device.type == "cuda":
        capacity = torch.cuda.get_device_properties(device).total_memory / GB
    own = find_gpu(None)._replace(name=f"device {device}", memory_gb=capacity, flops=rate)
    report = dry_run_report(recipe, "train", overwrite=overwrite, gpu=own)
    print("\n".join(findings(report)))
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)

    folder = run(recipe, "train", overwrite=overwrite)
    lines = read_metrics(folder)
    peak = None if device.type == "cpu" else peak_bytes(device) / GB
    uses_rewards = recipe.rl.uses_rewards
    has_rewards = uses_rewards or bool(recipe.rewards)
    found = [
        has_rewards and verdicts.accuracy(lines, *_published(recipe, published)),
        verdicts.speed(lines, rate),
        verdicts.memory(peak, report.get("memory_gb", {}).get("peak"), capacity),
        verdicts.sampler_gap(lines),
        uses_rewards and verdicts.spread(lines, recipe.training.prompts_per_step),
        has_rewards and verdicts.reward(lines),
        has_rewards and verdicts.accuracy_change(lines),
        recipe.teacher and verdicts.divergence(lines),
    ]
    return [each for each in found if isinstance(each, verdicts.Verdict)]
