"""The reference policy of a KL term or a preference loss: the policy as it was at step 0."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace

import torch

from rl_dlm.estimators.plan import Plan
from rl_dlm.estimators.scorer import Scorer, Scores
from rl_dlm.models.diffusion_lm import DiffusionLM


@dataclass(frozen=True)
class Reference:
    frozen: DiffusionLM | None = None
    """A copy of the weights. Without one, the reference is the policy with its adapter switched off."""

    def scores(self, scorer: Scorer, plans: Sequence[Plan]) -> Scores:
        """Scores the plans in the passes that the policy's `scorer` takes, so that equal weights give equal scores."""
        policy, checkpointed = scorer.model, scorer.model.checkpoints_activations
        own = replace(scorer, model=self.frozen or policy, with_entropies=False, chunks_as_checkpointed=checkpointed)
        with torch.no_grad(), nullcontext() if self.frozen else policy.backbone.disable_adapter():
            return own(plans)
