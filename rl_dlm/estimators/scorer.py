"""Runs any plan on any model, as cheaply as the model's attention allows."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from itertools import islice
from pkgutil import resolve_name
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from rl_dlm.estimators.chunking import checkpointing_saving, chunk, count_positions
from rl_dlm.estimators.packing.table import packing_of
from rl_dlm.estimators.plan import Plan
from rl_dlm.models.diffusion_lm import DiffusionLM
from rl_dlm.models.heap import trim_heap
from rl_dlm.models.transfers import upload
from rl_dlm.rollout.config import BaseSamplingConfig
from rl_dlm.rollout.unmasking import CPU_LOGITS

DEFAULT_POSITIONS_PER_PASS = 8192
# One call of the head makes at most this many logits: 128 MB in float32.
LOGITS_PER_CALL = 2**25
LEAST_LOG_PROB = -1e4  # its exponential is 0, but unlike minus infinity it leaves no NaN in a product with that


@dataclass(frozen=True)
class Scores:
    """Holds one entry for each scored token of each view, in the order of the plans."""

    log_probs: Tensor  # [scored]
    weights: Tensor  # [scored]
    plan: Tensor  # [scored]
    view: Tensor  # [scored], counted across plans
    position: Tensor  # [scored], counted from the response's start
    lengths: Tensor  # [plans]: N, the response tokens in scored blocks
    counts: list[int]  # each plan's entries, on the host
    longest: int  # of `lengths`, on the host
    entropies: Tensor | None = None  # [scored], of the distributions that `log_probs` are from
    teacher: "Scores | None" = None  # of the same entries
    divergences: Tensor | None = None  # [scored], in a teacher's scores: the student's from it
    entropies_where_right: Tensor | None = None  # [scored], dParallel's term

    def with_log_probs(self, log_probs: Tensor) -> "Scores":
        return replace(self, log_probs=log_probs, entropies=None, teacher=None, entropies_where_right=None)

    def joined(self, turn_lengths: Sequence[Sequence[int]]) -> "Scores":
        """Makes one plan of each episode's, as if its turns' responses, which have these lengths, were one."""
        if len(turn_lengths) == len(self.counts):
            return self
        device, counts, totals = self.plan.device, iter(self.counts), list(map(sum, turn_lengths))
        episode = np.repeat(np.arange(len(totals)), list(map(len, turn_lengths)))
        offset = np.concatenate([np.cumsum(lengths) - lengths for lengths in turn_lengths])
        return replace(
            self,
            plan=upload(episode, device)[self.plan],
            position=self.position + upload(offset, device)[self.plan],
            lengths=upload(np.array(totals), device),
            counts=[sum(islice(counts, len(lengths))) for lengths in turn_lengths],
            longest=max(totals),
            teacher=self.teacher and self.teacher.joined(turn_lengths),
        )

    def split_by_plan(self, values: Tensor) -> tuple[Tensor, ...]:
        """Splits [scored] values into a tensor for each plan."""
        return values.split(self.counts) if self.counts else ()

    def sum_by_plan(self, values: Tensor) -> Tensor:
        """Sums [scored] values into [plans]."""
        return values.new_zeros(len(self.lengths)).index_put((self.plan,), values, accumulate=True)

    def sum_by_position(self, values: Tensor) -> Tensor:
        """Sums [scored] values into [plans, length]."""
        shape = (len(self.lengths), self.longest)
        return values.new_zeros(shape).index_put((self.plan, self.position), values, accumulate=True)

    def total(self) -> Tensor:
        """Returns S, each plan's estimate of its log-likelihood: [plans]."""
        return self.sum_by_plan(self.weights * self.log_probs)


def recomputed(function: Callable[..., Tensor], first: Tensor, *others: object) -> Tensor:
    """Calls the function without keeping its activations. The backward pass calls it again, with the same dropout.

    `first` must be on the model's device: torch restores a GPU's generator only if an argument is there.
    """
    if torch.is_grad_enabled():
        return checkpoint(function, first, *others, use_reentrant=False)
    return function(first, *others)


@dataclass(frozen=True)
class Scorer:
    """Computes the log-probability of every scored token of some plans.

    A method's subclass overrides `states`, to feed the model something else, or `targets` and `log_probs`, to score
    something else.
    """

    model: DiffusionLM
    temperature: float = 1.0
    positions_per_pass: int = DEFAULT_POSITIONS_PER_PASS
    max_over_ranks: Callable[[int], int] | None = None
    """Agrees on a number of passes between ranks, if sharded weights make them all run as many."""
    dropout: bool = False
    recomputed_chunk: Callable[..., Tensor] = recomputed
    """Runs a chunk whose activations are not kept. A backend may give each a backward call of its own."""
    with_entropies: bool = False
    chunks_as_checkpointed: bool = False
    """Chunk as under activation checkpointing, also without a gradient, so that scores round as the policy's do."""
    section: Any = None
    """The section of the sampler whose rollouts are scored, for a method's subclass."""
    logits_per_call: ClassVar[int] = LOGITS_PER_CALL

    def __call__(self, plans: Sequence[Plan]) -> Scores:
        outputs = [recomputed(self._head, *inputs) for inputs in self._head_inputs(plans)]
        return self._as_scores(plans, torch.cat(outputs, dim=1))

    def _as_scores(self, plans: Sequence[Plan], outputs: Tensor) -> Scores:
        views = [(index, plan.response, view) for index, plan in enumerate(plans) for view in plan.views]
        counts = [len(view.scored) for _, _, view in views]
        joined = self._joined
        return Scores(
            log_probs=outputs[0],
            weights=joined([view.weights for _, _, view in views], np.float32),
            plan=joined([np.repeat([index for index, _, _ in views], counts)]),
            view=joined([np.repeat(np.arange(len(views)), counts)]),
            position=joined([view.scored - response.prompt_length for _, response, view in views]),
            lengths=joined([np.array([len(plan.response) for plan in plans])]),
            counts=[sum(len(view.scored) for view in plan.views) for plan in plans],
            longest=max((len(plan.response) for plan in plans), default=0),
            entropies=outputs[1] if self.with_entropies else None,
        )

    def logits(self, plans: Sequence[Plan]) -> Iterator[Tensor]:
        """Yields the untempered logits of the scored positions, in [scored, vocab] slices."""
        return (self.model.token_logits(states) for states, *_ in self._head_inputs(plans))

    @torch.no_grad()
    def likeliest(self, plans: Sequence[Plan]) -> tuple[Tensor, Tensor]:
        """Returns the likeliest token at each scored position, and its probability: two [scored] tensors."""
        tops = [logits.softmax(-1).max(-1) for logits in self.logits(plans)]
        return torch.cat([top.indices for top in tops]), torch.cat([top.values for top in tops])

    def _agreed(self, passes: int) -> int:
        return self.max_over_ranks(passes) if self.max_over_ranks else passes

    def _joined(self, arrays: Sequence[np.ndarray], dtype: type = np.int64) -> Tensor:
        return upload(np.concatenate([np.zeros(0), *arrays]).astype(dtype), self.model.device)

    def _chunks(self, plans: Sequence[Plan]) -> list[list[Plan]]:
        """Divides the plans into passes, of which there is at least one.

        Chunks that run again take the place of activation checkpointing, since both together would run each layer
        three times. They are then smaller, and are used only where they keep less than one checkpointed pass would.
        """
        chunks = chunk(plans, self.positions_per_pass)
        if (self.chunks_as_checkpointed or self.model.checkpoints_activations) and self._agreed(len(chunks)) > 1:
            saving = checkpointing_saving(self.model.backbone.config.num_hidden_layers)
            whole, chunks = [plan for plan in plans if plan.views], chunk(plans, int(self.positions_per_pass / saving))
            largest = max(map(count_positions, chunks), default=0)
            if self._agreed(count_positions(whole)) <= saving * self._agreed(largest):
                return [whole]
        return chunks + [[]] * (max(1, self._agreed(len(chunks))) - len(chunks))

    def all_states(self, plans: Sequence[Plan]) -> Tensor:
        """Runs the body in chunks, and returns the [scored, width] states."""
        *earlier, last = self._chunks(plans)
        # The last chunk is the first to run backward, so keeping its activations leaves the peak at one chunk.
        on_device = torch.empty(0, device=self.model.device)
        chunks = [self.recomputed_chunk(self._one_of_several, on_device, plans) for plans in earlier]
        return torch.cat([*chunks, self._one_of_several(on_device, last) if earlier else self._body(last)])

    def _head_inputs(self, plans: Sequence[Plan]) -> Iterator[tuple[Tensor, ...]]:
        """Slices the scored positions' states and targets into what the head takes."""
        targets, states = self.targets(plans), self.all_states(plans)  # a teacher's pass ends before this one begins
        count = self._agreed(len(states) * self.model.backbone.config.vocab_size // self.logits_per_call + 1)
        return zip(*(tensor.tensor_split(count) for tensor in (states, *targets)), strict=True)

    def _body(self, plans: Sequence[Plan]) -> Tensor:
        with nullcontext() if self.dropout else self.model.without_dropout():
            return self.states(plans)

    def _one_of_several(self, on_device: Tensor, plans: Sequence[Plan]) -> Tensor:
        if torch.is_grad_enabled() and on_device.is_cpu:
            trim_heap()  # each chunk's graph pins holes in the heap, so resident memory would grow
        with self.model.without_checkpointing():
            return self._body(plans)

    def states(self, plans: Sequence[Plan]) -> Tensor:
        """Runs the body on one chunk, and returns the [scored, width] states that predict its scored tokens."""
        model = self.model
        if not plans:
            # A rank with nothing to score still owes its peers a pass, and a gradient of zero.
            # It selects as a real chunk does, so that ZeRO-3 sees the recomputation start at the same point.
            return model.idle_states().index_select(0, self._joined([]))
        return packing_of(plans[0]).states(model, plans)

    def targets(self, plans: Sequence[Plan]) -> list[Tensor]:
        """Returns what `log_probs` is given besides the logits, as [scored, ...] tensors. The first is the tokens."""
        return [self._joined([plan.response.tokens[view.scored] for plan in plans for view in plan.views])]

    def _head(self, states: Tensor, *targets: Tensor) -> Tensor:
        """Runs the head on [scored, width] states. Returns a row of log-probabilities, then maybe one of entropies."""
        logits = self.model.token_logits(states, widened=False)
        if not logits.is_cpu:
            return self._scores(logits.float(), *targets)
        parts = (tensor.split(CPU_LOGITS // logits.shape[1] + 1) for tensor in (logits, *targets))
        return torch.cat([self._scores(part.float(), *rest) for part, *rest in zip(*parts, strict=True)], dim=1)

    def _scores(self, logits: Tensor, *targets: Tensor) -> Tensor:
        if not self.with_entropies:
            return self.log_probs(logits, *targets)[None]
        every = self.tempered(logits, *targets).log_softmax(-1).clamp(min=LEAST_LOG_PROB)
        return torch.stack([self.log_probs(logits, *targets), -(every.exp() * every).sum(-1)])

    def log_probs(self, logits: Tensor, *targets: Tensor) -> Tensor:
        """Turns [scored, vocab] logits into the [scored] log-probabilities of their targets."""
        return self.tempered(logits, *targets).log_softmax(-1).gather(1, targets[0][:, None])[:, 0]

    def tempered(self, logits: Tensor, *targets: Tensor) -> Tensor:
        return logits if self.temperature == 1 else logits / self.temperature


def make_scorer(
    model: DiffusionLM,
    config: BaseSamplingConfig,
    positions_per_pass: int = DEFAULT_POSITIONS_PER_PASS,
    max_over_ranks: Callable[[int], int] | None = None,
) -> Scorer:
    """Builds the scorer for rollouts that were sampled with `config`."""
    section = config.for_model(model.spec).section
    temperature = config.temperature or 1  # a greedy sampler records its log-probabilities at 1
    return resolve_name(section.scorer)(model, temperature, positions_per_pass, max_over_ranks, section=section)
