"""One sampled response."""

from dataclasses import dataclass, field

import numpy as np


@dataclass(frozen=True)
class Rollout:
    prompt_ids: list[int]
    completion_ids: list[int]
    """Through the first stop token, and never past `max_new_tokens`."""
    text: str
    """The completion without its special tokens."""
    truncated: bool
    """Whether the length limit, and no stop token, ended the completion."""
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
    """The other work of a latent sampler, in forward passes."""
    prefix: np.ndarray | None = field(default=None, compare=False, repr=False)
    """The [registers, width] embeddings of the latent that guided it."""
    path: np.ndarray | None = field(default=None, compare=False, repr=False)
    """The [passes, response, code] continuous states of an Euler sampler."""

    @property
    def tokens_per_pass(self) -> float:
        return len(self.response_ids) / (self.passes + self.extra_passes)
