"""The recipe's `eval` section."""

from typing import Any, Literal, Self

from pydantic import Field, PositiveInt, model_validator

from rl_dlm.recipe.sampling import SamplingConfig
from rl_dlm.section import Section
from rl_dlm.user_functions import is_custom

Measure = Literal["length", "repetition", "distinct", "copying", "perplexity", "rouge", "correction"]
DRAWING_KEYS = {"temperature", "top_p", "top_k", "order_temperature"}


class EvalConfig(Section):
    sampling: dict[str, Any] = {}
    """Keys that override `sampling` for evaluation, which is greedy unless they say how to draw."""
    samples: PositiveInt = 1
    """Completions for each prompt, for pass@k."""
    stop_at_accuracy: float | None = Field(None, gt=0, le=1)
    """End training at the first evaluation that reaches this. Use it with a validation split."""
    measures: tuple[Measure, ...] = ()
    """What `rl-dlm eval` reports besides the rewards."""
    perplexity_model: str = "openai-community/gpt2-large"
    corruption: float = Field(0.1, gt=0, lt=1)
    """The share of tokens that the measure `correction` replaces at random."""

    @model_validator(mode="after")
    def _check(self) -> Self:
        for key, measure in (("perplexity_model", "perplexity"), ("corruption", "correction")):
            if measure not in self.measures and getattr(self, key) != EvalConfig.model_fields[key].default:
                raise ValueError(f"`{key}` belongs to the measure {measure}: add that to `measures`")
        return self

    def sampling_over(self, base: SamplingConfig) -> SamplingConfig:
        """Returns the sampler of evaluation, which is greedy unless a way to draw, or several samples, is asked for."""
        greedy: dict[str, Any] = {}
        if base.temperature and self.samples == 1 and not self.sampling.keys() & DRAWING_KEYS:
            greedy = {"temperature": 0} | ({"order": "confidence"} if base.order == "random" else {})
        try:
            config = base.changed(greedy | self.sampling)
        except ValueError as error:
            raise ValueError(f"eval.sampling: {error}") from None
        draws_noise = config.order == "random" or is_custom(config.order) or config.section.draws_noise
        if self.samples > 1 and config.temperature == 0 and not draws_noise:
            raise ValueError("eval.samples is above 1, but at temperature 0 all would be the same. Raise it")
        return config
