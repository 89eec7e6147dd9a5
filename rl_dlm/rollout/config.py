"""The recipe's `sampling` section."""

from typing import Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from rl_dlm.errors import UserError
from rl_dlm.models.spec import DiffusionSpec
from rl_dlm.section import Section

Order = Literal["confidence", "top_probability", "entropy", "margin", "random", "left_to_right"]

DEFAULT_BLOCK_SIZE = 32


class MultiBlockConfig(Section):
    slots: PositiveInt = 2
    """Blocks in the Block Buffer."""
    add_threshold: float = Field(0.1, ge=0, le=1)
    """The filled share of the last block at which the next one opens."""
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


class SdeConfig(Section):
    solver: Literal["heun", "euler"] = "heun"
    passes: int = Field(17, ge=3)
    """Real forward passes, the last of which picks the tokens."""
    eta: NonNegativeFloat | None = None
    """The noise. By default 1 for Euler, and for Heun the paper's value for this many passes."""
    sharpness: PositiveFloat = 2.0
    """The factor on the converter's beta."""
    support: PositiveInt = 512
    """The likeliest tokens that the denoiser averages."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.solver == "heun" and (self.passes < 5 or self.passes % 2 == 0):
            raise ValueError("Heun takes two passes a step and one more, so passes is odd and at least 5")
        return self


class LatentConfig(Section):
    prior_steps: PositiveInt = 32
    refresh_after: tuple[PositiveInt, ...] = ()
    """The denoising steps after which the latent is drawn again: none is ConThenDisc, any is ConWithinDisc."""


class VllmConfig(Section):
    url: str = Field("http://127.0.0.1:8000", pattern=r"^https?://\S+$")
    timeout: PositiveFloat = 600.0
    """Seconds for one request."""
    retries: NonNegativeInt = 5
    pause: NonNegativeFloat = 5.0
    """Seconds before the first retry. It doubles each time."""
    weights_dir: str | None = None
    """Where the weights are left for the server, which must see the same path. By default the temporary folder."""


# The keys that each of the other samplers has no use for.
_UNUSED = {
    "multi_block": ("steps_per_block", "cache"),
    "sde": ("block_size", "steps_per_block", "order", "threshold", "cache"),
    "latent": ("cache",),
}


class SamplingConfig(Section):
    max_new_tokens: PositiveInt = 256
    block_size: PositiveInt | None = None
    """By default the model's, or 32 where it has none."""
    steps_per_block: PositiveInt | None = None
    """Denoising steps; with a threshold, the most that a block may take. By default one for each token."""
    temperature: float = Field(1.0, ge=0)
    top_p: float = Field(1.0, gt=0, le=1)
    top_k: PositiveInt | None = None
    order: Order = "confidence"
    """Which masked positions a step reveals."""
    threshold: float | None = Field(None, ge=0, le=1)
    """Reveal every position whose probability is above this, where that is at least the step's count."""
    stop_at_eos: bool = True
    cache: Literal["exact", "prefix", "dual"] = "exact"
    """`prefix` and `dual` are Fast-dLLM's approximate caches, for bidirectional models."""
    batch_size: PositiveInt = 64
    """Rows decoded at once on each device."""
    multi_block: MultiBlockConfig | None = None
    """Decode several blocks at once, with `threshold` as the fill threshold."""
    sde: SdeConfig | None = None
    """Denoise soft embeddings, with a DSL model."""
    latent: LatentConfig | None = None
    """Draw a latent first, with a CRoCoDiL model."""
    engine: Literal["builtin", "vllm"] = "builtin"
    vllm: VllmConfig = VllmConfig()

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.block_size and self.steps_per_block and self.steps_per_block > self.block_size:
            raise ValueError(
                f"steps_per_block ({self.steps_per_block}) is above block_size ({self.block_size}), "
                "but every step reveals at least one token"
            )
        chosen = [name for name in _UNUSED if getattr(self, name) is not None]
        if len(chosen) > 1:
            raise ValueError(f"{' and '.join(chosen)} are different samplers: keep one")
        if self.engine == "vllm" and (chosen or self.cache != "exact"):
            raise ValueError(f"the vllm engine has no {(chosen or ['approximate cache'])[0]}: remove that, or `engine`")
        if self.engine != "vllm" and self.vllm != VllmConfig():
            raise ValueError("the `vllm` section needs engine: vllm")
        for name in chosen:
            for key in _UNUSED[name]:
                if getattr(self, key) != SamplingConfig.model_fields[key].default:
                    raise ValueError(f"the {name} sampler has no use for `{key}`: remove it")
        return self


def block_size_for(spec: DiffusionSpec, asked: int | None) -> int:
    if spec.block_causal and asked not in (None, spec.block_size):
        raise UserError(
            f"block_size is {asked}, but this block-causal model attends in blocks of {spec.block_size}. Leave it "
            f"out, or load the model with it: model.block_size={asked}, or load_model(..., block_size={asked})."
        )
    return asked or spec.block_size or DEFAULT_BLOCK_SIZE


def check_sampling(config: SamplingConfig, spec: DiffusionSpec, is_encoder: bool) -> None:
    """Refuses what only the model can show to be wrong."""
    block_size = block_size_for(spec, config.block_size)
    if config.steps_per_block and config.steps_per_block > block_size:
        raise UserError(f"sampling.steps_per_block is {config.steps_per_block}, but a block has {block_size} tokens.")
    if config.multi_block and not spec.block_causal:
        raise UserError("sampling.multi_block needs a block-causal model, and this one is bidirectional.")
    if (config.sde or config.latent) and spec.block_causal:
        raise UserError("sampling.sde and sampling.latent need a bidirectional model, and this one is block-causal.")
    if config.cache != "exact" and (spec.block_causal or is_encoder):
        reason = "a block-causal model's exact cache is faster" if spec.block_causal else "a masked LM has no cache"
        raise UserError(f"sampling.cache is {config.cache}, but {reason}. Leave it out.")
