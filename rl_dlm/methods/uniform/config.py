"""The recipe sections of models that denoise uniform noise. Such a model gets them also if its recipe has neither."""

from typing import Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from rl_dlm.objectives.section import ObjectiveSection
from rl_dlm.rollout.section import SamplerSection


class UniformSampling(SamplerSection):
    """DiffusionGemma's sampler. The keys have transformers' names, and the published model's values."""

    sampler = "rl_dlm.methods.uniform.sampler:UniformSampler"
    scorer = "rl_dlm.methods.uniform.scorer:UniformScorer"
    unused_keys = ("steps_per_block", "order", "order_temperature", "threshold", "cache", "compile", "sub_block_size")
    draws_noise = True
    runs_sharded = False
    needs_mask = False

    max_denoising_steps: PositiveInt = 48
    t_max: PositiveFloat = 0.8
    """The temperature of a canvas's first step. It falls evenly towards `t_min`."""
    t_min: PositiveFloat = 0.4
    entropy_bound: NonNegativeFloat = 0.1
    """A step accepts positions by rising entropy, while the entropies before one add up to no more than this."""
    acceptance: Literal["entropy_bound", "random"] = "entropy_bound"
    """`random` accepts a share of the positions that grows evenly to all, whatever the model says."""
    confidence_threshold: NonNegativeFloat = 0.005
    """A canvas ends early once it is stable and its mean entropy is below this. 0 never ends one early."""
    stability_threshold: NonNegativeInt = 1
    """A canvas is stable if its likeliest tokens are those of so many steps before."""
    self_conditioning: bool = True

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.acceptance == "random" and self.entropy_bound != UniformSampling.model_fields["entropy_bound"].default:
            raise ValueError("acceptance: random has no use for `entropy_bound`: remove it")
        return self

    def temperature(self, step: int) -> float:
        """Returns the temperature of a canvas's step, counted from 0."""
        return self.t_max - (self.t_max - self.t_min) * step / self.max_denoising_steps


class DenoisingConfig(ObjectiveSection):
    """The public fine-tuning scripts' loss: the canvases' cross-entropy, plus the clean text's next-token loss."""

    objective = "rl_dlm.methods.uniform.objectives:DenoisingObjective"

    name: Literal["denoising"] = "denoising"
    needs_mask = False

    self_conditioning_share: float = Field(0.5, ge=0, le=1)
    """The fraction of rows that are conditioned on the model's own first prediction."""
    next_token_weight: NonNegativeFloat = 1.0

    @property
    def runs_sharded(self) -> bool:
        return not self.self_conditioning_share
