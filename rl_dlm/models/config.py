"""The recipe's `model` and `lora` sections."""

from typing import Annotated, Literal

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from rl_dlm.models.spec import Attention, BlockOrigin
from rl_dlm.section import Section

Dtype = Literal["auto", "float32", "bfloat16"]
TINY, SELF = "tiny", "self"
Token = str | Annotated[NonNegativeInt, Field(strict=True)]


class ModelConfig(Section):
    """Says which model to load, and how. A setting that is left unset comes from the checkpoint's files."""

    name: str = Field(min_length=1)
    """A hub id, a model folder or an adapter folder; for `sft` also `tiny`, a new small model."""
    revision: str | None = None
    """The branch, tag or commit of a hub id."""
    base: str | None = None
    """For an adapter: where its base model is now, if it has moved."""
    dtype: Dtype = "auto"
    """`auto` is bfloat16 on CUDA and float32 elsewhere."""
    device: str | None = None
    """A torch device. By default this process's GPU, or the CPU if there is none."""
    attention: Attention | None = None
    """The attention pattern. A plain causal LM and the a2d conversions need it."""
    block_size: PositiveInt | None = None
    """The block size of block-causal attention; for a bidirectional model, the sampler's default."""
    block_origin: BlockOrigin | None = None
    """Where a block-causal model counts its blocks from; `sequence_start` by default."""
    logit_shift: bool | None = None
    """Whether the output at position i - 1 predicts token i. A plain causal LM keeps its shift by default."""
    mask_token: Token | None = None
    """The mask token, as text or as an id."""
    stop_tokens: Annotated[tuple[Token, ...], Field(min_length=1)] | None = None
    """Every token that stops a reply, as text or as ids. The first one ends a supervised target."""
    load_in_4bit: bool | None = None
    """Quantise the base to NF4, for LoRA. By default, only for an adapter that was trained so."""

    @model_validator(mode="after")
    def _check(self) -> "ModelConfig":
        if self.attention not in (None, "block_causal") and self.block_origin == "sequence_start":
            raise ValueError(f"a {self.attention} model's blocks start at the prompt's end; remove block_origin")
        others = self.model_dump(exclude={"name", "dtype", "device", "attention", "block_size"}, exclude_none=True)
        if self.name == TINY and others:
            raise ValueError(f"the tiny model takes no {', '.join(others)}")
        return self


class LoraSettings(Section):
    """The settings of the LoRA adapter to train."""

    r: PositiveInt = 16
    """The rank."""
    alpha: PositiveFloat | None = None
    """The update is scaled by alpha / r. Equal to `r` by default."""
    dropout: float = Field(default=0.0, ge=0, lt=1)
    """Used in supervised training only: RL switches dropout off, so that its ratios are exact."""
    target_modules: Annotated[tuple[str, ...], Field(min_length=1)] | None = None
    """Module names such as `q_proj`. By default every attention and MLP projection, and no router."""
