"""The policy losses without a ratio, and the choice among all losses. Each gives a loss for each completion.

They are SPG (https://github.com/facebookresearch/SPG) and wd1 (https://github.com/xiaohangt/wd1).
"""

from functools import partial

import torch
from torch import Tensor

from rl_dlm.estimators.config import EstimatorConfig
from rl_dlm.estimators.scorer import Scores
from rl_dlm.objectives.config import ObjectiveConfig
from rl_dlm.objectives.custom_loss import CustomLoss
from rl_dlm.objectives.distillation import Distillation
from rl_dlm.objectives.grpo import make_grpo
from rl_dlm.objectives.inputs import LossFunction, LossInputs, Metrics, token_mean
from rl_dlm.user_functions import is_custom


def _upper_bound(scores: Scores, exponent: float) -> Tensor:
    """Computes SPG's U, [plans]: the mean, over tokens masked at least once, of log(sum of weight * p^g) / g."""
    terms = scores.weights.log() + exponent * scores.log_probs
    seen = scores.sum_by_position(torch.ones_like(terms)) > 0
    # A sum of exponentials by token, shifted by each token's largest term so that none underflows.
    token = scores.plan * seen.shape[1] + scores.position
    peaks = terms.new_zeros(seen.numel()).scatter_reduce(0, token, terms.detach(), "amax", include_self=False)
    sums = scores.sum_by_position((terms - peaks[token]).exp())
    logs = sums.masked_fill(~seen, 1).log() + peaks.view_as(seen)
    return logs.sum(1) / (exponent * seen.sum(1).clamp(min=1))


def spg(batch: LossInputs, *, exponent: float, upper_bound_share: float) -> tuple[Tensor, Metrics]:
    """Raises a lower bound on good completions, and lowers a mix with an upper bound on bad ones."""
    lower = batch.new.total()
    upper = _upper_bound(batch.new, exponent) * batch.new.lengths
    score = torch.where(batch.advantages > 0, lower, torch.lerp(lower, upper, upper_bound_share))
    return token_mean(-batch.advantages * score, batch), {}


def wd1(batch: LossInputs) -> tuple[Tensor, Metrics]:
    """Maximises a weighted log-likelihood. Its softmax weights arrive as the advantages."""
    return -batch.advantages * batch.new.total(), {}


def make_loss(config: ObjectiveConfig, estimator: EstimatorConfig, max_new_tokens: int) -> LossFunction:
    """Returns the loss of a resolved `objective` section, which has a `beta` if there is a teacher."""
    if config.beta is None:
        return _policy_loss(config, estimator, max_new_tokens)
    policy_loss = _policy_loss(config, estimator, max_new_tokens) if config.uses_rewards else None
    weight = 0.0 if is_custom(config.name) else config.teacher_weight or 1.0  # a user's loss has the term to use
    return Distillation(policy_loss, weight, config.entropy_weight or 0.0)


def _policy_loss(config: ObjectiveConfig, estimator: EstimatorConfig, max_new_tokens: int) -> LossFunction:
    if is_custom(config.name):
        options = config.resolved_options
        return CustomLoss(config.name, options, 0.0 if "kl_weight" in options else config.kl_weight)
    without_ratio: dict[object, LossFunction] = {
        "spg": partial(spg, exponent=config.exponent, upper_bound_share=config.upper_bound_share),
        "wd1": wd1,
    }
    return without_ratio.get(config.name) or make_grpo(config, estimator, max_new_tokens)
