"""The `objective` section of VRPO (LLaDA 1.5, Zhu et al., 2025): DPO with ELBOs in place of log-likelihoods."""

from typing import ClassVar, Literal

from pydantic import NonNegativeFloat, PositiveFloat

from rl_dlm.section import Section


class VrpoConfig(Section):
    name: Literal["vrpo"] = "vrpo"
    uses_estimator: ClassVar[bool] = True

    beta: PositiveFloat = 0.2
    """The factor on the margin. A larger one keeps the policy nearer its reference."""
    sft_weight: NonNegativeFloat = 0.05
    """Of the chosen response's loss a token."""
