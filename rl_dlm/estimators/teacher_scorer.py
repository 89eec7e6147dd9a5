"""Scores plans under the student and a teacher together, so that neither one's logits outlive a slice of the head."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from rl_dlm.estimators.divergence import divergence, entropy_where_right, finite_log_softmax
from rl_dlm.estimators.plan import Plan
from rl_dlm.estimators.scorer import LOGITS_PER_CALL, Scorer, Scores
from rl_dlm.estimators.teachers import Teacher, scored_positions
from rl_dlm.models.transfers import upload


@dataclass(frozen=True, kw_only=True)
class TeacherScorer(Scorer):
    """Adds the teacher's scores to the student's, as `Scores.teacher`."""

    teacher: Teacher
    beta: float
    with_entropy_term: bool = False
    logits_per_call: ClassVar[int] = LOGITS_PER_CALL // 3  # a call also holds the teacher's, and what compares them

    def targets(self, plans: Sequence[Plan]) -> list[Tensor]:
        """Adds the teacher's [scored, width] states, from which the head makes its logits."""
        paired = [self.teacher.plan(plan) for plan in plans if plan.views]
        offsets = accumulate((len(scored_positions(each.plan)) for each in paired), initial=0)
        entries = self._joined([each.entries + offset for each, offset in zip(paired, offsets, strict=False)])
        # Its passes are chunked as the student's are, so that equal weights give equal states.
        checkpointed = self.model.checkpoints_activations
        scorer = Scorer(self.teacher.model, 1, self.positions_per_pass, self.max_over_ranks)
        with torch.no_grad():
            states = replace(scorer, chunks_as_checkpointed=checkpointed).all_states([each.plan for each in paired])
        return [*super().targets(plans), states[entries]]

    def _head(self, states: Tensor, *targets: Tensor) -> Tensor:
        tokens, teacher_states = targets
        with torch.no_grad():
            teacher_logits = self.teacher.model.token_logits(teacher_states, widened=False)
        return super()._head(states, tokens, teacher_logits)

    def _compared(self, logits: Tensor) -> Tensor:
        """Turns either model's logits into log-probabilities over the tokens that the two share."""
        if (shared := self.teacher.shared) is not None:
            logits = logits[:, : len(shared)].masked_fill(~shared, -torch.inf)
        return finite_log_softmax(self.tempered(logits.float()))

    def _scores(self, logits: Tensor, *targets: Tensor) -> Tensor:
        tokens, teacher = targets[0], self._compared(targets[1])
        term = entropy_where_right(logits, tokens) if self.with_entropy_term else torch.zeros_like(logits[:, 0])
        drawn = teacher.gather(1, tokens[:, None].clamp(max=teacher.shape[1] - 1))[:, 0]
        added = torch.stack([drawn, divergence(self._compared(logits), teacher, self.beta), term])
        return torch.cat([super()._scores(logits, tokens), added])

    def _as_scores(self, plans: Sequence[Plan], outputs: Tensor) -> Scores:
        scores, (log_probs, divergences, term) = super()._as_scores(plans, outputs), outputs[-3:]
        taught = upload(np.concatenate([np.zeros(0, bool), *map(self.teacher.teaches, plans)]), self.model.device)
        teacher = scores.with_log_probs(log_probs.detach())
        teacher = replace(teacher, weights=scores.weights * taught, divergences=divergences)
        return replace(scores, teacher=teacher, entropies_where_right=term if self.with_entropy_term else None)
