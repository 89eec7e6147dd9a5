"""When the health line fires, on real runs that go well and on runs that are made to go wrong."""

from dataclasses import replace
from pathlib import Path

from experiments._harness import Experiment, Row, evaluations, start

SHORT = ["training.max_steps=100", "training.lr_scheduler_type=constant", "training.save_steps=10"]
SHORT += ["training.eval_steps=20", "data.eval_split=validation"]
SORTING = ["data.eval_split=validation", "data.max_eval_rows=100", "training.save_total_limit=null"]
# A recipe, and its overrides. A Sudoku run starts from the warm start of its own seed, as the demo does.
ARMS = {
    "demo": ("sudoku-tiny", []),
    "small_batch": ("sudoku-tiny", ["training.prompts_per_step=4", "training.learning_rate=3e-4"]),
    "rate_0": ("sudoku-tiny", [*SHORT, "training.learning_rate=0"]),
    "rate_5e-3": ("sudoku-tiny", [*SHORT, "training.learning_rate=5e-3"]),
    "rate_2e-2": ("sudoku-tiny", [*SHORT, "training.learning_rate=2e-2"]),
    "cold_sampler": ("sudoku-tiny", [*SHORT, "sampling.temperature=0.05", "sampling.order=top_probability"]),
    "sorting": ("smollm2-sorting", SORTING),
    "sorting_rate_1e-2": ("smollm2-sorting", [*SORTING, "training.learning_rate=1e-2", "training.max_steps=32"]),
}


def trained(experiment: Experiment, arm: str, seed: int) -> Path:
    recipe, settings = ARMS[arm]
    warm_start = experiment.train("sft", f"{recipe}-sft", f"{recipe}-sft-{seed}", seed)
    return experiment.train("train", recipe, f"{arm}-{seed}", seed, *settings, model=warm_start)


def one_seed(experiment: Experiment, seed: int, *arms: str) -> Row:
    return {arm: evaluations(trained(experiment, arm, seed)) for arm in arms}


if __name__ == "__main__":
    experiment = replace(start("health", __doc__, [0, 1, 2], arms=list(ARMS)), keep=True)
    experiment.map(one_seed, [(seed, *experiment.arms) for seed in experiment.seeds])
