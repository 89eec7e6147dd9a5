"""When the health line fires, on real runs that go well and on runs that are made to go wrong."""

import shlex
from dataclasses import replace
from itertools import chain
from pathlib import Path

from experiments._harness import Experiment, Row, evaluations, over_seeds, start
from rl_dlm.evaluation.evaluate import evaluate
from rl_dlm.recipe.load import load_recipe
from rl_dlm.runs.folder import RunFolder, step_of
from rl_dlm.runs.health import Health
from rl_dlm.runs.signs import Signs
from rl_dlm.training.from_recipe import run

SHORT = ["training.max_steps=100", "training.lr_scheduler_type=constant", "training.save_steps=10"]
SHORT += ["training.eval_steps=20", "data.eval_split=validation"]
HOT = ["training.learning_rate=1e-2", "training.warmup_steps=40", "training.max_steps=60"]
SORTING = ["data.eval_split=validation", "data.max_eval_rows=100", "training.save_total_limit=null"]
# A recipe, and its overrides. A Sudoku run starts from the warm start of its own seed, as the demo does.
ARMS = {
    "demo": ("sudoku-tiny", []),
    "small_batch": ("sudoku-tiny", ["training.prompts_per_step=4", "training.learning_rate=3e-4"]),
    "rate_0": ("sudoku-tiny", [*SHORT, "training.learning_rate=0"]),
    "rate_5e-3": ("sudoku-tiny", [*SHORT, "training.learning_rate=5e-3"]),
    "rate_2e-2": ("sudoku-tiny", [*SHORT, "training.learning_rate=2e-2"]),
    "hot": ("sudoku-tiny", [*SHORT, *HOT, "training.eval_steps=null", "training.save_total_limit=2"]),
    "cold_sampler": ("sudoku-tiny", [*SHORT, "sampling.temperature=0.05", "sampling.order=top_probability"]),
    "sorting": ("smollm2-sorting", SORTING),
    "sorting_rate_1e-2": ("smollm2-sorting", [*SORTING, "training.learning_rate=1e-2", "training.max_steps=32"]),
}


def trained(experiment: Experiment, arm: str, seed: int) -> Path:
    recipe, settings = ARMS[arm]
    warm_start = experiment.train("sft", f"{recipe}-sft", f"{recipe}-sft-{seed}", seed)
    return experiment.train("train", recipe, f"{arm}-{seed}", seed, *settings, model=warm_start)


def one_run(experiment: Experiment, arm: str, seed: int) -> Row:
    """Replays a run's metrics, and gives its alarms and the highest level that each sign reached."""
    folder = RunFolder(trained(experiment, arm, seed))
    health, levels = Health(folder), dict[str, float]()
    signs = Signs(health.recipe)
    for line in folder.read_metrics():
        for sign in chain(
            signs.of_batch(line) if "reward" in line else (), signs.of_evaluation(line) if "eval/rows" in line else ()
        ):
            levels[sign.name] = max(levels.get(sign.name, 0), round(sign.level, 2))
    alarms = [{"step": each.step, "sign": each.sign.name, "good_step": each.good_step} for each in health.alarms]
    return {"accuracy": evaluations(folder.path), "alarms": alarms, "levels": levels}


def rescue(experiment: Experiment, seed: int) -> Row:
    """Gives the command of the first health line, as docs/steering.md does. Accuracies are on the test puzzles."""
    health = Health(RunFolder(hot := trained(experiment, "hot", seed)))
    words = shlex.split(health.describe(health.alarms[0]).partition("Go on with: ")[2])
    checkpoint, fork = Path(words[words.index("--resume-from") + 1]), experiment.folder / f"rescued-{seed}"
    run(load_recipe(hot / "recipe.yaml", [words[-1], f"training.output_dir={fork}"]), "train", True, False, checkpoint)
    models = {"checkpoint": checkpoint, "collapsed": hot / "final", "rescued": fork / "final"}
    figures = {
        name: evaluate(load_recipe("sudoku-tiny", [f"model={model}"]), fork / "eval")[0]["accuracy"]
        for name, model in models.items()
    }
    gain = figures["rescued"] - figures["checkpoint"]
    return figures | {"gain": gain, "alarm_step": health.alarms[0].step, "checkpoint_step": step_of(checkpoint)}


if __name__ == "__main__":
    experiment = replace(start("health", __doc__, [0, 1, 2], arms=list(ARMS)), keep=True)
    summary = {arm: experiment.map(one_run, [(arm, seed) for seed in experiment.seeds]) for arm in experiment.arms}
    if "hot" in summary:
        summary["rescue"] = over_seeds(experiment.map(rescue, [(seed,) for seed in experiment.seeds]))
    experiment.summarise(summary)
