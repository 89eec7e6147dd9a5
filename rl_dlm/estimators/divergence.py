"""Computes distillation's losses over the vocabulary, from [scored, vocab] logits."""

from math import log

import torch
from torch import Tensor

from rl_dlm.estimators.scorer import LEAST_LOG_PROB

ENTROPY_TEMPERATURE = 0.5  # dParallel's


def finite_log_softmax(logits: Tensor) -> Tensor:
    return logits.log_softmax(-1).clamp(min=LEAST_LOG_PROB)


def _kl(first: Tensor, second: Tensor) -> Tensor:
    return (first.exp() * (first - second)).sum(-1)


def _with_slope(value: Tensor, slope: Tensor, inputs: Tensor) -> Tensor:
    """Gives [scored] values the gradient `slope` by `inputs`. It keeps one [scored, vocab] tensor, not several."""
    moved = (slope * inputs).sum(-1)
    return value + (moved - moved.detach())


def divergence(student: Tensor, teacher: Tensor, beta: float) -> Tensor:
    """Computes the generalised Jensen-Shannon divergence of https://arxiv.org/abs/2306.13649 from log-probabilities.

    As in TRL, a `beta` of 0 gives the forward KL, KL(teacher || student), and 1 the reverse. The result is [scored].
    """
    with torch.no_grad():
        if beta == 0:
            value, slope = _kl(teacher, student), student.exp() - teacher.exp()
        elif beta == 1:
            value, slope = _kl(student, teacher), student.exp() * (student - teacher)
        else:
            # The mixture is written as a factor on the student, which is exactly 1 where the two agree.
            gap = teacher - student
            to_mixture = torch.logaddexp(gap + log(beta), gap.new_tensor(log(1 - beta))).masked_fill_(gap == 0, 0)
            slope = (beta - 1) * student.exp() * to_mixture
            value = beta * (teacher.exp() * (gap - to_mixture)).sum(-1) + slope.sum(-1)
    # `slope` is the gradient, less a multiple of the student's probabilities, which the softmax cancels. Autograd's own
    # would leave rounding at equal weights, which Adam scales up to a full step.
    return _with_slope(value, slope, student)


def entropy_where_right(logits: Tensor, tokens: Tensor) -> Tensor:
    """Computes dParallel's term (https://arxiv.org/abs/2509.26488): the entropy where `tokens` are the likeliest."""
    with torch.no_grad():
        sharpened = finite_log_softmax(logits / ENTROPY_TEMPERATURE)
        probabilities = sharpened.exp()
        entropy = -(probabilities * sharpened).sum(-1)
        slope = sharpened.add_(entropy[:, None]).mul_(probabilities).div_(-ENTROPY_TEMPERATURE)
    return _with_slope(entropy, slope, logits.clamp(min=LEAST_LOG_PROB)) * (logits.argmax(-1) == tokens)
