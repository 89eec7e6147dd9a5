"""Scores given continuations for benchmarks: a likelihood averaged over many masks, and whether decoding is greedy."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import NamedTuple

import numpy as np
import torch

from rl_dlm.errors import UserError
from rl_dlm.estimators.block import MAX_EXACT_BLOCK
from rl_dlm.estimators.config import BLOCK_ELBO, EstimatorConfig
from rl_dlm.estimators.plan import Plan, Response
from rl_dlm.estimators.planning import plan_group
from rl_dlm.estimators.scorer import Scorer
from rl_dlm.randomness import Key
from rl_dlm.recipe.sampling import SamplingConfig
from rl_dlm.rollout.config import block_size_for
from rl_dlm.rollout.sampler import make_sampler

_VIEWS_AT_ONCE = 2048  # on the host; the scorer splits them into passes


class Continuation(NamedTuple):
    context: list[int]
    ids: list[int]
    key: Key


@dataclass(frozen=True)
class ContinuationScorer:
    """The canvas ends with the continuation, so the model sees its length, and no stop token."""

    scorer: Scorer
    estimator: EstimatorConfig
    sampling: SamplingConfig
    draws: int

    def _response(self, each: Continuation) -> Response:
        spec, tokens = self.scorer.model.spec, np.array(each.context + each.ids)
        if spec.mask_id is None:
            raise UserError(
                "This model denoises uniform noise, and has no likelihood to give. Choose generation tasks."
            )
        if spec.mask_id in each.ids:
            raise UserError("A continuation holds the mask token, which the model never writes. Choose another task.")
        return Response(spec, tokens, len(each.context), block_size_for(spec, self.sampling.block_size), len(tokens))

    def _is_enumerated(self, response: Response) -> bool:
        """Whether the exact figure takes no more views than the draws would. For one token that is a single view."""
        sizes = list(map(len, response.blocks))
        if self.estimator.estimator.quantity != BLOCK_ELBO or max(sizes, default=0) > MAX_EXACT_BLOCK:
            return len(response) == 1
        return sum(2**size - 1 for size in sizes) <= self.draws * len(sizes) or self.estimator.name == "exact"

    def _plan(self, each: Continuation) -> Plan:
        response = self._response(each)
        if self._is_enumerated(response):
            return plan_group(
                EstimatorConfig(name="exact", cache=self.estimator.cache, any_order=self.estimator.any_order),
                [response],
                each.key,
            )[0]
        plans = plan_group(self.estimator, [response] * self.draws, each.key)
        views = [replace(view, weights=view.weights / self.draws) for plan in plans for view in plan.views]
        return replace(plans[0], views=sorted(views, key=lambda view: view.start))

    @torch.no_grad()
    def log_likelihoods(self, continuations: Sequence[Continuation]) -> Iterator[float]:
        """Yields each one's estimate, in nats."""
        plans: list[Plan] = []
        for count, each in enumerate(continuations, 1):
            plans.append(self._plan(each))
            if count == len(continuations) or sum(len(plan.views) for plan in plans) >= _VIEWS_AT_ONCE:
                yield from self.scorer(plans).total().tolist()
                plans = []

    def are_greedy(self, continuations: Sequence[Continuation]) -> list[bool]:
        """Says of each whether the sampler, at temperature 0 and on a canvas of its length, writes it."""
        # The choices of one question share their context, and often their length.
        first = {(len(each.ids), tuple(each.context)): each for each in reversed(continuations) if each.ids}
        written: dict[tuple[int, tuple[int, ...]], list[int]] = {}
        for length, group in groupby(sorted(first), key=lambda canvas: canvas[0]):
            canvases = list(group)
            written.update(zip(canvases, self._greedy([first[canvas] for canvas in canvases], length), strict=True))
        return [written.get((len(each.ids), tuple(each.context)), []) == each.ids for each in continuations]

    def _greedy(self, continuations: Sequence[Continuation], length: int) -> list[list[int]]:
        if length == 1:  # from the very pass that scores it
            return [[token] for token in self.scorer.likeliest(list(map(self._plan, continuations)))[0].tolist()]
        whole = {"max_new_tokens": length, "stop_at_eos": False, "stop": None}
        config = self.sampling.model_copy(update={"temperature": 0} | whole)
        prompts, keys = [each.context for each in continuations], [each.key for each in continuations]
        return [rollout.completion_ids for rollout in make_sampler(self.scorer.model, config).sample(prompts, keys, 1)]
