"""The recipe's `eval` section."""

from typing import Any

from pydantic import Field, PositiveInt, ValidationError

from rl_dlm.rollout.config import SamplingConfig
from rl_dlm.section import Section, explain


class EvalConfig(Section):
    sampling: dict[str, Any] = {}
    """Keys that override `sampling` for evaluation."""
    samples: PositiveInt = 1
    """Completions for each prompt, for pass@k."""
    stop_at_accuracy: float | None = Field(None, gt=0, le=1)
    """End training at the first evaluation that reaches this. Use it with a validation split."""

    def sampling_over(self, base: SamplingConfig) -> SamplingConfig:
        try:
            config = SamplingConfig.model_validate(base.model_dump() | self.sampling)
        except ValidationError as error:
            raise ValueError(f"eval.sampling: {explain(error, SamplingConfig)}") from None
        if self.samples > 1 and config.temperature == 0 and config.order != "random":
            raise ValueError("eval.samples is above 1, but at temperature 0 all would be the same. Raise it")
        return config
