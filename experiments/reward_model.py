"""RL against a real classifier: ModernBERT-base ends sentences, and DistilBERT's SST-2 sentiment logit is the reward.

The held-out prompts are about other subjects than the training ones. A second start continues the first.
"""

import json
from dataclasses import replace

import yaml

from experiments._harness import Experiment, Row, evaluations, over_seeds, start, training_seconds

SUBJECTS = {
    "train": "movie plot acting book hotel meal concert game service script ending show trip class album phone",
    "eval": "museum coffee lecture garden novel flight soundtrack restaurant",
}
OPENINGS = ("The {} was", "I thought the {}", "Honestly, this {}", "After an hour, the {}", "My friend said the {}")
CLASSIFIER = {
    "model": "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
    "label": "POSITIVE",
    "add_special_tokens": True,
}
RECIPE = {
    "model": "answerdotai/ModernBERT-base",
    "lora": {"r": 8},
    "data": {split: f"{split}.jsonl" for split in SUBJECTS},
    "rewards": [{"name": "reward_model", "options": CLASSIFIER}],
    "sampling": {"max_new_tokens": 6, "block_size": 6, "steps_per_block": 3, "order": "random"},
    "estimator": "trajectory",
    "objective": {"group_size": 4},
    "training": {"max_steps": 24, "prompts_per_step": 4, "learning_rate": 1e-3, "eval_steps": 12},
    "eval": {"samples": 2},
}


def write_inputs(experiment: Experiment) -> None:
    for split, subjects in SUBJECTS.items():
        rows = ({"prompt": opening.format(subject)} for subject in subjects.split() for opening in OPENINGS)
        (experiment.folder / f"{split}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (experiment.folder / "recipe.yaml").write_text(yaml.safe_dump(RECIPE))


def one_run(experiment: Experiment, seed: int) -> Row:
    folder = experiment.train("train", str(experiment.folder / "recipe.yaml"), f"seed-{seed}", seed)
    before, *_, after = evaluations(folder, "eval/reward")
    return {"before": before, "after": after, "gain": after - before, "seconds": training_seconds(folder)}


if __name__ == "__main__":
    experiment = replace(start("reward-model", __doc__, [0, 1, 2]), keep=True)
    write_inputs(experiment)
    experiment.summarise(over_seeds(experiment.map(one_run, [(seed,) for seed in experiment.seeds])))
