"""Runs any plan on any model, as cheaply as the model's attention allows."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from rl_dlm.estimators.packing import packed_states, padded_states, prompt_key, shared_length
from rl_dlm.estimators.plan import Plan
from rl_dlm.heap import trim_heap
from rl_dlm.models.diffusion_lm import DiffusionLM

DEFAULT_POSITIONS_PER_PASS = 8192
# The head runs on pieces of at most this many logits: 128 MB in float32.
LOGITS_PER_PIECE = 2**25


@dataclass(frozen=True)
class Scores:
    """One entry for each scored token of each view, in the order of the plans."""

    log_probs: Tensor  # [scored]
    weights: Tensor  # [scored]
    plan: Tensor  # [scored]
    view: Tensor  # [scored], counted across plans
    position: Tensor  # [scored], counted from the response's start
    lengths: Tensor  # [plans]: N, the response tokens in scored blocks

    def with_log_probs(self, log_probs: Tensor) -> "Scores":
        return replace(self, log_probs=log_probs)

    def sum_by_plan(self, values: Tensor) -> Tensor:
        """[scored] to [plans]."""
        return values.new_zeros(len(self.lengths)).index_put((self.plan,), values, accumulate=True)

    def sum_by_position(self, values: Tensor) -> Tensor:
        """[scored] to [plans, length]."""
        shape = (len(self.lengths), int(self.lengths.max()) if len(self.lengths) else 0)
        return values.new_zeros(shape).index_put((self.plan, self.position), values, accumulate=True)

    def total(self) -> Tensor:
        """S: each plan's estimate, [plans]."""
        return self.sum_by_plan(self.weights * self.log_probs)


def _units(plans: Sequence[Plan], limit: int) -> Iterator[Plan]:
    """The plans, cut where one alone would pass the limit."""
    for plan in plans:
        response = plan.response
        if response.spec.block_causal:
            # Every piece repeats the clean text, so it keeps room for a noisy copy of the response.
            room = max(limit - len(response.tokens), len(response.tokens))
            size = room // max((len(view.ids) for view in plan.views), default=1) + 1
        else:
            size = 1
        for first in range(0, len(plan.views), size):
            yield Plan(response, plan.views[first : first + size])


def chunk(plans: Sequence[Plan], limit: int) -> list[list[Plan]]:
    """Consecutive pieces of the plans that take about `limit` positions each, or as few as one piece needs."""
    chunks: list[list[Plan]] = []
    used, previous = 0, None
    for unit in _units(plans, limit):
        own, prompt, key = unit.response.canvas_end, 0, None
        if unit.response.spec.block_causal:
            prompt, key = shared_length(unit), prompt_key(unit)
            own = max(view.start for view in unit.views) - prompt + sum(len(view.ids) for view in unit.views)
        used += own + prompt * (key != previous)
        if not chunks or used > limit:
            chunks.append([])
            used = own + prompt
        chunks[-1].append(unit)
        previous = key
    return chunks


def recomputed(function: Callable[..., Tensor], *arguments: object) -> Tensor:
    """Keeps nothing for the backward pass."""
    if torch.is_grad_enabled():
        return checkpoint(function, *arguments, use_reentrant=False)
    return function(*arguments)


@dataclass(frozen=True)
class Scorer:
    """`most` gives the largest of a number over the ranks that must run the same passes, if there are such ranks."""

    model: DiffusionLM
    temperature: float = 1.0
    positions_per_pass: int = DEFAULT_POSITIONS_PER_PASS
    most: Callable[[int], int] = int
    dropout: bool = False

    def __call__(self, plans: Sequence[Plan]) -> Scores:
        views = [(index, plan.response, view) for index, plan in enumerate(plans) for view in plan.views]
        counts = [len(view.scored) for _, _, view in views]

        joined = self._joined
        return Scores(
            log_probs=torch.cat([recomputed(self._head, *piece) for piece in self._pieces(plans)]),
            weights=joined([view.weights for _, _, view in views], torch.float32),
            plan=joined([np.repeat([index for index, _, _ in views], counts)]),
            view=joined([np.repeat(np.arange(len(views)), counts)]),
            position=joined([view.scored - response.prompt_length for _, response, view in views]),
            lengths=joined([np.array([len(plan.response) for plan in plans])]),
        )

    @torch.no_grad()
    def likeliest(self, plans: Sequence[Plan]) -> tuple[Tensor, Tensor]:
        """At each scored position, the model's own pick and its probability: two [scored] tensors."""
        tops = [self.model.token_logits(states).softmax(-1).max(-1) for states, *_ in self._pieces(plans)]
        return torch.cat([top.indices for top in tops]), torch.cat([top.values for top in tops])

    def _joined(self, arrays: Sequence[np.ndarray], dtype: torch.dtype = torch.long) -> Tensor:
        return torch.from_numpy(np.concatenate([np.zeros(0), *arrays])).to(self.model.device, dtype)

    def _pieces(self, plans: Sequence[Plan]) -> Iterator[tuple[Tensor, ...]]:
        """The scored positions' states and targets, cut into what the head takes at once."""
        chunks = chunk(plans, self.positions_per_pass)
        chunks += [[]] * (max(1, self.most(len(chunks))) - len(chunks))
        # The last chunk is the first to run backward, so keeping its activations leaves the peak at one chunk.
        body = self._body if len(chunks) == 1 else self._body_after_trimming
        states = torch.cat([*(recomputed(body, plans) for plans in chunks[:-1]), body(chunks[-1])])
        count = self.most(len(states) * self.model.backbone.config.vocab_size // LOGITS_PER_PIECE + 1)
        return zip(*(tensor.tensor_split(count) for tensor in (states, *self._targets(plans))), strict=True)

    def _body(self, plans: Sequence[Plan]) -> Tensor:
        with nullcontext() if self.dropout else self.model.without_dropout():
            return self._chunk_states(plans)

    def _body_after_trimming(self, plans: Sequence[Plan]) -> Tensor:
        """Each chunk's graph pins holes in the heap, so on a CPU resident memory would grow with every chunk."""
        if torch.is_grad_enabled() and self.model.device.type == "cpu":
            trim_heap()
        return self._body(plans)

    def _chunk_states(self, plans: Sequence[Plan]) -> Tensor:
        model = self.model
        if not plans:
            # A rank with nothing to score still owes its peers a pass, and a gradient of zero.
            return model.padded_states(torch.tensor([[0]], device=model.device))[0, :0]
        return packed_states(model, plans) if model.spec.block_causal else padded_states(model, plans)

    def _targets(self, plans: Sequence[Plan]) -> list[Tensor]:
        return [self._joined([plan.response.tokens[view.scored] for plan in plans for view in plan.views])]

    def _head(self, states: Tensor, *targets: Tensor) -> Tensor:
        return self._token_log_probs(self.model.token_logits(states), targets[0])

    def _token_log_probs(self, logits: Tensor, tokens: Tensor) -> Tensor:
        if self.temperature != 1:
            logits = logits / self.temperature
        return logits.log_softmax(-1).gather(1, tokens[:, None])[:, 0]
