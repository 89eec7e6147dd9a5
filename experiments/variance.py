"""The variance lab's tables: the demo's recipe, a bidirectional model, and the converted SmolLM2 on GSM8K.

The last needs runs/smollm2-gsm8k-sft, from `rl-dlm sft smollm2-gsm8k-sft`.
"""

from dataclasses import replace
from pathlib import Path

from experiments._harness import Experiment, Row, over_seeds, start
from rl_dlm.analysis.plots import plot_variance
from rl_dlm.analysis.variance.lab import run_lab
from rl_dlm.recipe.load import load_recipe

PAIR = {"views": 2, "mirrored": True}
FEW = [
    {"name": "random_block"},
    {"name": "full_block"},
    {"shared": True, "options": {"focus": 0.4}},
    {"name": "random_block", "options": {"views": 2}},
    {"shared": True, "options": PAIR},
    {"shared": True, "options": PAIR | {"focus": 0.4}},
]
CANDIDATES = [
    {"name": "random_block", "options": {"views": 2}},
    *({"shared": True, "options": PAIR | more} for more in ({}, {"stratified": True}, {"focus": 0.4}, {"focus": 0.8})),
]
BATCHES = 10
RANDOM = "sampling.order=random"


def warm_start(experiment: Experiment, attention: str, seed: int) -> str:
    """Trains it, and returns the override that names it."""
    model = experiment.train("sft", "sudoku-tiny-sft", f"{attention}-{seed}", seed, f"model.attention={attention}")
    return f"model.name={model / 'final'}"


def over_batches(experiment: Experiment, seed: int) -> Row:
    """The two-view variants' gradient variance as a share of random_block's: one batch does not tell them apart."""
    model, shares = warm_start(replace(experiment, keep=True), "block_causal", seed), []  # the table's own
    for batch in range(1, BATCHES + 1):
        base, *rows = run_lab(
            load_recipe("sudoku-tiny", [model, RANDOM, f"training.seed={100 + batch}"]), CANDIDATES, 16, 0
        )
        shares.append({row["estimator"]: row["gradient_variance"] / base["gradient_variance"] for row in rows})
    return over_seeds(shares)


def one_table(experiment: Experiment, name: str, seed: int) -> list[Row]:
    if name == "smollm2":
        files = [f"data.train={experiment.data.absolute() / 'train.jsonl'}"] if experiment.data else []
        settings = [*files, "model.dtype=bfloat16", "training.prompts_per_step=3", f"training.seed={seed}"]
        settings += ["objective.group_size=4", "training.positions_per_pass=3072", RANDOM]
        estimators = [each | {"any_order": True} for each in FEW]
        rows = run_lab(load_recipe("smollm2-gsm8k", settings), estimators, repeats=8, fresh=4)
    else:
        recipe = load_recipe("sudoku-tiny", [warm_start(experiment, name, seed), RANDOM, f"training.seed={seed}"])
        rows = run_lab(recipe, None, *((32, 16) if name == "block_causal" else (12, 6)))
    plot_variance(rows, experiment.folder / f"{name}-{seed}.png")
    return rows


if __name__ == "__main__":
    experiment = start("variance", __doc__, [0], data=True)
    names = ["block_causal", "bidirectional", *["smollm2"] * Path("runs/smollm2-gsm8k-sft/final").exists()]
    jobs = [(name, seed) for name in names for seed in experiment.seeds]
    tables = experiment.map(one_table, jobs)
    summary: Row = {f"{name}, seed {seed}": rows for (name, seed), rows in zip(jobs, tables, strict=True)}
    experiment.summarise(summary | {"over batches": experiment.map(over_batches, [(s,) for s in experiment.seeds])})
