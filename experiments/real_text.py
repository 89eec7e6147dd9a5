"""DSL's correction and CRoCoDiL's autoencoder on ModernBERT-base, with GSM8K's questions as English text."""

import json
from pathlib import Path

import numpy as np
import yaml

from experiments._harness import Experiment, Row, evaluations, start
from rl_dlm import decode_latents, encode_latents, load_model
from rl_dlm.data.load import load_rows
from rl_dlm.evaluation.evaluate import evaluate
from rl_dlm.evaluation.intervals import mean_interval
from rl_dlm.recipe.load import load_recipe

METHODS = {
    "dsl": {
        "objective": {"name": "dsl", "tied": True, "beta": 2},
        "sampling": {"max_new_tokens": 64, "block_size": 1},
        "eval": {"measures": ["correction"], "sampling": {"max_new_tokens": 1}},
    },
    "crocodil": {
        "objective": {
            "name": "autoencoder",
            "encoder": "sentence-transformers/all-MiniLM-L6-v2",
            "registers": 8,
            "latent_width": 128,
            "new_learning_rate": 1e-3,
            "cosine": 0.9,
            "full_mask_share": 0.5,
        },
        "sampling": {"max_new_tokens": 40, "block_size": 40, "steps_per_block": 4, "temperature": 0},
    },
}


def recipe_file(experiment: Experiment, method: str) -> Path:
    hub = {"name": "openai/gsm8k", "config": "main"}
    files = {"train": "train.jsonl", "eval": "test.jsonl"}
    sources = {key: str(experiment.data.absolute() / name) if experiment.data else hub for key, name in files.items()}
    recipe = {
        "model": {"name": "answerdotai/ModernBERT-base"},
        "lora": {"r": 16},
        "data": {"task": "text", **sources, "columns": {"text": "question"}},
        "training": {"prompts_per_step": 8, "learning_rate": 3e-4, "lr_scheduler_type": "linear", "warmup_steps": 10},
    }
    recipe["training"] |= {"max_steps": 100 if method == "dsl" else 400, "save_steps": 400}
    recipe["data"]["max_eval_rows"] = 200 if method == "dsl" else 400  # of which those that fit the canvas count
    path = experiment.folder / f"{method}.yaml"
    path.write_text(yaml.safe_dump(json.loads(json.dumps(recipe | METHODS[method]))))
    return path


def correction(experiment: Experiment, file: Path, run: Path, seed: int) -> Row:
    reports = evaluate(load_recipe(file, [f"training.seed={seed}"]), run / "eval", [str(run / "final")])
    return {
        row["role"]: {key: row[key] for key in row if key.startswith(("fix", "clean", "corrected"))} for row in reports
    }


def reconstruction(experiment: Experiment, file: Path, run: Path, seed: int) -> Row:
    """The loss with every token masked, and the share of a text's distinct words that decoding brings back."""
    recipe, model = load_recipe(file), load_model(run / "final")
    texts = [row["completion"] for row in load_rows(recipe.data, "eval")]
    texts = [
        t for t in texts if len(model.tokenizer.encode(t, add_special_tokens=False)) <= recipe.sampling.max_new_tokens
    ]
    latents, result, recalls = encode_latents(model, texts, recipe.sampling), {}, {}
    for name, chosen in (("right", latents), ("other", latents.roll(1, 0)), ("no", latents[:, :0])):
        pairs = zip(texts, decode_latents(model, chosen, recipe.sampling), strict=True)
        words = ((set(text.lower().split()), set(rollout.text.lower().split())) for text, rollout in pairs)
        recalls[name] = np.array([len(wanted & got) / len(wanted) for wanted, got in words])
        result[name] = mean_interval(recalls[name]).columns("words_recovered")
        result[name]["loss"] = evaluations(run, f"eval/loss_{name}_latent")[-1]
    return (
        result | mean_interval(recalls["right"] - recalls["other"]).columns("right_minus_other") | {"texts": len(texts)}
    )


def one_run(experiment: Experiment, method: str, seed: int) -> Row:
    file = recipe_file(experiment, method)
    run = experiment.train("sft", str(file), f"{method}-{seed}", seed)
    return (correction if method == "dsl" else reconstruction)(experiment, file, run, seed)


if __name__ == "__main__":
    experiment = start("real-text", __doc__, [0], data=True)
    jobs = [(method, seed) for method in METHODS for seed in experiment.seeds]
    results = experiment.map(one_run, jobs)
    experiment.summarise(
        {f"{method}, seed {seed}": result for (method, seed), result in zip(jobs, results, strict=True)}
    )
