"""The variance lab's tables: the demo's recipe, a bidirectional model, and the converted SmolLM2 on GSM8K.

The last needs runs/smollm2-gsm8k-sft, from `rl-dlm sft smollm2-gsm8k-sft`.
"""

from pathlib import Path

from experiments._harness import Experiment, Row, start
from rl_dlm.analysis.plots import plot_variance
from rl_dlm.analysis.variance_lab import run_lab
from rl_dlm.recipe import load_recipe

PAIR = {"views": 2, "mirrored": True}
FEW = [
    "random_block",
    "full_block",
    {"shared": True, "options": {"focus": 0.8}},
    {"name": "random_block", "options": {"views": 2}},
    {"shared": True, "options": PAIR},
    {"shared": True, "options": PAIR | {"focus": 0.8}},
]


def one_table(experiment: Experiment, name: str, seed: int) -> list[Row]:
    if name == "smollm2":
        files = [f"data.train={experiment.data.absolute() / 'train.jsonl'}"] if experiment.data else []
        settings = [*files, "training.prompts_per_step=1", f"training.seed={seed}"]
        rows = run_lab(load_recipe("smollm2-gsm8k", [*settings, "objective.group_size=4"]), FEW, repeats=8, fresh=4)
    else:
        model = experiment.train("sft", "sudoku-tiny-sft", f"{name}-{seed}", seed, f"model.attention={name}")
        recipe = load_recipe("sudoku-tiny", [f"model.name={model / 'final'}", f"training.seed={seed}"])
        rows = run_lab(recipe, None, *((32, 16) if name == "block_causal" else (12, 6)))
    plot_variance(rows, experiment.folder / f"{name}-{seed}.png")
    return rows


if __name__ == "__main__":
    experiment = start("variance", __doc__, [0], data=True)
    names = ["block_causal", "bidirectional", *["smollm2"] * Path("runs/smollm2-gsm8k-sft/final").exists()]
    jobs = [(name, seed) for name in names for seed in experiment.seeds]
    tables = experiment.map(one_table, jobs)
    experiment.summarise({f"{name}, seed {seed}": rows for (name, seed), rows in zip(jobs, tables, strict=True)})
