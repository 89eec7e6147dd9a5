"""One sampled response."""

from dataclasses import dataclass, field, fields
from typing import Any, Literal

Cache = Literal["exact", "prefix", "dual"]


@dataclass(frozen=True)
class Rollout:
    """A sampled response and the record of its denoising. A method keeps its own state in a subclass's fields."""

    prompt_ids: list[int]
    completion_ids: list[int]
    """The tokens up to and including the first stop token or stop text, and never past `max_new_tokens`."""
    text: str
    """The completion without its special tokens."""
    truncated: bool
    """Whether the length limit, and no stop token or stop text, ended the completion."""
    response_ids: list[int]
    """Every denoised block in full. This is what is scored."""
    reveal_steps: list[int]
    """For each response token, the denoising step that revealed it, counted from 0 across blocks."""
    log_probs: list[float]
    """For each response token, its log-probability at that step: at the sampling temperature (1 if greedy)."""
    block_size: int
    canvas_length: int
    """The response positions that the sampler could fill."""
    passes: int
    """Forward passes of the model, without the prompt's own."""
    extra_passes: float = 0.0
    """The sampler's other work, counted in forward passes."""
    entropies: list[float] = field(default_factory=list, compare=False)
    """For each response token, the entropy of the distribution that it was drawn from, if the sampler records it."""
    fallbacks: list[bool] = field(default_factory=list, compare=False)
    """Under a threshold, whether each response token was revealed without passing it, if the sampler records it."""
    reused: int = field(default=0, compare=False)
    """The prompt positions whose keys the sampler still held from the episode's last turn."""

    @property
    def tokens_per_pass(self) -> float:
        return len(self.response_ids) / (self.passes + self.extra_passes)

    @property
    def method_state(self) -> dict[str, Any]:
        """The fields that a subclass adds. Checkpoints store them, so they are NumPy arrays or plain values."""
        return {each.name: getattr(self, each.name) for each in fields(self)[len(fields(Rollout)) :]}
