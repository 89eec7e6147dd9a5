"""VRPO's loss on preference pairs.

The paper is LLaDA 1.5, https://arxiv.org/abs/2505.19223.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from rl_dlm.estimators.scorer import Scores
from rl_dlm.objectives.inputs import Metrics
from rl_dlm.objectives.vrpo_config import VrpoConfig


def _accuracy(lead: Tensor) -> Tensor:
    return (1 + lead.detach().sign()) / 2  # a tie counts as a half


def vrpo(new: Scores, reference: Scores, turns: Sequence[int], config: VrpoConfig) -> tuple[Tensor, Metrics]:
    """Returns a loss and metrics for each pair. `turns` counts the plans of each reply: chosen, then rejected.

    A plan holds all of its response's draws, so they are averaged inside the sigmoid, and the reference shares them.
    """

    def by_reply(values: Tensor) -> Tensor:
        return torch.stack([part.sum() for part in values.split(list(turns))]) if turns else values

    elbo = by_reply(new.total())
    # Subtracted token by token, the margin is exactly 0 at equal weights, in whatever order a device adds up.
    log_ratio = by_reply(new.with_log_probs(new.log_probs - reference.log_probs).total())
    margin = config.beta * (log_ratio[0::2] - log_ratio[1::2])
    loss = -logsigmoid(margin) - config.sft_weight * elbo[0::2] / by_reply(new.lengths)[0::2]
    return loss, {
        "margin": margin,
        "preference_accuracy": _accuracy(margin),
        "likelihood_accuracy": _accuracy(elbo[0::2] - elbo[1::2]),
    }
