"""The recipe's `sampling` section, with a key for each method's sampler."""

from typing import Any

from pydantic import create_model

from rl_dlm.errors import UserError
from rl_dlm.methods.table import SAMPLERS
from rl_dlm.models.spec import DiffusionSpec
from rl_dlm.rollout.config import BaseSamplingConfig
from rl_dlm.section import merged, validated

_METHOD_KEYS: dict[str, Any] = {key: (section | None, None) for key, section in SAMPLERS.items()}
_WithMethodKeys: Any = create_model("WithMethodKeys", __base__=BaseSamplingConfig, **_METHOD_KEYS)


class SamplingConfig(_WithMethodKeys):
    """Says how completions are sampled."""

    def changed(self, changes: dict[str, Any]) -> "SamplingConfig":
        """Returns these settings with other values for some keys. Inner sections are merged key by key."""
        keeps_order = changes.get("order", "tempered") == "tempered"
        kept = self.model_dump(exclude=None if keeps_order else {"order_temperature"})
        return validated(SamplingConfig, merged(kept, changes))

    def for_model(self, spec: DiffusionSpec) -> "SamplingConfig":
        """Returns the settings with which this model samples. One that has no mask token has a sampler of its own."""
        key = next(key for key, section in SAMPLERS.items() if not section.needs_mask)
        if spec.mask_id is None:
            context = f"This model has no mask token, so its sampler is sampling.{key}: "
            return validated(SamplingConfig, dict(self) | {key: getattr(self, key) or {}}, context)
        if not self.section.needs_mask:
            raise UserError(f"sampling.{key} is for a model that has no mask token. Remove it.")
        return self
