"""One sampled response."""

from dataclasses import dataclass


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

    @property
    def passes(self) -> int:
        return max(self.reveal_steps) + 1
