"""What the vLLM client and the plugin inside the server agree on."""

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt

from rl_dlm.rollout.config import ORDER_TEMPERATURE, Order
from rl_dlm.section import Section

ARGUMENT, TAIL = "rl_dlm", "rl_dlm_tail"
RULES = {"steps_per_block", "order", "order_temperature", "threshold"}
"""The keys of `sampling` that travel in `Extras`."""
_SHAPE = ("model_type", "vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_key_value_heads")


class Extras(Section):
    """A request's settings, as JSON in `vllm_xargs`. Temperature, top-p and top-k are vLLM's own."""

    steps_per_block: PositiveInt | None = None
    order: Order = "tempered"
    order_temperature: PositiveFloat = ORDER_TEMPERATURE
    threshold: float | None = Field(None, ge=0, le=1)
    key: tuple[NonNegativeInt, NonNegativeInt, NonNegativeInt] | None = None
    sample: NonNegativeInt = 0
    tag: str | None = None
    """The name under which the server keeps the rollout's record until it is collected."""


def cached_length(prompt_length: int, block_size: int, logit_shift: bool) -> int:
    """Counts the tokens in the prompt's whole blocks. With the shift, at least the last one joins a canvas."""
    return (prompt_length - logit_shift) // block_size * block_size


def shape_of(config: object) -> dict[str, object]:
    return {key: getattr(config, key) for key in _SHAPE}
