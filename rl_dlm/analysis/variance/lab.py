"""The variance comparison on a recipe's own model, prompts and rewards."""

import sys
from collections.abc import Sequence
from statistics import median
from typing import Any

import numpy as np

from rl_dlm.analysis.meter import clock
from rl_dlm.analysis.variance.estimators import (
    CACHED_ESTIMATORS,
    GradedRollouts,
    RunningVariance,
    estimators_for,
    measure_estimators,
)
from rl_dlm.data.load import load_rows
from rl_dlm.episodes.episode import grade
from rl_dlm.episodes.sampling import EpisodeSource
from rl_dlm.errors import UserError
from rl_dlm.estimators.config import EstimatorConfig
from rl_dlm.estimators.scorer import make_scorer
from rl_dlm.methods.dsl.config import SdeConfig
from rl_dlm.models.activation_checkpointing import checkpoint_activations
from rl_dlm.models.checkpoints.load import load_model
from rl_dlm.models.lora import add_lora, lora_config
from rl_dlm.models.merging import lora_merged
from rl_dlm.models.spec import DiffusionSpec
from rl_dlm.randomness import generator
from rl_dlm.recipe.config import Recipe
from rl_dlm.recipe.resolve import resolve
from rl_dlm.rewards.grader import Grader
from rl_dlm.rollout.sampler import make_sampler
from rl_dlm.training.rl.credit import give_advantages


def _chosen(estimators: Sequence[Any] | None, recipe: Recipe, spec: DiffusionSpec) -> list[EstimatorConfig]:
    cache = recipe.sampling.cache
    cached = [each | {"cache": cache} for each in CACHED_ESTIMATORS if cache != "exact"]
    chosen = estimators_for(spec, estimators or [*estimators_for(spec, None), *cached, recipe.estimator])
    for each in chosen:
        each.check_sampling(recipe.sampling)
    return chosen


def _over_fresh_batches(
    config: EstimatorConfig, batches: Sequence[GradedRollouts], rollout_seconds: float, seed: int, first_repeat: int
) -> dict[str, Any]:
    """Measures the variance that rollouts and masks cause together, and what it costs."""
    spread, seconds = RunningVariance(), []
    for repeat, batch in enumerate(batches, first_repeat):
        draw = batch.draw(config, seed, repeat)
        spread.add(draw.gradient)
        seconds.append(rollout_seconds + draw.seconds)
    return {
        **spread.variance().columns("total_gradient_variance"),
        "squared_gradient_norm": spread.squared_norm_of_mean(),
        "total_seconds": median(seconds),
        **spread.variance(median(seconds)).columns("variance_times_seconds"),
    }


def run_lab(recipe: Recipe, estimators: Sequence[Any] | None, repeats: int, fresh: int) -> list[dict[str, Any]]:
    """Measures the estimators on one batch; with `fresh` more batches of rollouts, also the total gradient variance."""
    recipe = resolve(recipe, "train")
    config = recipe.training
    if isinstance(recipe.sampling.method, SdeConfig):
        raise UserError(
            "An Euler rollout's density is exact, so there are no estimators to compare. Remove sampling.sde."
        )
    if recipe.turns:
        raise UserError("Estimators are compared on completions of one turn. Set turns=null.")
    if recipe.teacher:
        raise UserError("Estimators are compared on a policy gradient alone. Set teacher=null and objective=grpo.")
    seed, size = config.seed, recipe.rl.group_size
    named = list(map(EstimatorConfig.model_validate, estimators or ()))  # a mistake shows before the model loads
    rows = load_rows(recipe.data, "train")
    rows = [rows[index] for index in generator("data order", (seed, 0, 0)).permutation(len(rows))]
    with Grader(recipe.rewards, config.on_reward_error) as grader:
        grader.check(rows)
        model = load_model(**recipe.model.model_dump())
        configs = {each.label: each for each in _chosen(named, recipe, model.spec)}
        grader.load(model.device, model.dtype)
        if recipe.lora is not None:
            add_lora(model, lora_config(model, recipe.lora), seed)
        if config.activation_checkpointing:
            checkpoint_activations(model.backbone)
            model.train().switch_dropout_off()
        examples = (source := EpisodeSource(model, recipe.data)).examples(rows)[: config.prompts_per_step]
        sampler = make_sampler(model, recipe.sampling, grouped=True)
        scorer = make_scorer(model, recipe.sampling, config.positions_per_pass)
        rollout_seconds = []

        def batch(number: int) -> GradedRollouts:
            keys = [(seed, number + 1, index) for index in range(len(examples))]
            started = clock(model.device)
            with lora_merged(model):
                groups = source.sample(sampler, dict(zip(keys, examples, strict=True)), size)
            rollout_seconds.append(clock(model.device) - started)
            grade(grader, groups)
            episodes = [episode for group in groups for episode in group]
            give_advantages(groups, np.array([episode.reward for episode in episodes], float), recipe)
            if any(np.ptp(episode.token_advantages) for episode in episodes):
                raise UserError("Estimators are compared under one advantage for each completion, and not by token.")
            advantages = np.array([episode.advantage for episode in episodes])
            return GradedRollouts(scorer, [episode.reply for episode in episodes], advantages, size)

        fixed = batch(0)
        if not fixed.coefficients.any():
            print(
                "No group's rewards differ, so every gradient is zero. Raise training.prompts_per_step.",
                file=sys.stderr,
            )
        results = []
        for row in measure_estimators(fixed, list(configs.values()), repeats, seed):
            results.append(row)
            print(f"{len(results)}/{len(configs)}  {row['estimator']}", file=sys.stderr)
        batches = [batch(number) for number in range(1, fresh + 1)]
    for row in results if batches else ():
        row |= _over_fresh_batches(configs[row["estimator"]], batches, median(rollout_seconds), seed, repeats + 1)
    return results


def best_for_its_cost(rows: Sequence[dict[str, Any]]) -> dict[str, Any] | None:
    """Finds the unbiased estimator with the least variance times cost, which averaging estimates leaves unchanged."""
    rivals = [row for row in rows if row["unbiased"] and row["gradient_variance"] > 0 and row["estimator"] != "exact"]
    return min(rivals, key=lambda row: row["gradient_variance"] * row["positions"], default=None)
