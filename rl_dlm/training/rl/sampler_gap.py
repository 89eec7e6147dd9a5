"""Measures how far the sampler is from the policy that is trained, by scoring a few of its steps again."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from rl_dlm.distributed import ranks
from rl_dlm.episodes.episode import Group, turns_of
from rl_dlm.estimators.config import EstimatorConfig
from rl_dlm.estimators.plan import Plan, Response, View
from rl_dlm.estimators.planning import plan_group
from rl_dlm.estimators.scorer import Scorer
from rl_dlm.randomness import generator
from rl_dlm.rollout.rollout import Cache, Rollout
from rl_dlm.training.backends.base import Backend
from rl_dlm.training.backends.memory import explain_oom

# The positions that are scored, as a share of those that the sampler ran.
BUDGET = 0.015
REPLAY = EstimatorConfig(name="trajectory")


class Pick(NamedTuple):
    """Holds some steps of a rollout, and the log-probabilities that the sampler recorded in them."""

    plan: Plan
    drawn: np.ndarray  # [scored]


def _recorded(rollout: Rollout, view: View) -> np.ndarray:
    """Returns the sampler's log-probabilities of a step's tokens. A step whose tokens may change again has its own."""
    if "log_probs" in view.method_state:
        return view.method_state["log_probs"]
    return np.array(rollout.log_probs)[view.scored - len(rollout.prompt_ids)]


@dataclass
class SamplerGap:
    """Measures the gap of each batch."""

    backend: Backend
    scorer: Scorer
    sampling_cache: Cache
    scoring_cache: Cache

    def __call__(self, groups: Sequence[Group]) -> dict[str, float]:
        """Returns the global batch's metrics, from this rank's groups. Call it on every rank, before any update.

        `sampler_gap` is the distance to the policy as it is trained, and `cache_gap` that to the model with no cache.
        """
        picks = [pick for group in groups for pick in self._pick(group)]
        nats = {cache: self._nats(picks, cache) for cache in dict.fromkeys([self.scoring_cache, "exact"])}
        sums = ranks.add_up(nats | {"tokens": sum(len(pick.drawn) for pick in picks)})
        gaps = {"sampler_gap": sums[self.scoring_cache] / sums["tokens"]}
        return gaps if self.sampling_cache == "exact" else gaps | {"cache_gap": sums["exact"] / sums["tokens"]}

    def _nats(self, picks: Sequence[Pick], cache: Cache) -> float:
        """Scores the picks through this cache, and adds up their tokens' distances from the record."""
        plans = [Plan(replace(plan.response, cache=cache), plan.views) for plan, _ in picks]
        with explain_oom("the update"):
            scores = self.backend.infer(lambda: self.scorer(plans))
        pairs = zip(scores.split_by_plan(scores.log_probs.cpu()), picks, strict=True)
        # A method may score its own states first, and the tokens last.
        return sum(float(np.abs(scored[-len(drawn) :].numpy() - drawn).sum()) for scored, (_, drawn) in pairs)

    def _pick(self, group: Group) -> Iterator[Pick]:
        """Yields some consecutive steps of some rollouts."""
        key, spec = group[0].key, self.scorer.model.spec
        rng = generator("sampler gap", key)
        for number, rollout in enumerate(turn.rollout for turn in turns_of(group)):
            length, steps = len(rollout.prompt_ids) + rollout.canvas_length, len(set(rollout.reveal_steps))
            runs_whole = not spec.block_causal and self.sampling_cache == "exact"
            sampled = rollout.passes * (length if runs_whole else rollout.block_size)
            # Score two steps or more: a block's first is exact under a cache, and would hide the gap.
            count = min(steps, max(2, length // (4 * rollout.block_size)) if spec.block_causal else 2)
            cost = length + count * rollout.block_size if spec.block_causal else length * count * rollout.passes / steps
            expected = BUDGET * sampled / (cost if self.scoring_cache == "exact" else 2 * cost)
            if rng.random() < expected or key[2] == number == 0:  # the batch's first always counts
                (plan,) = plan_group(REPLAY, [Response.from_rollout(spec, rollout)], key)
                first = int(rng.integers(len(plan.views)))
                views = [plan.views[(first + offset) % len(plan.views)] for offset in range(count)]
                yield Pick(replace(plan, views=views), np.concatenate([_recorded(rollout, view) for view in views]))
