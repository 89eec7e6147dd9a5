"""Plans: plain data that says what to score. Positions count from the first prompt token."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from rl_dlm.models.spec import DiffusionSpec
from rl_dlm.rollout.rollout import Cache, Rollout


@dataclass(frozen=True)
class View:
    """A noised window of whole blocks. What precedes it is clean; what follows is as the sampler saw it."""

    start: int
    ids: np.ndarray  # [window]
    scored: np.ndarray  # [scored]
    weights: np.ndarray  # [scored]
    method_state: Mapping[str, Any] = field(default_factory=dict, kw_only=True)
    """What a method's scorer needs to know of this view: NumPy arrays or plain values."""


@dataclass(frozen=True)
class Response:
    """A prompt and its response, cut where the sampler cut it."""

    spec: DiffusionSpec
    tokens: np.ndarray  # [prompt + response]
    prompt_length: int
    block_size: int
    canvas_end: int
    reveal_steps: np.ndarray | None = None  # [prompt + response], -1 on the prompt
    uncertainty: np.ndarray | None = None  # [prompt + response]: 1 - a token's probability when it was revealed
    method_state: Mapping[str, Any] = field(default_factory=dict)
    """What a method's scorer needs besides the tokens: the fields of its subclass of `Rollout`."""
    cache: Cache = "exact"
    """The sampler's cache that its views are scored through. Under an approximate one, a view is of one block."""
    entropies: np.ndarray | None = None  # [response], of the distributions that the tokens were drawn from
    fallbacks: np.ndarray | None = None  # [response]: whether a token was revealed without passing the threshold
    any_order: bool = False
    """Whether the block ELBO also takes orders that the sampler cannot, with a block's first token later."""

    @classmethod
    def from_rollout(cls, spec: DiffusionSpec, rollout: Rollout) -> "Response":
        length = len(rollout.prompt_ids)
        return cls(
            spec,
            np.array(rollout.prompt_ids + rollout.response_ids),
            length,
            rollout.block_size,
            length + rollout.canvas_length,
            np.array([-1] * length + rollout.reveal_steps),
            -np.expm1([0.0] * length + rollout.log_probs),
            rollout.method_state,
            entropies=np.array(rollout.entropies) if rollout.entropies else None,
            fallbacks=np.array(rollout.fallbacks) if rollout.fallbacks else None,
        )

    def __len__(self) -> int:
        return len(self.tokens) - self.prompt_length

    @property
    def scores_single_blocks(self) -> bool:
        """Whether a view must be of one block, with clean text before it."""
        return self.cache != "exact" or self.spec.causal_prefix

    @property
    def positions(self) -> np.ndarray:
        return np.arange(self.prompt_length, len(self.tokens))

    @cached_property
    def first_block_start(self) -> int:
        return self.spec.first_block_start(self.prompt_length, self.block_size)

    @cached_property
    def blocks(self) -> list[np.ndarray]:
        """The response positions of each block."""
        end = len(self.tokens)
        starts = range(self.first_block_start, end, self.block_size) if len(self) else ()
        return [np.arange(max(start, self.prompt_length), min(start + self.block_size, end)) for start in starts]

    @cached_property
    def canvas(self) -> np.ndarray:
        """The tokens, then masks up to the canvas's end."""
        return np.concatenate([self.tokens, np.full(self.canvas_end - len(self.tokens), self.spec.mask_id)])

    def block_start(self, position: int) -> int:
        return position - (position - self.first_block_start) % self.block_size

    def view(
        self, masked: ArrayLike, weights: ArrayLike, scored: ArrayLike | None = None, through: int | None = None
    ) -> View:
        """Masks positions and scores them, or those of them in `scored`, with one weight or one each.

        The window spans the blocks of the masked positions, and on to the block of position `through`.
        """
        masked = np.asarray(masked)
        scored = masked if scored is None else np.asarray(scored)
        start = max(0, self.block_start(int(masked.min())))
        end = self.block_start(max(int(masked.max()), through or 0)) + self.block_size
        ids = self.canvas[start:end].copy()
        ids[masked - start] = self.spec.mask_id
        return View(start, ids, scored, np.full(len(scored), weights, dtype=np.float64))


@dataclass(frozen=True)
class Plan:
    """The views of a response that are scored. The new, old and reference policies all get the same plan."""

    response: Response
    views: Sequence[View]
