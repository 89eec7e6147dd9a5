"""GRPO and its variants. Each is a choice of a ratio, a surrogate, weights, a KL term and an average.

Every part works on [completions, length] tensors. What a completion has once is [completions, 1].

The ratio by sequence is ESPO's (https://github.com/ML-GSAI/ESPO), and the mean over tokens DAPO's
(https://arxiv.org/abs/2503.14476).
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from typing import NamedTuple

import torch
from torch import Tensor

from rl_dlm.estimators.config import EstimatorConfig
from rl_dlm.estimators.scorer import Scores
from rl_dlm.objectives.config import ObjectiveConfig, SamplerCorrection
from rl_dlm.objectives.inputs import LossInputs, Metrics, token_mean

# exp() of more than this would only make an infinity out of a ratio that is far outside the clip range anyway.
MAX_LOG_RATIO = 20.0
CISPO_CAP = 5.0


def _exp(log_ratio: Tensor) -> Tensor:
    return log_ratio.clamp(max=MAX_LOG_RATIO).exp()


@dataclass(frozen=True)
class Tokens:
    """A batch, laid out by token."""

    batch: LossInputs
    counts: Tensor
    """How much each token counts in the loss: 1, or 0 on padding. If only some steps are replayed, their weight."""

    @classmethod
    def of(cls, batch: LossInputs, replayed: bool) -> "Tokens":
        scores = batch.new
        counts = (torch.arange(scores.longest, device=scores.lengths.device) < scores.lengths[:, None]).float()
        if replayed:
            counts = torch.zeros_like(counts).index_put((scores.plan, scores.position), scores.weights)
        return cls(batch, counts)

    @property
    def advantages(self) -> Tensor:
        return self.batch.advantages[:, None] if self.batch.credit is None else self.batch.credit

    def log_probs(self, scores: Scores) -> Tensor:
        """Returns each token's log-probability. Under an ELBO only their sum means something."""
        return scores.sum_by_position(scores.weights * scores.log_probs) / self.counts.where(self.counts > 0, 1)

    def total(self, values: Tensor) -> Tensor:
        """Sums over each completion's tokens, into [completions]. What a completion has once counts for all of them."""
        return (values * self.counts).sum(1) if values.shape[1] != 1 else values[:, 0] * self.batch.new.lengths

    def weighted(self, loss: Tensor, weights: Tensor) -> Tensor:
        """Multiplies a loss by weights. One that a completion has once gets their mean over the tokens that count."""
        if loss.shape[1] == 1:
            counted = self.counts.sum(1, keepdim=True)
            weights = (weights.to(loss) * self.counts).sum(1, keepdim=True) / counted.where(counted > 0, 1)
        return loss * weights

    def log_ratio(self, over: Scores) -> Tensor:
        """Returns each token's log-probability now, less that in other scores."""
        return self.log_probs(over.with_log_probs(self.batch.new.log_probs - over.log_probs))


def token_ratio(tokens: Tokens) -> Tensor:
    return _exp(tokens.log_ratio(tokens.batch.old))


def sequence_ratio(tokens: Tokens) -> Tensor:
    """Computes exp((S - S_old) / N), as in GSPO and ESPO.

    Under credit by token, each token has that value and its own gradient: GSPO-token, https://arxiv.org/abs/2507.18071.
    """
    batch = tokens.batch
    ratio = _exp((batch.new.total() - batch.old.total()) / batch.new.lengths)[:, None]
    if batch.credit is None:
        return ratio
    log_probs = tokens.log_probs(batch.new)
    return ratio.detach() * (log_probs - log_probs.detach()).exp()


class Surrogate(NamedTuple):
    loss: Tensor
    clipped: Tensor | None = None


def clipped(ratio: Tensor, tokens: Tokens, *, low: float, high: float, cap: float) -> Surrogate:
    """PPO's loss, with DAPO's separate upper bound, and a cap on the ratio that is not clipped."""
    advantages = tokens.advantages
    unclipped, bounded = ratio.clamp(max=cap) * advantages, ratio.clamp(1 - low, 1 + high) * advantages
    return Surrogate(
        -torch.where(bounded < unclipped, bounded, unclipped), (bounded < unclipped) | (ratio > cap) & (advantages < 0)
    )


def cispo(ratio: Tensor, tokens: Tokens, *, cap: float) -> Surrogate:
    """Weights the log-probability by a capped ratio, so that no token loses its gradient."""
    advantages = tokens.advantages
    loss = -ratio.detach().clamp(max=cap) * advantages * tokens.log_probs(tokens.batch.new)
    return Surrogate(loss, (ratio > cap) & (advantages > 0))


def sapo(ratio: Tensor, tokens: Tokens, *, positive: float, negative: float) -> Surrogate:
    """Puts a sigmoid in place of the clip. Its slope is 1 at a ratio of 1."""
    advantages = tokens.advantages
    temperature = torch.where(advantages > 0, positive, negative)
    return Surrogate(-advantages * 4 / temperature * torch.sigmoid(temperature * (ratio - 1)))


def high_entropy(tokens: Tokens) -> Tensor:
    assert tokens.batch.high_entropy is not None
    return tokens.batch.high_entropy


def sampler_correction(tokens: Tokens, *, config: SamplerCorrection) -> Tensor:
    assert tokens.batch.sampler_log_probs is not None
    gaps = (tokens.log_probs(tokens.batch.old) - tokens.batch.sampler_log_probs) * (tokens.counts > 0)
    weights = _exp(gaps.sum(1, keepdim=True) if config.mode.startswith("sequence") else gaps)
    bounded = weights.clamp(config.clip_min or 0, config.clip_max or torch.inf)
    return bounded if config.mode.endswith("truncate") else weights * (bounded == weights)


def squared_kl(tokens: Tokens, reference: Scores) -> Tensor:
    """Computes (S - S_ref)^2 / 2N, as in ESPO."""
    new = tokens.batch.new
    return ((new.total() - reference.total()) ** 2 / (2 * new.lengths))[:, None]


def k3(tokens: Tokens, reference: Scores) -> Tensor:
    gap = (-tokens.log_ratio(reference)).clamp(max=MAX_LOG_RATIO)
    return gap.exp() - gap - 1


def corrected_k3(tokens: Tokens, reference: Scores) -> Tensor:
    return k3(tokens, reference) * token_ratio(tokens)


def completion_mean(sums: Tensor, batch: LossInputs) -> Tensor:
    return sums / batch.new.lengths


@dataclass(frozen=True)
class Grpo:
    replayed: bool
    """Whether the scores are of the sampler's own steps."""
    ratio: Callable[[Tokens], Tensor]
    surrogate: Callable[[Tensor, Tokens], Surrogate]
    weights: Sequence[Callable[[Tokens], Tensor]]
    kl: Callable[[Tokens, Scores], Tensor]
    kl_weight: float
    average: Callable[[Tensor, LossInputs], Tensor]

    def __call__(self, batch: LossInputs) -> tuple[Tensor, Metrics]:
        tokens = Tokens.of(batch, self.replayed)
        loss, was_clipped = self.surrogate(self.ratio(tokens), tokens)
        if self.weights:
            loss = tokens.weighted(loss, reduce(torch.mul, (weight(tokens) for weight in self.weights)))
        sums, metrics = tokens.total(loss), {} if was_clipped is None else {"clip_share": tokens.total(was_clipped)}
        if batch.reference is not None:
            metrics["kl"] = tokens.total(self.kl(tokens, batch.reference))
            sums = sums + self.kl_weight * metrics["kl"]
        # Metrics use the token mean: Dr. GRPO's constant would distort clip_share.
        mean = completion_mean if self.average is completion_mean else token_mean
        return self.average(sums, batch), {name: mean(values, batch) for name, values in metrics.items()}


def make_grpo(config: ObjectiveConfig, estimator: EstimatorConfig, max_new_tokens: int) -> Grpo:
    """Puts together the variant that the section asks for."""
    ppo = partial(clipped, low=config.clip, high=config.epsilon_high or config.clip, cap=config.delta or torch.inf)
    soft = partial(sapo, positive=config.sapo_temperature_pos, negative=config.sapo_temperature_neg)
    variants: dict[object, tuple[Callable[..., Surrogate], Callable[..., Tensor]]] = {
        "grpo": (ppo, completion_mean),
        "dapo": (ppo, token_mean),
        "dr_grpo": (ppo, lambda sums, _: sums / max_new_tokens),
        "cispo": (partial(cispo, cap=config.epsilon_high or CISPO_CAP), token_mean),
        "sapo": (soft, completion_mean),
    }
    variant = config.variant(estimator)
    surrogate, average = variants[variant.loss_type]
    weights: list[Callable[[Tokens], Tensor]] = [high_entropy] if config.top_entropy_quantile < 1 else []
    if config.sampler_correction:
        weights.append(partial(sampler_correction, config=config.sampler_correction))
    return Grpo(
        replayed=estimator.estimator.replays,
        ratio=token_ratio if variant.token_ratios else sequence_ratio,
        surrogate=surrogate,
        weights=weights,
        kl=(corrected_k3 if variant.corrects_kl else k3) if variant.token_kl else squared_kl,
        kl_weight=config.kl_weight,
        average=average,
    )
