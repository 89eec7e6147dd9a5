"""The loss of on-policy distillation, alone or added to a policy loss."""

import re
from dataclasses import dataclass

from torch import Tensor

from rl_dlm.estimators.scorer import Scores
from rl_dlm.objectives.inputs import LossFunction, LossInputs, Metrics, token_mean

DIVERGENCE, TAUGHT = "teacher_divergence", "teacher_tokens"


def teacher_sums(scores: Scores) -> dict[str, Tensor]:
    """Returns each completion's summed divergence, and the weight of the tokens that it is a sum over."""
    teacher = scores.teacher
    assert teacher is not None
    assert teacher.divergences is not None
    sums = {DIVERGENCE: teacher.weights * teacher.divergences, TAUGHT: teacher.weights}
    return {name: teacher.sum_by_plan(values) for name, values in sums.items()}


def with_mean_divergence(metrics: dict[str, float]) -> dict[str, float]:
    """Divides the divergence of all completions, and that of each task's, by the weight of its tokens."""
    means = dict(metrics)
    for name in (name for name in metrics if re.fullmatch(f"(by_task/[^/]+/)?{TAUGHT}", name)):
        summed = means.pop(key := name.removesuffix(TAUGHT) + DIVERGENCE)
        means |= {key: summed / tokens} if (tokens := means.pop(name)) else {}
    return means


@dataclass(frozen=True)
class Distillation:
    """Adds the mean divergence from the teacher, and dParallel's entropy term, to a policy loss if there is one."""

    policy_loss: LossFunction | None
    teacher_weight: float
    entropy_weight: float

    def __call__(self, batch: LossInputs) -> tuple[Tensor, Metrics]:
        losses, metrics = self.policy_loss(batch) if self.policy_loss else (0, {})
        new, sums = batch.new, teacher_sums(batch.new)
        added = self.teacher_weight * sums[DIVERGENCE]
        if new.teacher is not None and new.entropies_where_right is not None:
            added = added + self.entropy_weight * new.sum_by_plan(new.teacher.weights * new.entropies_where_right)
        return losses + token_mean(added, batch), {**metrics, **sums}
