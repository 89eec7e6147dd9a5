"""Caches, orders and estimators for a bidirectional model, by what RL learns with each, and in what time.

Every arm runs on validation rows. The bundled one is then tested once beside exact rollouts, at equal steps and at
equal seconds. Accuracy is greedy, under the exact sampler unless it is called cached. Run it on a quiet machine.
"""

from math import ceil
from pathlib import Path

from experiments._harness import Experiment, Row, evaluations, over_seeds, start, training_seconds
from rl_dlm.analysis.variance.lab import run_lab
from rl_dlm.recipe.load import load_recipe

PAIR = "name: full_block, shared: true, options: {views: 2, mirrored: true, focus: 0.4}"
TRAJECTORY = "name: trajectory"
HALF = TRAJECTORY + ", options: {steps: HALF}"
UNCERTAIN_HALF = TRAJECTORY + ", options: {steps: HALF, most_uncertain: true}"
# The cache, the order and the estimator.
ARMS = {
    "exact": ("exact", "random", PAIR),
    "pair": ("dual", "random", PAIR),
    "trajectory": ("dual", "random", TRAJECTORY),
    "uncertain_half": ("dual", "random", UNCERTAIN_HALF),
    "half": ("dual", "random", HALF),
    "top_probability_trajectory": ("dual", "top_probability", TRAJECTORY),
    "top_probability_uncertain_half": ("dual", "top_probability", UNCERTAIN_HALF),
    "prefix_pair": ("prefix", "random", PAIR),
}
BUNDLED, VALIDATION_SEEDS = "pair", (100, 101)
LAB, FRESH_BATCHES = ["training.prompts_per_step=8", "objective.group_size=8"], 48
COMMON = ["objective.updates_per_batch=2", "training.save_steps=1000", "eval.sampling.cache=exact"]
SUMS = ["data.options.length=8", "sampling.max_new_tokens=16", "sampling.block_size=2"]
# For each task: its warm start's recipe and overrides, then the RL run's steps, its block size and its overrides.
TASKS = {
    "sudoku": (["sudoku-tiny-sft"], 120, 4, ["training.learning_rate=7e-4"]),
    "running_sum": (
        [
            "running-sum-tiny-sft",
            *SUMS,
            "data.options.validation_rows=100",
            "eval.stop_at_accuracy=0.3",
            "training.eval_steps=4",
        ],
        60,
        2,
        [
            "data={task: running_sum, options: {train_rows: 5000, test_rows: 1000}}",
            "rewards=[{name: match, options: {partial: true}}]",
            *SUMS,
            "sampling.temperature=0.9",
            "training.prompts_per_step=16",
            "training.learning_rate=5e-4",
            "training.warmup_steps=4",
        ],
    ),
}


def warm_start(experiment: Experiment, task: str) -> Path:
    recipe, *overrides = TASKS[task][0]
    return experiment.train("sft", recipe, f"{task}/warm-start", 0, "model.attention=bidirectional", *overrides)


def settings(task: str, arm: str, split: str) -> list[str]:
    (cache, order, estimator), (*_, block_size, overrides) = ARMS[arm], TASKS[task]
    estimator = estimator.replace("HALF", str(block_size // 2))
    chosen = [f"sampling.cache={cache}", f"sampling.order={order}", f"estimator={{{estimator}, cache: {cache}}}"]
    return [*COMMON, *overrides, *chosen, f"data.eval_split={split}"]


def one_run(experiment: Experiment, task: str, arm: str, split: str, seed: int, steps: int) -> Row:
    overrides = [*settings(task, arm, split), f"training.max_steps={steps}", "training.eval_steps=null"]
    name, model = f"{task}/{split}/{arm}-{steps}-steps-{seed}", experiment.folder / task / "warm-start"
    folder = experiment.train("train", "sudoku-tiny", name, seed, *overrides, model=model)
    (before, after), gaps = evaluations(folder), evaluations(folder, "cache_gap")
    result = {"before": before, "accuracy": after, "steps": steps, "seconds": training_seconds(folder)}
    if gaps:
        (cached,) = experiment.evaluate("sudoku-tiny", folder, seed, *overrides, f"eval.sampling.cache={ARMS[arm][0]}")
        result |= {"cached_accuracy": cached["accuracy"], "cache_gap": sum(gaps) / len(gaps)}
    return result


def validate(experiment: Experiment) -> Row:
    jobs = [
        (task, arm, "validation", seed, TASKS[task][1]) for seed in VALIDATION_SEEDS for task in TASKS for arm in ARMS
    ]
    results = list(zip(jobs, experiment.map(one_run, jobs), strict=True))
    return {
        task: {arm: over_seeds([result for job, result in results if job[:2] == (task, arm)]) for arm in ARMS}
        for task in TASKS
    }


def test(experiment: Experiment, task: str) -> Row:
    seeds, steps = experiment.seeds, TASKS[task][1]
    results = experiment.map(
        one_run, [(task, arm, "test", seed, steps) for seed in seeds for arm in ("exact", BUNDLED)]
    )
    exact, cached = results[::2], results[1::2]
    share = sum(result["seconds"] for result in cached) / sum(result["seconds"] for result in exact)
    # A run of its own, with its whole schedule, and rounded up to whole batches.
    shorter = experiment.map(one_run, [(task, "exact", "test", seed, 2 * ceil(share * steps / 2)) for seed in seeds])
    for result, same_steps, same_seconds in zip(cached, exact, shorter, strict=True):
        result["ahead_at_equal_steps"] = result["accuracy"] - same_steps["accuracy"]
        result["ahead_at_equal_seconds"] = result["accuracy"] - same_seconds["accuracy"]
    return {"exact": over_seeds(exact), "exact_in_equal_seconds": over_seeds(shorter), BUNDLED: over_seeds(cached)}


def variances(experiment: Experiment, task: str, block_size: int | None = None) -> Row:
    """The variance lab at the warm start, on each sampler's own rollouts, as shares of exact `random_block`'s.

    With another `block_size`, which also sets the steps of a block, only the bundled arm is measured beside that.
    """
    model, rows = f"model.name={experiment.folder / task / 'warm-start/final'}", {}
    lab = [*LAB, f"sampling.block_size={block_size or TASKS[task][2]}"]
    arms = {name: load_recipe("sudoku-tiny", [model, *settings(task, name, "validation"), *lab]) for name in ARMS}
    for cache in ("exact", "dual"):
        recipes = [recipe for name, recipe in arms.items() if ARMS[name][:2] == (cache, "random")]
        plain = [{"name": name, "cache": cache} for name in ("random_block", "full_block")]
        estimators = [*plain, *(recipe.estimator for recipe in recipes)]
        if block_size:
            estimators = ["random_block" if cache == "exact" else arms[BUNDLED].estimator]
        rows |= {row["estimator"]: row for row in run_lab(recipes[0], estimators, 3, FRESH_BATCHES)}
    base = rows["random_block"]
    for row in rows.values():
        row["share"] = row["variance_times_seconds"] / base["variance_times_seconds"]
        row["share_at_equal_norm"] = row["share"] * base["squared_gradient_norm"] / row["squared_gradient_norm"]
    return rows


if __name__ == "__main__":
    experiment = start("caches", __doc__, range(5))
    experiment.map(warm_start, [(task,) for task in TASKS])
    summary = {"validation": validate(experiment), "test": {task: test(experiment, task) for task in TASKS}}
    jobs = [*((task,) for task in TASKS), ("sudoku", 8), ("sudoku", 16)]
    summary["variance"] = dict(zip(map(str, jobs), experiment.map(variances, jobs), strict=True))
    experiment.summarise(summary)
