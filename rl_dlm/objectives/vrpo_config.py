"""The `objective` section of VRPO (LLaDA 1.5, Zhu et al., 2025): DPO with ELBOs in place of log-likelihoods."""

from typing import Literal

from pydantic import NonNegativeFloat, PositiveFloat

from rl_dlm.objectives.section import ObjectiveSection


class VrpoConfig(ObjectiveSection):
    """Trains on preference pairs."""

    uses_estimator = True
    needs_reference = True

    name: Literal["vrpo"] = "vrpo"
    beta: PositiveFloat = 0.2
    """The factor on the margin. A larger one keeps the policy nearer its reference."""
    sft_weight: NonNegativeFloat = 0.05
    """The weight of a supervised loss, per token, on the chosen response."""
