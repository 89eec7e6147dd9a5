"""Compares estimators on one model and one set of rollouts. docs/variance.md defines each figure."""

import time
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rl_dlm.errors import UserError
from rl_dlm.estimators.chunking import chunk, count_positions
from rl_dlm.estimators.config import BLOCK_ELBO, PAIR_OPTIONS, EstimatorConfig
from rl_dlm.estimators.plan import Plan, Response
from rl_dlm.estimators.planning import function_for, plan_group
from rl_dlm.estimators.scorer import Scorer
from rl_dlm.evaluation.intervals import Interval, mean_interval
from rl_dlm.methods.crocodil.sampler import GuidedRollout
from rl_dlm.methods.crocodil.scorer import GuidedScorer
from rl_dlm.models.diffusion_lm import DiffusionLM
from rl_dlm.models.spec import DiffusionSpec
from rl_dlm.objectives.advantages import standardized
from rl_dlm.rollout.rollout import Cache, Rollout

MAX_ENUMERATED_BLOCK = 4
REFERENCE_VIEWS = 16
_PAIR = {"views": 2, "mirrored": True}
DEFAULT_ESTIMATORS: tuple[Any, ...] = (
    "random_block",
    "full_block",
    {"shared": True},
    {"shared": True, "options": {"stratified": True}},
    {"shared": True, "options": {"focus": 0.4}},
    {"name": "random_block", "options": {"views": 2}},
    {"options": {"views": 2}},
    {"options": _PAIR},
    {"shared": True, "options": _PAIR},
    {"shared": True, "options": _PAIR | {"stratified": True}},
    {"shared": True, "options": PAIR_OPTIONS},
    "sequence",
    {"name": "sequence", "options": {"complementary": True}},
    "quadrature",
    "mean_field",
    "coupled",
    "spg_block",
    "trajectory",
)
CACHED_ESTIMATORS: tuple[dict[str, Any], ...] = (
    {"name": "random_block"},
    {"name": "full_block"},
    {"shared": True, "options": PAIR_OPTIONS},
    {"name": "trajectory"},
)
"""Join the defaults, with the recipe's cache, if it samples through one."""


@dataclass(frozen=True)
class Estimate:
    estimates: np.ndarray  # [completions]
    gradient: Tensor  # [parameters]
    plans: Sequence[Plan]
    positions: int
    seconds: float


class GradedRollouts:
    """Graded rollouts, and the on-policy GRPO gradient that an estimator gives for them."""

    def __init__(self, scorer: Scorer, rollouts: Sequence[Rollout], advantages: np.ndarray, size: int) -> None:
        self.scorer = scorer
        responses = [Response.from_rollout(scorer.model.spec, rollout) for rollout in rollouts]
        self.groups = [responses[first : first + size] for first in range(0, len(responses), size)]
        self.coefficients = advantages / np.array([len(response) for response in responses]) / len(responses)
        self.parameters = [parameter for parameter in scorer.model.parameters() if parameter.requires_grad]

    def plans(self, config: EstimatorConfig, seed: int, repeat: int) -> list[Plan]:
        return [plan for i, group in enumerate(self.groups) for plan in plan_group(config, group, (seed, repeat, i))]

    def draw(self, config: EstimatorConfig, seed: int, repeat: int) -> Estimate:
        started = time.perf_counter()
        plans = self.plans(config, seed, repeat)
        estimates = self.scorer(plans).total()
        parts = torch.autograd.grad(
            estimates @ estimates.new_tensor(self.coefficients), self.parameters, materialize_grads=True
        )
        gradient = torch.cat([part.flatten().float() for part in parts]).cpu()
        seconds = time.perf_counter() - started
        positions = sum(map(count_positions, chunk(plans, self.scorer.positions_per_pass)))
        return Estimate(estimates.detach().double().cpu().numpy(), gradient, plans, positions, seconds)


class RunningVariance:
    """Turns a stream of independent draws into uncorrelated unbiased estimates of their total variance.

    These are Welford's increments (Helmert's contrasts), so only the running mean is held.
    """

    def __init__(self) -> None:
        self.count, self.mean = 0, torch.zeros(())
        self.terms: list[float] = []

    def add(self, draw: Tensor) -> None:
        self.count += 1
        change = draw - self.mean
        self.mean = self.mean + change / self.count
        if self.count > 1:
            self.terms.append(float(change.square().sum()) * (self.count - 1) / self.count)

    def variance(self, scale: float = 1.0) -> Interval:
        value, low, high = mean_interval(np.array(self.terms) * scale)
        return Interval(value, low and max(low, 0.0), high)

    def squared_norm_of_mean(self) -> float:
        """Estimates it without bias, by taking off what the draws' variance adds to their mean."""
        return float(self.mean.square().sum()) - self.variance()[0] / self.count


def _reference(batch: GradedRollouts, cache: Cache, any_order: bool, seed: int) -> tuple[Estimate, np.ndarray]:
    """Computes the ELBO, its gradient, and for each completion the variance C V that drawing blocks at random adds."""
    exact = batch.groups[0][0].block_size <= MAX_ENUMERATED_BLOCK
    many = {"views": REFERENCE_VIEWS, "mirrored": True, "stratified": True}
    name, options = ("exact", {}) if exact else ("full_block", many)
    config = EstimatorConfig(name=name, cache=cache, any_order=any_order, options=options)
    draw = batch.draw(config, seed, 0)
    with torch.no_grad():
        scores = batch.scorer(draw.plans)
    by_position = scores.sum_by_position(scores.weights * scores.log_probs).cpu().numpy()
    between = []
    for row, plan in zip(by_position, draw.plans, strict=True):
        means = [row[block - plan.response.prompt_length].sum() for block in plan.response.blocks]
        between.append(len(means) * np.var(means))
    return draw, np.array(between)


def _measure(
    batch: GradedRollouts, config: EstimatorConfig, reference: Estimate, between: float, repeats: int, seed: int
) -> dict[str, Any]:
    estimates, gradients = RunningVariance(), RunningVariance()
    series: dict[str, list[float]] = {name: [] for name in ("bias", "cosine", "views", "positions", "seconds")}
    count = len(reference.estimates)
    for repeat in range(1, repeats + 1):
        draw = batch.draw(config, seed, repeat)
        estimates.add(torch.from_numpy(draw.estimates))
        gradients.add(draw.gradient)
        series["bias"].append(float(np.mean(draw.estimates - reference.estimates)))
        series["cosine"].append(float(torch.cosine_similarity(draw.gradient, reference.gradient, dim=0, eps=1e-30)))
        series["views"].append(sum(len(plan.views) for plan in draw.plans) / count)
        series["positions"].append(draw.positions / count)
        series["seconds"].append(draw.seconds)
    quantity = config.estimator.quantity
    row: dict[str, Any] = {"estimator": config.label, "quantity": quantity, "unbiased": quantity == BLOCK_ELBO}
    variance = estimates.variance(1 / count)
    row |= variance.columns("variance") | gradients.variance().columns("gradient_variance")
    if quantity == BLOCK_ELBO:
        share = between / config.resolved_options["views"] if config.name == "random_block" else 0.0
        within = Interval(*(edge if edge is None else max(edge - share, 0.0) for edge in variance))  # type: ignore[arg-type]
        row |= within.columns("variance_within") | {"variance_between": share}
    for name, values in series.items():
        row |= mean_interval(values).columns(name)
    return row


def estimators_for(spec: DiffusionSpec, chosen: Sequence[Any] | None) -> list[EstimatorConfig]:
    """Checks the chosen estimators against the model. With none chosen, returns the default ones that it takes."""
    if spec.mask_id is None:
        raise UserError(
            "This model has no mask token, and so no ELBO to measure estimators against. To compare its two "
            "estimators by what they learn, run `rl-dlm sweep` with --grid estimator.name=full_block,trajectory."
        )
    configs = list(map(EstimatorConfig.model_validate, DEFAULT_ESTIMATORS if chosen is None else chosen))
    if chosen is None:
        return [each for each in configs if each.estimator.blockwise or not spec.causal_prefix]
    for each in configs:
        function_for(each, spec)
    return configs


def measure_estimators(
    batch: GradedRollouts, estimators: Sequence[Any], repeats: int, seed: int
) -> Iterator[dict[str, Any]]:
    configs = {config.label: config for config in map(EstimatorConfig.model_validate, estimators)}
    if repeats < 3:
        raise UserError(f"repeats is {repeats}, but a variance with an interval needs at least 3.")
    # A model under a cache has an ELBO of its own, and so has one that takes any order.
    elbos = {(config.cache, config.any_order) for config in configs.values()}
    references = {elbo: _reference(batch, *elbo, seed) for elbo in elbos}
    for config in configs.values():
        reference, between = references[config.cache, config.any_order]
        yield _measure(batch, config, reference, float(between.mean()), repeats, seed)


def compare_estimators(
    model: DiffusionLM,
    rollouts: Sequence[Rollout],
    rewards: Sequence[float | None],
    group_size: int,
    estimators: Sequence[str | Mapping[str, Any]] = DEFAULT_ESTIMATORS,
    temperature: float = 1.0,
    repeats: int = 16,
    seed: int = 0,
) -> list[dict[str, Any]]:
    """Returns a row of figures for each estimator, as `rl-dlm variance --json` prints them.

    `rollouts` are prompt-major groups, as `generate` returns them, sampled at `temperature`, with one reward each.
    Gradients are taken over the model's trainable parameters.
    """
    if not rollouts or len(rewards) != len(rollouts) or group_size < 2 or len(rollouts) % group_size:
        raise UserError("Give whole groups of at least 2 rollouts, and one reward for each rollout.")
    if not temperature > 0:
        raise UserError(f"temperature is {temperature}, but a likelihood needs one above 0.")
    scorer = (GuidedScorer if isinstance(rollouts[0], GuidedRollout) else Scorer)(model, temperature)
    advantages = np.array(rewards, dtype=float)
    for group in advantages.reshape(-1, group_size):
        graded = ~np.isnan(group)
        group[graded], group[~graded] = standardized(group[graded]), 0
    batch = GradedRollouts(scorer, rollouts, advantages, group_size)
    chosen = estimators_for(model.spec, None if estimators is DEFAULT_ESTIMATORS else estimators)
    return list(measure_estimators(batch, chosen, repeats, seed))
