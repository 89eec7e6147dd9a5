"""The bundled JustGRPO, ForkGRPO and VRPO recipes on a tiny task: does each one learn?

An arm keeps its recipe's order, threshold, estimator and objective. The model, the data and the sizes are the toy's.
"""

import json
from pathlib import Path

from experiments._harness import Experiment, Row, evaluations, over_seeds, start, training_seconds
from rl_dlm import SamplingConfig, generate, load_model
from rl_dlm.data.load import load_rows
from rl_dlm.recipe.load import load_recipe

ATTENTION = {
    "justgrpo-gsm8k": "bidirectional",
    "justgrpo-fast-gsm8k": "bidirectional",
    "justgrpo-block-math": "block_causal",
    "forkgrpo-gsm8k": "bidirectional",
    "vrpo-ultrafeedback": "bidirectional",
}
TASK = "data={task: running_sum, options: {length: 8, train_rows: 5000, validation_rows: 200, test_rows: 1000}}"
CANVAS = ["sampling.max_new_tokens=16", "sampling.block_size=2", "sampling.batch_size=512"]
TOY = [
    *CANVAS,
    "model={dtype: float32}",
    "lora={r: 16}",
    "rewards=[{name: match, options: {partial: true}}]",
    "eval.sampling={temperature: 0, order: confidence, threshold: null}",
    "training={prompts_per_step: 16, learning_rate: 5e-4, lr_scheduler_type: linear, warmup_steps: 4, max_steps: 60}",
]


def warm_start(experiment: Experiment, attention: str) -> Path:
    stop = ["data.eval_split=validation", "eval.stop_at_accuracy=0.3", "training.eval_steps=4"]
    shape = [f"model.attention={attention}", "model.block_size=2"]
    return experiment.train("sft", "running-sum-tiny-sft", attention, 0, TASK, *CANVAS, *shape, *stop)


def write_pairs(experiment: Experiment, split: str) -> Path:
    """Pairs each right answer with a wrong one that the warm start gives, where it gives one in four tries."""
    data = load_recipe("running-sum-tiny-sft", [TASK, "data.eval_split=" + split.replace("train", "test")]).data
    rows, path = load_rows(data, "train" if split == "train" else "eval")[:2000], experiment.folder / f"{split}.jsonl"
    sampling = SamplingConfig(max_new_tokens=16, order="confidence", batch_size=512)
    rollouts = generate(load_model(experiment.folder / "bidirectional/final"), [r["prompt"] for r in rows], sampling, 4)
    with path.open("w") as file:
        for index, row in enumerate(rows):
            for wrong in [each.text for each in rollouts[4 * index : 4 * index + 4] if each.text != row["answer"]][:1]:
                print(json.dumps(row | {"chosen": row["answer"], "rejected": wrong}), file=file)
    return path


def one_run(experiment: Experiment, recipe: str, split: str, seed: int) -> Row:
    on_pairs, folder = recipe.startswith("vrpo"), experiment.folder
    data = [TASK, f"data.eval_split={split}", "objective.group_size=4"]
    if on_pairs:
        data = [f"data={{train: {folder}/train.jsonl, eval: {folder}/{split}.jsonl}}"]
    settings = [*TOY, *data, f"model.name={folder / ATTENTION[recipe] / 'final'}"]
    name = f"{split}/{recipe}-{seed}"
    places = [f"training.output_dir={folder / name}", f"training.seed={seed}"]
    run = experiment.train("sft" if on_pairs else "train", recipe, name, seed, *settings, *places)
    result: Row = {"seconds": training_seconds(run)}
    for metric in ("accuracy", *(("preference_accuracy", "likelihood_accuracy") if on_pairs else ())):
        before, after = evaluations(run, f"eval/{metric}")
        result[metric] = {"before": before, "after": after, "gain": after - before}
    return result


if __name__ == "__main__":
    experiment = start("rl-methods", __doc__, [0, 1, 2])
    experiment.map(warm_start, [(attention,) for attention in set(ATTENTION.values())])
    experiment.map(write_pairs, [("train",), ("test",)])
    jobs = [(recipe, "test", seed) for recipe in ATTENTION for seed in experiment.seeds]
    results = list(zip(jobs, experiment.map(one_run, jobs), strict=True))
    experiment.summarise({name: over_seeds([each for job, each in results if job[0] == name]) for name in ATTENTION})
