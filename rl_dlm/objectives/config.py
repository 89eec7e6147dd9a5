"""The recipe's `objective` section for RL."""

from typing import Any, ClassVar, Literal, NamedTuple, Self

from pydantic import Field, PositiveFloat, PositiveInt, field_validator, model_validator

from rl_dlm.estimators.config import NO_LIKELIHOOD, EstimatorConfig
from rl_dlm.section import Section
from rl_dlm.user_functions import Choice, check_choice, function_of, is_custom, name_of, options_model, resolve_options

LOSS_NAMES = ("grpo", "token_grpo", "spg", "wd1", "distill")
ADVANTAGE_NAMES = ("standardized", "mean", "leave_one_out", "dipod")

# The names that are presets of TRL's `loss_type`, with that type and whether each token has its own ratio.
PRESETS: dict[Any, tuple[str, bool]] = {"grpo": ("grpo", False), "token_grpo": ("dapo", True)}

_CLIPPED = ("grpo", "token_grpo", "dapo", "dr_grpo")
_GRPO = (*_CLIPPED, "cispo", "sapo")
TEACHER_KEYS = ("beta", "teacher_weight", "entropy_weight")
# The losses that read each key, by `loss_type` or else by `name`.
_READERS = {
    "clip": _CLIPPED,
    "delta": _CLIPPED,
    "epsilon_high": (*_CLIPPED, "cispo"),
    "sapo_temperature_pos": ("sapo",),
    "sapo_temperature_neg": ("sapo",),
    "importance_sampling_level": _GRPO,
    "top_entropy_quantile": _GRPO,
    "sampler_correction": _GRPO,
    "use_bias_correction_kl": _GRPO,
    "kl_weight": (*_GRPO, "your own loss"),
    "options": ("your own loss",),
    "exponent": ("spg",),
    "upper_bound_share": ("spg",),
    **dict.fromkeys(("advantage", "scale_rewards", "dynamic_sampling"), (*_GRPO, "spg", "wd1", "your own loss")),
    "teacher_weight": (*_GRPO, "spg", "wd1"),
    "correct_only": ("distill",),
}


class SamplerCorrection(Section):
    """Weights the policy term by the old policy's probability over the sampler's, as TRL does for vLLM."""

    mode: Literal["token_truncate", "token_mask", "sequence_truncate", "sequence_mask"] = "sequence_mask"
    """Whether a token or a completion has the weight, and whether one out of range is clamped or set to 0."""
    clip_min: PositiveFloat | None = None
    clip_max: PositiveFloat | None = 3.0

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.clip_min and self.clip_max and self.clip_min >= self.clip_max:
            raise ValueError("clip_min must be below clip_max")
        return self


class Variant(NamedTuple):
    """Says which variant of GRPO a section means."""

    loss_type: str
    token_ratios: bool
    token_kl: bool
    """Whether the KL term is k3 for each token. On a sum that an ELBO estimates, k3 is unstable."""
    corrects_kl: bool


def _with_custom_kl_weight(section: dict[str, Any]) -> dict[str, Any]:
    """Makes the `kl_weight` of a user's loss the section's own key, with the function's default as its default."""
    name, options = section.get("name"), section.get("options", {})
    if not (callable(name) or (isinstance(name, str) and is_custom(name))) or not isinstance(options, dict):
        return section
    if (field := options_model(function_of(name), 1).model_fields.get("kl_weight")) is None:
        return section
    if "kl_weight" in options and "kl_weight" in section:
        raise ValueError("kl_weight is given twice, once under `options`: keep one")
    others = {key: value for key, value in options.items() if key != "kl_weight"}
    default = options.get("kl_weight", 0.0 if field.is_required() else field.default)
    return {"kl_weight": default, **section, "options": others}


class ObjectiveConfig(Section):
    """Chooses the advantage and the loss of RL."""

    trains_backbone: ClassVar[bool] = True

    name: Choice = "grpo"
    """A built-in loss, or your own."""
    options: dict[str, Any] = {}
    """Keyword arguments for your own loss."""
    group_size: PositiveInt = 8
    """Completions for each prompt. `distill` compares none, so its default is 1."""
    advantage: Choice = "standardized"
    scale_rewards: Literal["group", "batch", "none"] | None = None
    """As in TRL: divide advantages by the deviation of these rewards, plus 1e-4. It replaces `standardized`'s own."""
    updates_per_batch: PositiveInt = 1
    """Optimiser updates on each batch of rollouts."""
    drop_truncated: bool = False
    """Leave completions that reach the length limit out of the loss. Their rewards still count in the baseline."""
    dynamic_sampling: bool = False
    """As in DAPO: replace each group whose rewards are all equal by one for a new prompt."""
    max_sampling_rounds: PositiveInt = 10
    kl_weight: float = Field(0.0, ge=0)
    """The weight of the KL term to the policy at step 0."""

    loss_type: Literal["grpo", "dapo", "dr_grpo", "cispo", "sapo"] | None = None
    """Makes `grpo` TRL's loss of this name."""
    importance_sampling_level: Literal["token", "sequence"] | None = None
    """Whether each token has a ratio, or each completion."""
    clip: float = Field(0.2, gt=0)
    """How far the ratio may move from 1 before its gradient is cut."""
    epsilon_high: PositiveFloat | None = None
    """The same upwards, by default `clip`. For `cispo` it is the ratio's cap itself, by default 5."""
    delta: float | None = Field(None, gt=1)
    """A cap on the ratio where the advantage is negative."""
    sapo_temperature_pos: PositiveFloat = 1.0
    sapo_temperature_neg: PositiveFloat = 1.05
    top_entropy_quantile: float = Field(1.0, gt=0, le=1)
    """The share of the batch's tokens that the policy term keeps: those that were drawn with the most entropy."""
    sampler_correction: SamplerCorrection | None = None
    use_bias_correction_kl: bool | None = None
    """Multiply a token's KL term by its ratio. By default on with `loss_type`, as in TRL."""

    exponent: float = Field(1.5, ge=1)
    """The exponent in SPG's upper bound."""
    upper_bound_share: float = Field(0.5, ge=0, le=1)
    """How much of a negative-advantage completion's score is that bound."""

    beta: float | None = Field(None, ge=0, le=1)
    """TRL's divergence from the teacher: 0 is the forward KL, 1 the reverse, and between them is a JSD."""
    teacher_weight: PositiveFloat | None = None
    """The weight of that divergence beside a policy loss, by default 1."""
    entropy_weight: PositiveFloat | None = None
    """The weight of dParallel's term, which makes the student surer where it is already right."""
    correct_only: bool | None = None
    """Distil only on the completions that a reward with verdicts finds correct."""

    @model_validator(mode="before")
    @classmethod
    def _short_forms(cls, value: Any) -> Any:
        value = {"name": value} if isinstance(value, str) or callable(value) else value
        if not isinstance(value, dict):
            return value
        if value.get("name") == "distill":
            value = {"group_size": 1} | value
        if isinstance(value.get("scale_rewards"), bool):
            value = value | {"scale_rewards": "group" if value["scale_rewards"] else "none"}
        return _with_custom_kl_weight(value)

    @field_validator("name")
    @classmethod
    def _known_loss(cls, value: Any) -> Choice:
        return check_choice("objective", value, LOSS_NAMES)

    @field_validator("advantage")
    @classmethod
    def _known_advantage(cls, value: Any) -> Choice:
        return check_choice("advantage", value, ADVANTAGE_NAMES)

    @field_validator("loss_type", mode="before")
    @classmethod
    def _not_bnpo(cls, value: Any) -> Any:
        if value == "bnpo":
            raise ValueError("bnpo's update depends on how a batch is split. Use dapo, which is bnpo on a whole batch")
        return value

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.loss_type and self.name != "grpo":
            raise ValueError(f"loss_type chooses one of TRL's losses in place of {name_of(self.name)}: keep one")
        loss = "your own loss" if is_custom(self.name) else self.loss_type or self.name
        for key, readers in _READERS.items():
            if loss not in readers and self._is_set(key):
                raise ValueError(f"{loss} has no use for `{key}`, which belongs to {', '.join(readers)}")
        if self.group_size < 2 and self.uses_rewards:
            raise ValueError("group_size must be at least 2, since an advantage compares a prompt's completions")
        if self.name == "token_grpo" and self.importance_sampling_level == "sequence":
            raise ValueError("token_grpo has a ratio for each token. For one a completion, set name: grpo")
        if self.advantage == "dipod" and (self.scale_rewards in ("group", "batch") or self.name == "wd1"):
            raise ValueError("dipod adds a constant, which scale_rewards would blow up and wd1 cancel: keep one")
        if self._is_set("max_sampling_rounds") and not self.dynamic_sampling:
            raise ValueError("max_sampling_rounds belongs to dynamic sampling: set dynamic_sampling too")
        self.resolved_options  # noqa: B018
        return self

    def _is_set(self, key: str) -> bool:
        return getattr(self, key) != type(self).model_fields[key].default

    @property
    def resolved_options(self) -> dict[str, Any]:
        """The keyword arguments of the user's loss. One that takes `kl_weight` is given the section's."""
        if not is_custom(self.name):
            return {}
        model = options_model(function_of(self.name), 1)
        passed_on = {"kl_weight": self.kl_weight} if "kl_weight" in model.model_fields else {}
        return resolve_options(name_of(self.name), model, self.options | passed_on)

    @property
    def needs_reference(self) -> bool:
        return self.kl_weight > 0

    @property
    def uses_rewards(self) -> bool:
        """Whether the loss has a policy term. Without one, rewards are only logged."""
        return self.name != "distill"

    @property
    def skips_zero_advantages(self) -> bool:
        """Whether a completion with an advantage of 0 is known to have no gradient, and so need not be scored."""
        return not is_custom(self.name) and not self.kl_weight and self.beta is None

    def with_teacher(self, is_self: bool) -> "ObjectiveConfig":
        """Fills in TRL's reverse KL, or for self-distillation the JSD, since the reverse KL collapses there."""
        return self if self.beta is not None else self.model_copy(update={"beta": 0.5 if is_self else 1.0})

    def variant(self, estimator: EstimatorConfig) -> Variant:
        """Returns the variant of GRPO that these settings choose.

        A `loss_type` goes by token wherever the estimator allows. A preset says itself whether it does.
        """
        loss_type, by_token = PRESETS.get(self.name, PRESETS["grpo"])
        if self.loss_type:
            loss_type, by_token = self.loss_type, estimator.estimator.per_token
        ratios = self.importance_sampling_level == "token" if self.importance_sampling_level else by_token
        corrects_kl = bool(self.loss_type) if self.use_bias_correction_kl is None else self.use_bias_correction_kl
        return Variant(loss_type, ratios, token_kl=ratios or by_token, corrects_kl=corrects_kl)


def check_estimator(objective: ObjectiveConfig, estimator: EstimatorConfig) -> None:
    """Refuses an objective that needs other scores than the estimator gives."""
    name, kind = estimator.name, estimator.estimator
    if kind.quantity == NO_LIKELIHOOD and objective.uses_rewards and not is_custom(objective.name):
        raise ValueError(f"{name} estimates no likelihood, so it is for objective: distill. Use full_block")
    by_token = {
        "token_grpo": objective.name == "token_grpo" and name != "exact",
        "importance_sampling_level: token": objective.importance_sampling_level == "token",
        "top_entropy_quantile": objective.top_entropy_quantile < 1,
    }
    for key, asked in by_token.items():
        if asked and not kind.per_token and not is_custom(name):
            raise ValueError(
                f"{key} needs a log-probability for every token, but {name} only estimates their sum. "
                "Use estimator trajectory, or leave it out for a ratio by sequence"
            )
    if objective.sampler_correction and not (kind.replays and estimator.resolved_options.get("merge", 1) == 1):
        raise ValueError(
            f"sampler_correction compares the sampler's own steps, which {estimator.label} does not score. "
            "Use estimator trajectory, without `merge`"
        )
    if objective.use_bias_correction_kl and not objective.variant(estimator).token_kl:
        raise ValueError(
            "use_bias_correction_kl corrects a KL term by token, and this one is by sequence. Remove it, "
            "or use a loss_type with estimator trajectory"
        )
    if objective.name == "spg" and kind.per_token:
        raise ValueError(
            f"spg bounds an ELBO from both sides, and {name} is no ELBO. Use estimator spg_block or full_block"
        )


def why_no_token_credit(objective: ObjectiveConfig, estimator: EstimatorConfig) -> str | None:
    """Says why these settings cannot honour advantages that differ within a completion, if they cannot."""
    if objective.name in ("spg", "wd1"):
        return f"{objective.name} weighs whole completions. Use objective grpo"
    if not estimator.estimator.blockwise:
        return f"{estimator.name} scores a token in views that show later blocks. Use full_block or trajectory"
    return None
