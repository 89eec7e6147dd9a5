"""CRoCoDiL's recipe sections."""

from typing import Any, ClassVar, Literal, Self

from pydantic import Field, PositiveFloat, PositiveInt, model_validator

from rl_dlm.errors import UserError
from rl_dlm.objectives.section import ObjectiveSection
from rl_dlm.rollout.section import SamplerSection


class LatentConfig(SamplerSection):
    """Draws a latent from the prior, and unmasks under it."""

    sampler = "rl_dlm.methods.crocodil.sampler:LatentSampler"
    scorer = "rl_dlm.methods.crocodil.scorer:GuidedScorer"
    unused_keys = ("cache", "compile", "sub_block_size")
    draws_noise = True
    runs_sharded = False
    takes_turns = False

    prior_steps: PositiveInt = 32
    refresh_after: tuple[PositiveInt, ...] = ()
    """The denoising steps after which the latent is drawn again: none is ConThenDisc, any is ConWithinDisc."""

    def check_rl(self, estimator: str) -> None:
        if self.refresh_after:
            raise ValueError(
                "a refreshed latent encodes the rollout's own tokens, so a score under it is no likelihood. "
                "Move refresh_after to eval.sampling"
            )


class AutoencoderConfig(ObjectiveSection):
    """Stage 1: trains an encoder, and the demasker to read its latents."""

    objective = "rl_dlm.methods.crocodil.objectives:AutoencoderObjective"
    model_keys = ("encoder",)
    uses_estimator = True
    added_keys: ClassVar[dict[str, object]] = {"spans": False}

    name: Literal["autoencoder"] = "autoencoder"
    encoder: str | None = None
    """The hub id or folder of a pretrained encoder, such as MiniLM. By default a small new one."""
    encoder_width: int = Field(96, ge=4, multiple_of=4)
    encoder_layers: PositiveInt = 2
    registers: PositiveInt = 8
    latent_width: int = Field(16, ge=2)
    spans: bool = False
    """Give each register an equal span of the text, which it sums up and to whose inputs it is added."""
    cosine: float = Field(0.8, gt=0, le=1)
    """The cosine similarity between a latent and its noised form."""
    full_mask_share: float = Field(0.25, ge=0, le=1)
    """The fraction of examples that are fully masked, so that the demasker has only the latent to go by."""
    new_learning_rate: PositiveFloat | None = None
    """The learning rate of the weights that feed the latent in. By default training.learning_rate."""
    encoder_learning_rate: PositiveFloat | None = None
    """The encoder's learning rate. By default 1e-5 for a pretrained encoder, and new_learning_rate for a new one."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.encoder and (self.encoder_width, self.encoder_layers) != (96, 2):
            raise ValueError("encoder_width and encoder_layers shape a new encoder: remove them, or `encoder`")
        return self

    def architecture(self) -> dict[str, Any]:
        keys = {"encoder", "encoder_width", "encoder_layers", "registers", "latent_width", "spans"}
        return self.model_dump(include=keys)

    @property
    def runs_sharded(self) -> bool:
        return False


class PriorConfig(ObjectiveSection):
    """Stage 2: trains a prior over the encoder's latents."""

    objective = "rl_dlm.methods.crocodil.objectives:PriorObjective"
    trains_backbone = False

    name: Literal["latent_prior"] = "latent_prior"
    registers: PositiveInt | None = None
    """The leading registers that it models. By default all."""
    width: PositiveInt = 256
    layers: PositiveInt = 3

    def architecture(self, available: int) -> dict[str, Any]:
        if (self.registers or 0) > available:
            raise UserError(f"objective.registers is {self.registers}, but the encoder has {available}. Lower it.")
        return {"registers": self.registers or available, "width": self.width, "layers": self.layers}

    @property
    def runs_sharded(self) -> bool:
        return False
