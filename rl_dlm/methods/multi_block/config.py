"""The recipe sections of multi-block diffusion."""

from typing import Literal, Self

from pydantic import Field, NonNegativeInt, PositiveInt, model_validator

from rl_dlm.objectives.section import ObjectiveSection
from rl_dlm.rollout.section import SamplerSection


class MultiBlockConfig(SamplerSection):
    """Decodes several blocks at once, with `sampling.threshold` as the fill threshold."""

    sampler = "rl_dlm.methods.multi_block.sampler:MultiBlockSampler"
    unused_keys = ("steps_per_block", "cache", "sub_block_size")

    slots: PositiveInt = 2
    """Blocks in the Block Buffer."""
    add_threshold: float | None = Field(0.1, ge=0, le=1)
    """The filled share of the last block at which the next one opens. With null, `slots` blocks are always open."""
    semi_threshold: float = Field(0.9, ge=0, le=1)
    """The filled share of a block from which the next one gains a token in every pass."""
    edit_threshold: float | None = Field(None, ge=0, le=1)
    """Editing mode: overwrite a filled token with a pick whose probability is above this."""
    stable_threshold: float = Field(0.0, ge=0, le=1)
    """In editing mode, the share of the last block's tokens that must agree with the picks for the next to open."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.stable_threshold and self.edit_threshold is None:
            raise ValueError("stable_threshold belongs to editing mode: set edit_threshold too")
        return self

    def check_rl(self, estimator: str) -> None:
        if self.edit_threshold is not None:
            raise ValueError(
                "editing mode overwrites tokens, which no estimator scores. Move edit_threshold to eval.sampling"
            )


class MultiTFConfig(ObjectiveSection):
    """Trains on groups of noisy blocks, as the Block Buffer will hold them."""

    objective = "rl_dlm.methods.multi_block.objectives:MultiTFObjective"

    name: Literal["multi_tf"] = "multi_tf"
    largest_group: PositiveInt = 4
    """Blocks in a noise group. Keep sampling.multi_block.slots at or below it."""
    random_layouts: NonNegativeInt = 0
    """Layouts besides the systematic ones."""
    layouts: Literal["one", "all"] = "one"
    """Whether an example is trained under one layout, drawn from all, or under every one."""
    round_up: bool = False
    """Round mask counts up, so that a small block is sometimes masked in full."""
    weighted: bool = False
    """Weight each block by 1 over its mask ratio, as for SDAR."""
    self_denoising: bool = False
    """DMax: train also on the model's own picks, at every position. Editing mode needs it."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.weighted and self.self_denoising:
            raise ValueError("self_denoising scores every position alike, so it cannot be `weighted`")
        return self
