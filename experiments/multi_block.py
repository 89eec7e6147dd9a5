"""A converted SmolLM2 writes orders as JSON: MultiTF and MultiBD, against teacher forcing and our default sampler.

Thresholds are chosen on validation orders. Test orders see only those, and the recipe's own.
"""

from dataclasses import replace
from pathlib import Path

from experiments._harness import (
    FASTEST_DTYPE,
    Experiment,
    Row,
    best_threshold,
    evaluations,
    first_texts,
    over_seeds,
    pace,
    pick,
    start,
)
from rl_dlm.analysis.plots import plot_sweep
from rl_dlm.recipe.load import load_recipe

RECIPE, TOLERANCE = "smollm2-multi-block", 0.01
THRESHOLDS = (0.7, 0.8, 0.9, 0.95, 0.98, 0.995)
VALIDATION_ROWS, TEST_ROWS, ROWS_ALONE = 150, 400, 30
NO_EVALUATION = [FASTEST_DTYPE, "data.max_eval_rows=0"]
FIGURES = ("accuracy", "accuracy_low", "accuracy_high", "passes", "tokens_per_pass", "seconds")
TRAININGS = {
    "teacher_forcing": ["objective=null"],
    "multi_tf": [],
    "blocks_of_16": ["objective=null", "model.block_size=16"],
}
DECODERS = {
    "default": "sampling.multi_block=null",
    "paper": "sampling.multi_block.add_threshold=0.1",
    "always_full": "sampling.multi_block.add_threshold=null",
}
BASELINE, HEADLINE = ("teacher_forcing", "default"), ("multi_tf", "always_full")
ARMS = [BASELINE, HEADLINE]
# These run on the first seed alone.
CONTROLS = [("multi_tf", "paper"), ("teacher_forcing", "always_full"), ("blocks_of_16", "default")]
RL = ["objective={name: grpo, group_size: 4}", "estimator=trajectory", "sampling.temperature=1"]
RL += ["training.max_steps=4", "training.prompts_per_step=4", "training.learning_rate=1e-4", "training.warmup_steps=0"]


def _base(experiment: Experiment) -> Path:
    return experiment.train("sft", "smollm2-orders-sft", "base", 0, *NO_EVALUATION)


def converted(experiment: Experiment) -> Row:
    return {"last_loss": evaluations(_base(experiment), "loss")[-1]}


def _model(experiment: Experiment, training: str, seed: int) -> Path:
    # Another seed than the conversion's, whose batches and masks it would otherwise repeat.
    settings = [*NO_EVALUATION, *TRAININGS[training]]
    return experiment.train("sft", RECIPE, f"{training}-{seed}", seed + 1, *settings, model=_base(experiment))


def trained(experiment: Experiment, training: str, seed: int) -> Row:
    return pace(_model(experiment, training, seed))


def validation(experiment: Experiment, training: str, decoder: str, seed: int) -> list[Row]:
    settings = [FASTEST_DTYPE, DECODERS[decoder], f"data.max_eval_rows={VALIDATION_ROWS}"]
    model = _model(experiment, training, seed)
    rows = experiment.evaluate(RECIPE, model, 0, *settings, sweep=("threshold", THRESHOLDS))
    return [pick(row, "swept", "value", *FIGURES) for row in rows]


def test(experiment: Experiment, training: str, decoder: str, seed: int, threshold: float) -> Row:
    """Evaluates in batches, and then times some orders one at a time, when a pass has little arithmetic."""
    model = _model(experiment, training, seed)
    settings = [FASTEST_DTYPE, DECODERS[decoder], f"sampling.threshold={threshold}", "data.eval_split=test"]
    (row,) = experiment.evaluate(RECIPE, model, 0, *settings, f"data.max_eval_rows={TEST_ROWS}")
    one_at_a_time = [f"data.max_eval_rows={ROWS_ALONE}", "sampling.batch_size=1"]
    (alone,) = experiment.evaluate(RECIPE, model, 0, *settings, *one_at_a_time)
    figures = {"threshold": threshold, "seconds_alone": alone["seconds"] / ROWS_ALONE}
    return figures | pick(row, *FIGURES) | {"samples": first_texts(row)}


def rl(experiment: Experiment, seed: int) -> Row:
    model = _model(experiment, "multi_tf", seed)
    run = experiment.train("train", RECIPE, f"rl-{seed}", seed, *NO_EVALUATION, *RL, model=model)
    return {key: evaluations(run, key) for key in ("sampler_gap", "reward", "tokens_per_pass")}


def _against(baseline: Row, row: Row) -> Row:
    ratios = {f"{key}_ratio": row[key] / baseline[key] for key in ("tokens_per_pass", "seconds", "seconds_alone")}
    return row | ratios | {"accuracy_change": row["accuracy"] - baseline["accuracy"]}


def _at_recipe_threshold(experiment: Experiment) -> Row:
    threshold = load_recipe(RECIPE).sampling.threshold
    pairs = [experiment.map(test, [(*arm, seed, threshold) for seed in experiment.seeds]) for arm in ARMS]
    return {"baseline": over_seeds(pairs[0]), "multi_block": over_seeds(list(map(_against, *pairs)))}


def main() -> None:
    experiment = replace(start("multi-block", __doc__, [0, 1, 2]), keep=True)
    first = experiment.seeds[0]
    jobs = [(*arm, seed) for arm in ARMS for seed in experiment.seeds] + [(*arm, first) for arm in CONTROLS]
    experiment.map(converted, [()])
    runs = list(dict.fromkeys((training, seed) for training, _, seed in jobs))
    paces = {f"{name}-{seed}": row for (name, seed), row in zip(runs, experiment.map(trained, runs), strict=True)}
    curves = dict(zip(jobs, experiment.map(validation, jobs), strict=True))
    least = {seed: max(row["accuracy"] for row in curves[*BASELINE, seed]) - TOLERANCE for seed in experiment.seeds}
    chosen = [(*job, best_threshold(curve, least[job[2]])) for job, curve in curves.items()]
    tests = dict(zip(jobs, experiment.map(test, chosen), strict=True))
    rows = {job: _against(tests[*BASELINE, job[2]], row) for job, row in tests.items()}
    arms = {", ".join(arm): over_seeds([rows[*arm, seed] for seed in experiment.seeds]) for arm in ARMS}
    shown = {"default sampler": curves[*BASELINE, first], "multi-block": curves[*HEADLINE, first]}
    plot_sweep(shown, experiment.folder / "curves.png")
    experiment.summarise(
        {key: arms[", ".join(HEADLINE)][key]["mean"] for key in ("tokens_per_pass_ratio", "accuracy_change")}
        | arms
        | {", ".join(arm): rows[*arm, first] for arm in CONTROLS}
        | {"at_recipe_threshold": _at_recipe_threshold(experiment)}
        | {"training": paces, "rl": experiment.map(rl, [(first,)])[0]}
    )


if __name__ == "__main__":
    main()
