"""A converted SmolLM2 learns to sort from a causal teacher, from that teacher's text, or by RL, in equal time."""

import json
import time
from pathlib import Path
from statistics import mean

from experiments._harness import FASTEST_DTYPE, Experiment, Row, over_seeds, pick, training_seconds
from rl_dlm import SamplingConfig, generate, load_model
from rl_dlm.analysis.runs import read_metrics
from rl_dlm.data.load import load_rows
from rl_dlm.recipe.load import load_recipe
from rl_dlm.training.metrics.usage import step_seconds

RECIPE, SECONDS, RATES = "smollm2-distill", 120, (5e-4, 1e-3, 2e-3, 4e-3)
ARMS = ("forward_kl", "reverse_kl", "teacher_text", "rl")
TEXTS, TIMED_STEPS = 256, 5
NO_EVALUATION = [FASTEST_DTYPE, "data.max_eval_rows=0", "training.eval_steps=null"]


def teacher(experiment: Experiment) -> Path:
    return experiment.train("sft", "smollm2-sorting-teacher", "teacher", 0, *NO_EVALUATION)


def student(experiment: Experiment) -> Path:
    return experiment.train("sft", "smollm2-sorting-sft", "sorting-start", 0, *NO_EVALUATION)


def teacher_text(experiment: Experiment) -> tuple[Path, float]:
    """Returns the file of the teacher's greedy answers to training prompts, and the seconds that they took."""
    file, timing = experiment.folder / "teacher_text.jsonl", experiment.folder / "teacher_text_seconds.json"
    if not timing.exists():
        prompts = [row["prompt"] for row in load_rows(load_recipe(RECIPE).data, "train")[:TEXTS]]
        model, started = load_model(teacher(experiment) / "final"), time.perf_counter()
        rollouts = generate(model, prompts, SamplingConfig(max_new_tokens=12, temperature=0))
        seconds = time.perf_counter() - started
        rows = ({"prompt": prompt, "completion": each.text} for prompt, each in zip(prompts, rollouts, strict=True))
        file.write_text("".join(json.dumps(row) + "\n" for row in rows))
        timing.write_text(json.dumps(seconds))
    return file, json.loads(timing.read_text())


def _train(experiment: Experiment, arm: str, name: str, seed: int, *overrides: str) -> Path:
    settings, start = [*NO_EVALUATION, "training.warmup_steps=3", *overrides], student(experiment)
    if arm == "rl":
        settings += ["training.prompts_per_step=4", "training.save_steps=100"]
        return experiment.train("train", "smollm2-sorting", name, seed, *settings, model=start)
    if arm == "teacher_text":
        data = f"data={{train: {teacher_text(experiment)[0]}, chat: false}}"
        settings = [data, "rewards=[]", "training.prompts_per_step=8", *settings]
        return experiment.train("sft", "smollm2-sorting-sft", name, seed, *settings, model=start)
    settings += [f"teacher.name={teacher(experiment) / 'final'}", f"objective.beta={int(arm == 'reverse_kl')}"]
    return experiment.train("train", RECIPE, name, seed, *settings, model=start)


def _preparation(experiment: Experiment, arm: str) -> float:
    return teacher_text(experiment)[1] if arm == "teacher_text" else 0


def steps_in_time(experiment: Experiment, arm: str) -> int:
    """Times a few steps after the first, and returns how many fit beside the writing of the teacher's text."""
    folder = _train(experiment, arm, f"{arm}-timed", 0, f"training.max_steps={TIMED_STEPS + 1}")
    return round((SECONDS - _preparation(experiment, arm)) / mean(map(step_seconds, read_metrics(folder)[1:])))


def _trained(experiment: Experiment, arm: str, rate: float, steps: int, seed: int) -> Path:
    settings = [f"training.learning_rate={rate}", f"training.max_steps={steps}"]
    return _train(experiment, arm, f"{arm}-{rate}-{steps}-{seed}", seed, *settings)


def _tested(experiment: Experiment, folder: Path, *overrides: str) -> Row:
    (report,) = experiment.evaluate(RECIPE, folder, 0, FASTEST_DTYPE, *overrides)
    return pick(report, "accuracy", "accuracy_low", "accuracy_high")


def sorting_start(experiment: Experiment, role: str) -> Row:
    return _tested(experiment, (teacher if role == "teacher" else student)(experiment))


def sorting_validation(experiment: Experiment, arm: str, rate: float, steps: int) -> Row:
    """Tries a rate, and says how many steps would have filled the time."""
    folder = _trained(experiment, arm, rate, steps, 0)
    accuracy = _tested(experiment, folder, "data.eval_split=validation", "data.max_eval_rows=100")["accuracy"]
    filling = steps * (SECONDS - _preparation(experiment, arm)) / training_seconds(folder)
    return {"accuracy": accuracy, "steps": round(filling)}


def sorting_run(experiment: Experiment, arm: str, rate: float, steps: int, seed: int) -> Row:
    folder = _trained(experiment, arm, rate, steps, seed)
    seconds = training_seconds(folder) + _preparation(experiment, arm)
    return {"accuracy": _tested(experiment, folder)["accuracy"], "seconds": round(seconds)}


def peak_memory(experiment: Experiment, taught: bool) -> float:
    """Returns the resident GB of three steps of RL, with or without the teacher's term. It needs a fresh process."""
    settings = [f"teacher={teacher(experiment) / 'final'}"] if taught else []
    folder = _train(experiment, "rl", f"memory-{taught}", 0, "training.max_steps=3", *settings)
    return read_metrics(folder)[-1]["peak_memory_gb"]


def _tuned(experiment: Experiment, arm: str, steps: int) -> Row:
    tried = dict(zip(RATES, experiment.map(sorting_validation, [(arm, rate, steps) for rate in RATES]), strict=True))
    accuracies = {rate: row["accuracy"] for rate, row in tried.items()}
    rate = max(RATES, key=accuracies.__getitem__)
    return {"rate": rate, "steps": tried[rate]["steps"], "validation_by_rate": accuracies}


def summary(experiment: Experiment) -> Row:
    roles = ("teacher", "student")
    result: Row = dict(zip(roles, experiment.map(sorting_start, [(role,) for role in roles]), strict=True))
    alone, taught = (experiment.map(peak_memory, [(each,)])[0] for each in (False, True))
    result["peak_memory_gb"] = {"alone": alone, "with_teacher": taught}
    steps = experiment.map(steps_in_time, [(arm,) for arm in ARMS])
    tuned = {arm: _tuned(experiment, arm, count) for arm, count in zip(ARMS, steps, strict=True)}
    jobs = [(arm, tuned[arm]["rate"], tuned[arm]["steps"], seed) for arm in ARMS for seed in experiment.seeds]
    runs = list(zip(jobs, experiment.map(sorting_run, jobs), strict=True))
    return result | {arm: tuned[arm] | over_seeds([run for job, run in runs if job[0] == arm]) for arm in ARMS}
