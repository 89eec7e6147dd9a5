"""The benchmark's settings."""

from typing import Literal, Self

from pydantic import NonNegativeInt, PositiveInt, model_validator

from rl_dlm.models.config import Dtype
from rl_dlm.section import Section

Measurement = Literal["rollout", "scoring", "one_pass", "step", "compiled"]


class BenchConfig(Section):
    model: str
    attention: Literal["bidirectional", "block_causal"] | None = None
    only: tuple[Measurement, ...] = ("rollout", "scoring", "one_pass", "step")
    dtype: Dtype
    device: str | None = None
    layers: PositiveInt | None = None
    prompts: PositiveInt
    group_size: PositiveInt
    prompt_tokens: PositiveInt
    new_tokens: PositiveInt
    block_size: PositiveInt
    steps_per_block: PositiveInt
    lora_rank: NonNegativeInt
    positions_per_pass: PositiveInt
    repeats: PositiveInt
    updates_per_batch: PositiveInt = 2

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.new_tokens % self.block_size or self.steps_per_block > self.block_size:
            raise ValueError("--block-size must divide --new-tokens, and be at least --steps-per-block")
        return self
