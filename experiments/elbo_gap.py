"""Does the ELBO's gap explain why sorting collapses in random order? With blocks of 4 it can be enumerated.

Two short runs sample in random order, and differ in whether their ELBO also takes the orders in which a block's first
token comes later. Their checkpoints are measured on their own samples for validation problems.
"""

from collections import defaultdict
from dataclasses import replace
from itertools import groupby, permutations
from pathlib import Path
from statistics import fmean

import numpy as np
import torch
from scipy.special import logsumexp

from experiments._comparison import warm_start
from experiments._harness import Experiment, Row, start
from experiments.pretrained import RECIPE
from rl_dlm import generate, load_model
from rl_dlm.analysis.runs import read_metrics
from rl_dlm.data.load import load_rows
from rl_dlm.episodes.examples import encode_rows
from rl_dlm.estimators.config import EstimatorConfig
from rl_dlm.estimators.plan import Plan, Response
from rl_dlm.estimators.planning import plan_group
from rl_dlm.estimators.scorer import Scorer
from rl_dlm.evaluation.intervals import mean_interval
from rl_dlm.recipe.load import load_recipe

STEPS, EVERY, COMPLETIONS = 20, 10, 16
SETTINGS = [
    "sampling.order=random",
    "data.max_eval_rows=0",
    "training.eval_steps=null",
    "training.lr_scheduler_type=constant",
    "training.learning_rate=8e-4",
    f"training.max_steps={STEPS}",
    f"training.save_steps={EVERY // 2}",
    "training.save_total_limit=null",
]
ARMS = {"any_order": ["estimator.any_order=true"], "first_token_first": []}


def _gaps(plan: Plan, log_probs: np.ndarray) -> Row:
    """Computes a completion's log-likelihood under the random-order sampler, and how far below it each ELBO lies."""
    mask, values = plan.response.spec.mask_id, iter(log_probs)
    figures: dict[str, float] = defaultdict(float)
    for first, views in groupby(plan.views, key=lambda view: view.start):
        given = {(tuple(view.ids == mask), at - first): next(values) for view in views for at in view.scored}
        size = plan.response.block_size
        paths = {
            order: sum(given[tuple(i in order[step:] for i in range(size)), order[step]] for step in range(size))
            for order in permutations(range(size))
        }
        taken = [value for order, value in paths.items() if order[0] == 0]
        likelihood = logsumexp(taken) - np.log(len(taken))
        figures["log_likelihood"] += likelihood
        figures["gap_first_token_first"] += likelihood - fmean(taken)
        figures["gap_any_order"] += likelihood - fmean(paths.values())
    return figures


@torch.no_grad()
def _measure(folder: Path) -> Row:
    recipe = load_recipe(RECIPE, ["sampling.order=random", "data.eval_split=validation"])
    model = load_model(folder)
    prompts = [
        ids for _, ids, _ in encode_rows(load_rows(recipe.data, "eval")[:COMPLETIONS], model.tokenizer, recipe.data)
    ]
    responses = [Response.from_rollout(model.spec, each) for each in generate(model, prompts, recipe.sampling)]
    plans = plan_group(EstimatorConfig(name="exact", any_order=True), responses, (0, 0, 0))
    scores = Scorer(model, recipe.sampling.temperature)(plans)
    rows = [_gaps(plan, each.numpy()) for plan, each in zip(plans, scores.split_by_plan(scores.log_probs), strict=True)]
    return {name: mean_interval([row[name] for row in rows])._asdict() for name in rows[0]}


def before(experiment: Experiment) -> Row:
    return _measure(warm_start(experiment, RECIPE) / "final")


def one_run(experiment: Experiment, arm: str, seed: int) -> Row:
    folder = experiment.train(
        "train", RECIPE, f"{arm}-{seed}", seed, *SETTINGS, *ARMS[arm], model=warm_start(experiment, RECIPE)
    )
    lines = read_metrics(folder)
    curves = {key: [round(line[key], 3) for line in lines] for key in ("reward", "accuracy", "entropy", "grad_norm")}
    return curves | {f"step {step}": _measure(folder / f"checkpoint-{step}") for step in range(EVERY, STEPS + 1, EVERY)}


if __name__ == "__main__":
    experiment = replace(start("elbo-gap", __doc__, [0], arms=list(ARMS)), keep=True)
    (at_start,) = experiment.map(before, [()])
    jobs = [(arm, seed) for seed in experiment.seeds for arm in experiment.arms]
    runs = zip(jobs, experiment.map(one_run, jobs), strict=True)
    experiment.summarise({"before": at_start} | {f"{arm}, seed {seed}": run for (arm, seed), run in runs})
