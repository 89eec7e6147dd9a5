"""The keys of the recipe's `sampling` section that all samplers share."""

from typing import Annotated, Any, Literal, Self, get_args

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from rl_dlm.errors import UserError
from rl_dlm.models.spec import DiffusionSpec
from rl_dlm.rollout.rollout import Cache
from rl_dlm.rollout.section import SamplerSection
from rl_dlm.section import Section
from rl_dlm.user_functions import Choice, check_choice, is_custom

Order = Literal["tempered", "confidence", "top_probability", "entropy", "margin", "random", "left_to_right"]
"""The orders that every engine has."""

DEFAULT_BLOCK_SIZE = 32
ORDER_TEMPERATURE = 0.1


class VllmConfig(SamplerSection):
    """Samples on a vLLM server."""

    sampler = "rl_dlm.rollout.vllm.client:VllmSampler"
    unused_keys = ("cache", "compile", "sub_block_size")
    is_remote = True
    runs_sharded = False

    url: str = Field("http://127.0.0.1:8000", pattern=r"^https?://\S+$")
    timeout: PositiveFloat = 600.0
    """Seconds for one request."""
    retries: NonNegativeInt = 5
    pause: NonNegativeFloat = 5.0
    """Seconds before the first retry. It doubles each time."""
    weights_dir: str | None = None
    """Where the weights are left for the server, which must see the same path. By default the temporary folder."""

    @field_validator("url")
    @classmethod
    def _no_password(cls, url: str) -> str:
        if "@" in url:
            raise ValueError("a password in it would be stored: remove it, and set RL_DLM_VLLM_KEY")
        return url

    @property
    def retry_seconds(self) -> float:
        # A failed attempt also waits for the requests that began just before its first one timed out.
        return 2 * self.timeout * (self.retries + 1) + self.pause * (2**self.retries - 1)

    def check_order(self, order: Choice) -> None:
        if order not in get_args(Order):
            raise ValueError(f"the vllm engine has only the orders {', '.join(get_args(Order))}: remove `engine`")


class BaseSamplingConfig(Section):
    """Says how completions are sampled. `SamplingConfig` adds a key for each method's sampler."""

    max_new_tokens: PositiveInt = 256
    block_size: PositiveInt | None = None
    """The tokens in a block. By default the model's, or 32 where it has none."""
    steps_per_block: PositiveInt | None = None
    """Denoising steps; with a threshold, the most that a block may take. By default one for each token."""
    sub_block_size: PositiveInt | None = None
    """Finish each run of this many positions of a block before the next, as Fast-dLLM v2 does."""
    temperature: float = Field(1.0, ge=0)
    top_p: float = Field(1.0, gt=0, le=1)
    top_k: PositiveInt | None = None
    order: Choice = "tempered"
    """Which masked positions a step reveals: an `Order`, ForkGRPO's `fork`, or your own."""
    order_temperature: PositiveFloat = ORDER_TEMPERATURE
    """The `tempered` order nears `top_probability` as this falls, and `random` as it grows."""
    threshold: float | None = Field(None, ge=0, le=1)
    """Reveal every position whose probability is above this, where that is at least the step's count."""
    stop_at_eos: bool = True
    stop: Annotated[tuple[Annotated[str, Field(min_length=1)], ...], Field(max_length=64)] | None = None
    """A completion ends after the first of these texts."""
    cache: Cache = "exact"
    """`prefix` and `dual` are Fast-dLLM's approximate caches, for bidirectional models."""
    batch_size: PositiveInt = 64
    """Rows decoded at once on each device."""
    compile: bool = False
    """Run the denoising step under `torch.compile`, as CUDA graphs on a GPU. Its cache then stays between batches."""
    engine: Literal["builtin", "vllm"] = "builtin"
    """Each engine but the built-in one has a section of its name."""
    vllm: VllmConfig = VllmConfig()

    @field_validator("stop", mode="before")
    @classmethod
    def _listed(cls, value: Any) -> Any:
        return [value] if isinstance(value, str) else None if value in ([], ()) else value

    @field_validator("order")
    @classmethod
    def _known_order(cls, value: Any) -> Choice:
        return check_choice("order", value, (*get_args(Order), "fork"))

    @model_validator(mode="after")
    def _check_order(self) -> Self:
        if self.order == "fork" and self.threshold is None:
            raise ValueError("order: fork reveals what is above a threshold. Set `threshold`, such as 0.9")
        if self.order != "tempered" and self.order_temperature != ORDER_TEMPERATURE:
            raise ValueError("order_temperature belongs to order: tempered. Set that order, or remove the key")
        self.section.check_order(self.order)
        if self.compile and is_custom(self.order):
            raise ValueError("your own order runs eagerly: remove `compile`")
        return self

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.block_size and self.steps_per_block and self.steps_per_block > self.block_size:
            raise ValueError(
                f"steps_per_block ({self.steps_per_block}) is above block_size ({self.block_size}), "
                "but every step reveals at least one token"
            )
        if self.sub_block_size and self.steps_per_block:
            raise ValueError("sub_block_size needs one token a step, or a threshold: remove it, or steps_per_block")
        return self

    @model_validator(mode="after")
    def _check_sampler(self) -> Self:
        fields, chosen = type(self).model_fields, self._chosen()
        if len(chosen) > 1:
            raise ValueError(f"{' and '.join(chosen)} are different samplers: keep one")
        for name, section in self:
            if isinstance(section, SamplerSection) and name not in chosen and section != fields[name].default:
                raise ValueError(f"the `{name}` section needs engine: {name}")
        for key in self.section.unused_keys:
            # A stored recipe names an order even if its sampler has none, and older ones name this.
            if getattr(self, key) not in (fields[key].default, "confidence"):
                raise ValueError(f"the {next(iter(chosen))} sampler has no use for `{key}`: remove it")
        return self

    def _chosen(self) -> dict[str, SamplerSection]:
        """Returns the sections that are switched on: the engine's, and any optional one that is there."""
        return {
            name: section
            for name, section in self
            if isinstance(section, SamplerSection)
            and (name == self.engine or type(self).model_fields[name].default is None)
        }

    @property
    def section(self) -> SamplerSection:
        """The section of the sampler that these settings choose."""
        return next(iter(self._chosen().values()), SamplerSection())

    @property
    def method(self) -> SamplerSection | None:
        """The same section, if it is a method's and not an engine's."""
        return next((section for name, section in self._chosen().items() if name != self.engine), None)

    def for_model(self, spec: DiffusionSpec) -> Self:
        """Returns the settings with which this model samples. A subclass knows the models that need a method."""
        return self


def block_size_for(spec: DiffusionSpec, asked: int | None) -> int:
    """Returns the block size to use: the one asked for, which a block-causal model must share, or a default."""
    if spec.block_causal and asked not in (None, spec.block_size):
        raise UserError(
            f"block_size is {asked}, but this block-causal model attends in blocks of {spec.block_size}. Leave it "
            f"out, or load the model with it: model.block_size={asked}, or load_model(..., block_size={asked})."
        )
    return asked or spec.block_size or DEFAULT_BLOCK_SIZE


def check_cache(key: str, cache: Cache, spec: DiffusionSpec, is_encoder: bool) -> None:
    """Refuses an approximate cache, which the setting `key` asks for, on a model that has none."""
    if cache != "exact" and (spec.block_causal or is_encoder):
        reason = "a block-causal model's exact cache is faster" if spec.block_causal else "a masked LM has no cache"
        raise UserError(f"{key} is {cache}, but {reason}. Leave it out, or set it to exact.")


def check_sampling(config: BaseSamplingConfig, spec: DiffusionSpec, is_encoder: bool) -> None:
    """Refuses settings that do not suit this model."""
    block_size = block_size_for(spec, config.block_size)
    if config.steps_per_block and config.steps_per_block > block_size:
        raise UserError(f"sampling.steps_per_block is {config.steps_per_block}, but a block has {block_size} tokens.")
    check_cache("sampling.cache", config.cache, spec, is_encoder)
    if config.compile and is_encoder:
        raise UserError("sampling.compile needs a decoder, and this is a masked LM. Leave it out.")
