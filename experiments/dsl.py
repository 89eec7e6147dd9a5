"""DSL on a small grammar, against equal extra masking and against random token replacement."""

from pathlib import Path

import numpy as np
import torch

from experiments._harness import Experiment, Row, evaluations, over_seeds, pick, start
from rl_dlm import load_model
from rl_dlm.data.load import load_rows
from rl_dlm.estimators.plan import Plan
from rl_dlm.estimators.scorer import Scorer
from rl_dlm.evaluation import text_measures
from rl_dlm.methods.dsl.correction import laid_out, ordinary_ids
from rl_dlm.recipe.load import load_recipe

RECIPE = "dsl-tiny"
PASSES = (5, 9, 17)
ETAS = [0.05, 0.3, 1.0]
# A setting whose samples are less distinct than this on the validation split has collapsed.
LEAST_DISTINCT = 0.9
TEXT = "eval.measures=[length, repetition, distinct]"
SAMPLED = "eval.sampling.temperature=1"
FIGURES = ("reward", "words", "repetition", "distinct_texts", "seconds")
RL = [
    "objective={name: grpo, group_size: 8}",
    "estimator=trajectory",
    "sampling.temperature=1",
    SAMPLED,
    "sampling.sde={solver: euler, passes: 5}",
    "training.learning_rate=2e-4",
    "training.prompts_per_step=16",
    "training.warmup_steps=5",
    "training.max_steps=40",
]


def unmasking(steps: int, order: str = "random") -> str:
    return f"sampling={{max_new_tokens: 32, block_size: 32, steps_per_block: {steps}, order: {order}, batch_size: 512}}"


@torch.no_grad()
def masking_each_position(run: Path, seed: int) -> Row:
    """Correction for a model that was never trained on visible tokens: a pass for each position, with it masked."""
    recipe, model = load_recipe(RECIPE), load_model(run / "final")
    rows = load_rows(recipe.data, "eval")
    clean = [laid_out(model, model.tokenizer.encode(row["prompt"]), row["completion"], recipe.sampling) for row in rows]
    broken = text_measures.corrupted(model, clean, recipe.eval.corruption, seed)
    picks = Scorer(model).likeliest([Plan(r, [r.view([i], 1.0) for i in r.positions]) for r in broken])[0].numpy()
    given = np.concatenate([response.tokens[response.positions] for response in broken])
    mended = np.where(np.isin(picks, ordinary_ids(model)), picks, given).reshape(len(rows), -1)
    return text_measures.correction_rates(clean, broken, mended)


def sde(experiment: Experiment, model: Path, seed: int, solver: str, passes: int) -> Row:
    """At the eta with the best validation validity among those that keep their diversity."""
    setting = f"sampling.sde={{solver: {solver}, passes: {passes}}}"
    tried = experiment.evaluate(
        RECIPE, model, seed, setting, TEXT, "data.eval_split=validation", sweep=("sde.eta", ETAS)
    )
    eta = max(tried, key=lambda row: (row["distinct_texts"] >= LEAST_DISTINCT, row["reward"]))["value"]
    return pick(experiment.evaluate(RECIPE, model, seed, setting, TEXT, f"sampling.sde.eta={eta}")[0], *FIGURES) | {
        "eta": eta
    }


def one_seed(experiment: Experiment, seed: int) -> Row:
    base = experiment.train("sft", "grammar-tiny-sft", f"base-{seed}", seed)
    arms = {
        "masking": ["objective=null", unmasking(1)],
        "dsl": [],
        "replacement": ["objective=replacement", unmasking(1)],
    }
    models = {
        name: experiment.train("sft", RECIPE, f"{name}-{seed}", seed, *arm, model=base) for name, arm in arms.items()
    }
    correction = {name: experiment.evaluate(RECIPE, model, seed, unmasking(1))[0] for name, model in models.items()}
    correction["masking, each position in turn"] = masking_each_position(models["masking"], seed)
    generation: Row = {}
    for passes in PASSES:
        rows = generation[f"{passes} passes"] = {
            s: sde(experiment, models["dsl"], seed, s, passes) for s in ("heun", "euler")
        }
        for name, order in (("masking", "random"), ("masking", "confidence"), ("dsl", "random")):
            (report,) = experiment.evaluate(RECIPE, models[name], seed, unmasking(passes, order), TEXT, SAMPLED)
            rows[f"unmasking, {name}, {order}"] = pick(report, *FIGURES)
    rl = experiment.train("train", RECIPE, f"rl-{seed}", seed, *RL, model=models["dsl"])
    before, after = (
        pick(experiment.evaluate(RECIPE, m, seed, *RL[2:4], TEXT)[0], *FIGURES) for m in (models["dsl"], rl)
    )
    return {
        "correction": {name: pick(row, "fix_rate", "clean_kept") for name, row in correction.items()},
        "generation": generation,
        "rl": {"before": before, "after": after, "change": float(np.diff(evaluations(rl, "eval/reward"))[0])},
    }


if __name__ == "__main__":
    experiment = start("dsl", __doc__, [0, 1, 2])
    summary = over_seeds(experiment.map(one_seed, [(seed,) for seed in experiment.seeds]))
    references = [row["completion"] for row in load_rows(load_recipe(RECIPE).data, "eval")]
    headline = {key: cell["mean"] for key, cell in summary["correction"]["dsl"].items()}
    experiment.summarise(headline | summary | {"data": text_measures.length(references)})
