"""DSL's recipe sections."""

from typing import ClassVar, Literal, Self

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator

from rl_dlm.objectives.section import ObjectiveSection
from rl_dlm.rollout.section import SamplerSection

SUPPORT = 512


class SdeConfig(SamplerSection):
    """Denoises the soft embeddings of all response positions together."""

    sampler = "rl_dlm.methods.dsl.sampler:SdeSampler"
    scorer = "rl_dlm.methods.dsl.scorer:PathScorer"
    unused_keys = (
        "block_size",
        "steps_per_block",
        "order",
        "order_temperature",
        "threshold",
        "cache",
        "compile",
        "sub_block_size",
    )
    draws_noise = True
    runs_sharded = False
    takes_turns = False

    solver: Literal["heun", "euler", "ancestral"] = "heun"
    passes: int = Field(17, ge=3)
    """Real forward passes, the last of which picks the tokens."""
    eta: NonNegativeFloat | None = None
    """The noise. By default 1, but for Heun the paper's value for this many passes."""
    sharpness: PositiveFloat = 2.0
    """The factor on the converter's beta."""
    support: PositiveInt = SUPPORT
    """The likeliest tokens that the denoiser averages."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.solver == "heun" and (self.passes < 5 or self.passes % 2 == 0):
            raise ValueError("Heun takes two passes a step and one more, so passes is odd and at least 5")
        if self.solver == "ancestral" and self.support != SUPPORT:
            raise ValueError("ancestral steps draw a token, and average none: remove `support`")
        return self

    def check_rl(self, estimator: str) -> None:
        if self.solver != "euler":
            raise ValueError(f"{self.solver.title()} rollouts have no step density. Set sampling.sde.solver=euler")
        if self.eta == 0 or estimator != "trajectory":
            raise ValueError(
                "Euler rollouts are scored by their Gaussian steps: set estimator=trajectory, and eta above 0"
            )


class DslConfig(ObjectiveSection):
    """Adapts a masked diffusion model to soft inputs, through a converter that is trained with it."""

    objective = "rl_dlm.methods.dsl.objectives:DslObjective"
    added_keys: ClassVar[dict[str, object]] = {"token_prior": "uniform", "snr_per": "token"}

    name: Literal["dsl"] = "dsl"
    code_width: PositiveInt = 100
    beta: PositiveFloat = 1.0
    """The converter's starting sharpness."""
    tied: bool = False
    """Mix the backbone's own embeddings, and not a trained copy of them."""
    token_prior: Literal["uniform", "frequency"] = "uniform"
    """What a new converter expects before it sees a code: every token alike, or the training text's frequencies."""
    snr_per: Literal["token", "text"] = "token"
    """Whether each token draws its own SNR, or a text has one, as it does in sampling."""
    new_learning_rate: PositiveFloat | None = None
    """The converter's learning rate. By default training.learning_rate."""

    @property
    def runs_sharded(self) -> bool:
        return not self.tied


class ReplacementConfig(ObjectiveSection):
    """Masks some tokens, replaces others at random, and scores every position: the discrete baseline at correction."""

    objective = "rl_dlm.methods.dsl.objectives:ReplacementObjective"

    name: Literal["replacement"] = "replacement"
    largest_share: float = Field(0.3, gt=0, le=1)
    """The largest fraction of the visible tokens that are replaced."""
