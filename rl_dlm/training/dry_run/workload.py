"""Picks the work that a dry run sizes: the run's heaviest rows for memory, and typical ones for FLOPs."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import ceil
from typing import Any, NamedTuple, cast

import numpy as np
from torch import Tensor

from rl_dlm.episodes.episode import Episode, Turn
from rl_dlm.estimators.chunking import checkpointing_saving, chunk, chunk_sets, count_positions
from rl_dlm.estimators.packing.canvases import CanvasPacking
from rl_dlm.estimators.packing.table import packing_of
from rl_dlm.estimators.plan import Plan, Response
from rl_dlm.estimators.planning import plan_group
from rl_dlm.estimators.scorer import Scorer
from rl_dlm.objectives.inputs import LossInputs, Metrics
from rl_dlm.objectives.supervised import Item
from rl_dlm.recipe.sampling import SamplingConfig
from rl_dlm.recipe.training import TrainingConfig
from rl_dlm.rollout.rollout import Rollout
from rl_dlm.rollout.sampler import make_sampler
from rl_dlm.training.algorithm import Algorithm
from rl_dlm.training.dry_run.row_choice import TYPICAL_ROWS, dealt, heaviest, longest_episode, shards, typical
from rl_dlm.training.rl.policy_gradient import PolicyGradient

Shards = Sequence[Sequence[Any]]
"""For some batches, the training rows of each process."""
# Each pass over held-out responses frees what the one before held, so a few show the peak.
EVAL_PASSES = 3
# How many completions are planned in the search for the micro-batch with the most padding.
UNEVEN_ITEMS = 1024


def _keyed(responses: Sequence[Any]) -> list[Item]:
    return [(response, (0, 1, row)) for row, response in enumerate(responses)]


class Pass(NamedTuple):
    """Holds a micro-batch with its plans."""

    items: list[Any]
    plans: list[Plan]
    is_alone: bool
    """Whether it is the only one of its step."""

    def size(self) -> tuple[int, bool]:
        """Returns its positions with their padding, and whether it may find gradients already there."""
        if not isinstance(packing_of(self.plans[0]), CanvasPacking):
            return count_positions(self.plans), not self.is_alone
        rows = sum(len(plan.views) for plan in self.plans)
        return rows * max(plan.response.canvas_end for plan in self.plans), not self.is_alone


class Phase(NamedTuple):
    """Holds the fullest process's work in a step's rollouts, in its update, or in an evaluation."""

    flops: float
    passes: float


def evaluation_count(config: TrainingConfig) -> int:
    return 1 + ceil(config.max_steps / (config.eval_steps or config.max_steps))


def _episode_of(plans: Sequence[Plan]) -> Episode:
    turns = [Turn(cast(Any, None), np.ones(1), plan=plan) for plan in plans]  # a plain loss reads no rollout
    return Episode({}, (0, 0, 0), turns)


def _of_plans(plans: list[Plan]) -> Pass:
    return Pass([_episode_of([plan]) for plan in plans], plans, is_alone=False)


def _cut(plan: Plan, positions: int) -> list[Plan]:
    """Returns the plan with the first views that fit in about so many positions, unless that is none or all."""
    count = len(plan.views) * positions // count_positions([plan])
    return [Plan(plan.response, plan.views[:count])] if 0 < count < len(plan.views) else []


def _length(row: Any) -> int:
    """Counts the tokens of a prompt, a response or a pair."""
    if isinstance(row, Response):
        return len(row.tokens)
    return len(row) if isinstance(row[0], int) else sum(map(_length, row))


@dataclass
class Workload:
    """The work of a supervised run, and of any run's evaluation, on one of `processes` ranks."""

    algorithm: Any
    processes: int

    def __post_init__(self) -> None:
        setup = self.algorithm.setup
        self.recipe, self.config = setup.recipe, setup.recipe.training
        self.policy, self.counter = setup.backend.policy, setup.meter.counter
        self.held_out = [example.prompt_ids for example in setup.held_out] if setup.worker else []
        self.rows, self.held_out_targets = (
            getattr(self.algorithm, "targets", []),
            getattr(self.algorithm, "held_out", []),
        )
        self.group_size = self.updates_per_batch = 1
        self.reference_passes = int(setup.reference is not None)

    def batches(self) -> tuple[Shards, Shards]:
        """Returns the shards that are trained on before the optimiser has a state, and those after.

        The first list is empty if a later batch has as long a row, as is usual unless the run is short.
        """
        count = ceil(self.config.max_steps / self.updates_per_batch)
        every = shards(self.rows, self.algorithm.order, count, self.processes)
        first = min(self.processes, self.config.prompts_per_step) * (self.updates_per_batch == 1)
        longest = [max(map(_length, shard)) for shard in every]
        return every[:first] if max(longest[:first], default=0) > max(longest[first:], default=0) else [], every[first:]

    def rollout_prompts(self, batches: Shards) -> list[list[int]]:
        """Returns the heaviest training prompts that are decoded at once."""
        return []

    def eval_prompts(self) -> list[list[int]]:
        """Returns the heaviest held-out prompts that are decoded at once."""
        at_once = ceil(self.recipe.eval_sampling.batch_size / self.recipe.eval.samples)
        return heaviest(dealt(self.held_out, self.processes), at_once, len)

    def _episode(self, sampling: SamplingConfig, prompt: list[int]) -> list[Rollout]:
        return longest_episode(make_sampler(self.policy, sampling), prompt, self.recipe.turns)

    def as_one_turn(
        self, sampling: SamplingConfig, prompts: Sequence[list[int]], samples: int
    ) -> tuple[SamplingConfig, Sequence[list[int]]]:
        """Returns settings and prompts whose one turn takes as much memory as any turn of these prompts' episodes.

        Its canvas ends where the last turn's does, and its prompt is at least as long as a group's answers to a turn.
        """
        if self.recipe.turns is None or not prompts:
            return sampling, prompts
        episode = self._episode(sampling, max(prompts, key=len))
        first, end = episode[0], len(episode[-1].prompt_ids + episode[-1].response_ids)
        answer = len(episode[1].prompt_ids) - len(first.prompt_ids) - sampling.max_new_tokens if episode[1:] else 0
        length = min(samples * answer, end - sampling.max_new_tokens)
        prompts = [prompt + prompt[-1:] * (length - len(prompt)) for prompt in prompts]
        return sampling.model_copy(update={"max_new_tokens": end - max(map(len, prompts))}), prompts

    def eval_items(self) -> list[Item]:
        """Returns the heaviest held-out responses whose loss is taken at once, up to a few passes' worth."""
        references = dealt(self.held_out_targets, self.processes)
        items = _keyed(heaviest(references, self.recipe.sampling.batch_size, _length))
        return items[
            : sum(chunk_sets(map(self.algorithm.plans_of, items), self.config.positions_per_pass)[:EVAL_PASSES])
        ]

    def largest_micro_batches(self, batches: Shards) -> list[Pass]:
        """Returns the largest micro-batch that takes one pass, and the largest that may be chunked, if there is one."""
        found, limit = self._micro_batches(batches), self.config.positions_per_pass
        whole = [each for each in found if count_positions(each.plans) <= limit]
        large = [each for each in found if count_positions(each.plans) > limit]
        largest = [max(kind, key=Pass.size) for kind in (whole, large) if kind]
        return self._with_early_stops(largest)

    def _with_early_stops(self, largest: list[Pass]) -> list[Pass]:
        return largest

    def _micro_batches(self, batches: Shards) -> list[Pass]:
        steps = [self._items(heaviest(batches, self.config.prompts_per_step, _length))]
        if not self.policy.spec.block_causal:  # short rows that are padded to a long one can take more than the limit
            uneven = sorted(batches, key=lambda rows: min(map(_length, rows)) - max(map(_length, rows)))
            steps += map(self._items, uneven[: ceil(UNEVEN_ITEMS / len(steps[0]))])
        found = []
        for items in steps:
            split = self.algorithm.micro_batches(items)
            parts = [list(micro_batch.items) for micro_batch in split if micro_batch.items]
            found += [Pass(part, self._plans_of(part), len(parts) == 1) for part in parts]
        return found

    def _plans_of(self, items: Sequence[Any]) -> list[Plan]:
        return [plan for item in items for plan in self.algorithm.plans_of(item)]

    def _items(self, rows: Sequence[Any]) -> list[Any]:
        return _keyed(rows)

    def flops(self) -> dict[str, float]:
        """Returns the FLOPs of all processes: in a step's rollouts and its update, in an evaluation, and in the run."""
        config, (rollout, update), evaluation = self.config, self._step_flops(), self._eval_flops()
        evaluations = evaluation_count(config)
        step = {"rollout": rollout, "update": update, "step": rollout + update}
        return step | {"evaluation": evaluation, "run": config.max_steps * step["step"] + evaluations * evaluation}

    def phases(self, flops: Mapping[str, float]) -> dict[str, Phase]:
        """Returns each phase's work. A prompt is sampled on one process, while updates are shared out evenly."""
        prompts, held_out = self.config.prompts_per_step, max(1, len(self.held_out))
        own, own_held_out = ceil(prompts / self.processes), ceil(held_out / self.processes)
        rows = typical(self.rows, _length, min(own, TYPICAL_ROWS))
        passes = sum(bool(each.items) for each in self.algorithm.micro_batches(self._items(rows))) * own / len(rows)
        evaluating = self._passes(self.recipe.eval_sampling, self.held_out, own_held_out * self.recipe.eval.samples)
        return {
            "rollout": Phase(flops["rollout"] * own / prompts, self._rollout_passes(own)),
            "update": Phase(flops["update"] / self.processes, passes),
            "evaluation": Phase(flops["evaluation"] / self.processes, evaluating),
        }

    def _rollout_passes(self, prompts: int) -> float:
        return 0

    def _passes(self, sampling: SamplingConfig, prompts: Sequence[list[int]], rollouts: int) -> int:
        """Counts the denoising passes that one process makes for so many rollouts."""
        if not prompts or sampling.section.is_remote:
            return 0
        (prompt,) = typical(prompts, len, 1)
        return ceil(rollouts / sampling.batch_size) * sum(turn.passes for turn in self._episode(sampling, prompt))

    def _step_flops(self) -> tuple[float, float]:
        items = _keyed(typical(self.rows, _length))
        plans = self._plans_of(items)
        flops = self.counter.of_update(plans) + self.reference_passes * self.counter.of_scoring(plans)
        return 0.0, flops * self.config.prompts_per_step / len(items)

    def _eval_flops(self) -> float:
        references = self.held_out_targets
        items = _keyed(typical(references, _length))
        scoring = (1 + self.reference_passes) * self.counter.of_scoring(self._plans_of(items))
        losses = scoring * len(references) / max(1, len(items))
        sampling = self._flops_a_prompt(self.recipe.eval_sampling, self.held_out, self.recipe.eval.samples)
        return losses + sampling * len(self.held_out)

    def _flops_a_prompt(self, sampling: SamplingConfig, prompts: Sequence[list[int]], samples: int) -> float:
        flops, chosen = 0.0, typical(prompts, len)
        for first, *later in (self._episode(sampling, prompt) for prompt in chosen):  # a group shares only its prompt
            flops += self.counter.of_rollouts([first] * samples, sampling)
            flops += samples * self.counter.of_rollouts(later, sampling)
        return flops / max(1, len(chosen))


class RlWorkload(Workload):
    """The work of an RL run, if every completion fills its canvas and has a gradient."""

    def __post_init__(self) -> None:
        super().__post_init__()
        objective = self.recipe.rl
        self.group_size = objective.group_size
        self.rows = [example.prompt_ids for example in self.algorithm.setup.train_examples]
        self.updates_per_batch = min(objective.updates_per_batch, self.config.max_steps)
        self.algorithm.policy_loss = _any_loss
        if not self.recipe.sampling.section.scores_plain_views:  # a made-up rollout lacks its sampler's record
            self.algorithm.scorer = self.algorithm.reference_scorer = Scorer(**vars(self.algorithm.scorer))
        plain = objective.model_copy(update={"sampler_correction": None, "top_entropy_quantile": 1})
        self.algorithm.recipe = self.recipe.model_copy(update={"objective": plain})

    def rollout_prompts(self, batches: Shards) -> list[list[int]]:
        at_once = ceil(self.recipe.sampling.batch_size / self.group_size)
        return heaviest(batches, at_once, len)

    def _rollout_passes(self, prompts: int) -> float:
        return self._passes(self.recipe.sampling, self.rows, prompts * self.group_size) / self.updates_per_batch

    def _with_early_stops(self, largest: list[Pass]) -> list[Pass]:
        """Lets a completion stop where that takes the most memory: where its pass is just full."""
        first, limit = largest[0], self.config.positions_per_pass
        plan, used = first.plans[-1], count_positions(first.plans)
        if not (self.recipe.sampling.stop_at_eos or self.recipe.sampling.stop) or (first.is_alone and used <= limit):
            return largest
        if used <= limit:
            largest[0] = _of_plans([*first.plans, *_cut(plan, limit - used)])
        if count_positions(last := largest[-1].plans) > limit:
            if self.config.activation_checkpointing:  # the scorer keeps a completion whole while that takes less
                saving = checkpointing_saving(self.policy.backbone.config.num_hidden_layers)
                limit = max(limit, int(saving * count_positions(chunk(last, int(limit / saving))[0])))
            largest += [_of_plans(shorter)] if (shorter := _cut(last[0], limit)) else []
        return largest

    def _items(self, rows: Sequence[Any]) -> list[Any]:
        items: list[Any] = []
        for index, prompt in enumerate(rows):
            responses = (
                Response.from_rollout(self.policy.spec, t) for t in self._episode(self.recipe.sampling, prompt)
            )
            by_turn = [
                plan_group(self.recipe.estimator, [response] * self.group_size, (0, 1, index), turn)
                for turn, response in enumerate(responses)
            ]
            items += map(_episode_of, zip(*by_turn, strict=True))
        return items

    def _step_flops(self) -> tuple[float, float]:
        prompts, count = typical(self.rows, len), self.config.prompts_per_step
        plans, updates = self._plans_of(self._items(prompts)), self.updates_per_batch
        reference = self.reference_passes * self.counter.of_scoring(plans) / updates
        rollout = self._flops_a_prompt(self.recipe.sampling, self.rows, self.group_size) * count / updates
        if self.config.batches_ahead:
            rollout += self.counter.of_scoring(plans) * count / len(prompts) / updates
        return rollout, (self.counter.of_update(plans) + reference) * count / len(prompts)


def _any_loss(batch: LossInputs) -> tuple[Tensor, Metrics]:
    """Stands in for the recipe's loss, whose own tensors are small. A user's may read values, which are not there."""
    scores = batch.new  # its other tensors are rows of the one that holds the log-probabilities
    return scores.total(), {}


def workload_of(algorithm: Algorithm, processes: int) -> Workload:
    return (RlWorkload if isinstance(algorithm, PolicyGradient) else Workload)(algorithm, processes)
