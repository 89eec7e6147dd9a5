"""The recipe's `objective` section for `sft`. Without one, `sft` maximises the estimator's likelihood."""

from typing import Any, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from rl_dlm.errors import UserError
from rl_dlm.section import Section


class MultiTFConfig(Section):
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


class DslConfig(Section):
    name: Literal["dsl"] = "dsl"
    code_width: PositiveInt = 100
    beta: PositiveFloat = 1.0
    """The converter's starting sharpness."""
    tied: bool = False
    """Mix the backbone's own embeddings, and not a trained copy of them."""
    new_learning_rate: PositiveFloat | None = None
    """For the converter. By default training.learning_rate."""


class ReplacementConfig(Section):
    """Masks, and random tokens among the rest, with a loss on every position: DSL's discrete rival at correction."""

    name: Literal["replacement"] = "replacement"
    largest_share: float = Field(0.3, gt=0, le=1)
    """Of the visible tokens that are replaced."""


class AutoencoderConfig(Section):
    name: Literal["autoencoder"] = "autoencoder"
    encoder: str | None = None
    """The hub id or folder of a pretrained encoder, such as MiniLM. By default a small new one."""
    encoder_width: int = Field(96, ge=4, multiple_of=4)
    encoder_layers: PositiveInt = 2
    registers: PositiveInt = 8
    latent_width: int = Field(16, ge=2)
    cosine: float = Field(0.8, gt=0, le=1)
    """Between a latent and its noised form."""
    full_mask_share: float = Field(0.25, ge=0, le=1)
    """Of the examples that are masked in full, where the demasker has nothing but the latent to go by."""
    new_learning_rate: PositiveFloat | None = None
    """For the registers' way into the demasker. By default training.learning_rate."""
    encoder_learning_rate: PositiveFloat | None = None
    """By default 1e-5 for a pretrained encoder, and new_learning_rate for a new one."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.encoder and (self.encoder_width, self.encoder_layers) != (96, 2):
            raise ValueError("encoder_width and encoder_layers shape a new encoder: remove them, or `encoder`")
        return self

    def architecture(self) -> dict[str, Any]:
        return self.model_dump(include={"encoder", "encoder_width", "encoder_layers", "registers", "latent_width"})


class PriorConfig(Section):
    name: Literal["latent_prior"] = "latent_prior"
    registers: PositiveInt | None = None
    """The leading registers that it models. By default all."""
    width: PositiveInt = 256
    layers: PositiveInt = 3

    def architecture(self, available: int) -> dict[str, Any]:
        if (self.registers or 0) > available:
            raise UserError(f"objective.registers is {self.registers}, but the encoder has {available}. Lower it.")
        return {"registers": self.registers or available, "width": self.width, "layers": self.layers}


SupervisedObjective = MultiTFConfig | DslConfig | ReplacementConfig | AutoencoderConfig | PriorConfig
