"""Training on preference pairs, with the plans, scorer and loop of RL."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple, cast

from torch import Tensor

from rl_dlm.episodes import Example, Row
from rl_dlm.errors import UserError
from rl_dlm.estimators.chunking import chunk_sets
from rl_dlm.estimators.config import EstimatorConfig
from rl_dlm.estimators.plan import Plan, Response
from rl_dlm.estimators.planning import plan_group
from rl_dlm.estimators.references import reference_response
from rl_dlm.estimators.scorer import Scorer
from rl_dlm.objectives.inputs import Loss
from rl_dlm.objectives.vrpo import vrpo
from rl_dlm.objectives.vrpo_config import VrpoConfig
from rl_dlm.randomness import Key
from rl_dlm.rewards.grader import Grader
from rl_dlm.rollout.sampler import Sampler
from rl_dlm.samplers import make_sampler
from rl_dlm.training import ranks
from rl_dlm.training.batch import Batch
from rl_dlm.training.collector import Collector, draw_rows
from rl_dlm.training.config import SupervisedConfig, TrainingConfig
from rl_dlm.training.evaluator import UNNAMED, Evaluator
from rl_dlm.training.reference import Reference
from rl_dlm.training.setup import Lora, ModelSource, Parts, make_reference, set_up
from rl_dlm.training.sft import check_dropped
from rl_dlm.training.usage import UsageMeter


class Pair(NamedTuple):
    chosen: Response
    rejected: Response


class PreferenceCollector(Collector):
    """Deals out pairs, each with the key of its masks."""

    def __init__(self, pairs: Sequence[Pair], config: TrainingConfig) -> None:
        self.pairs, self.config = pairs, config

    def batch_for(self, step: int) -> Batch:
        items = [(self.pairs[index], key) for index, key in draw_rows(self.config, len(self.pairs), step)]
        return Batch(ranks.shard(items), normalizer=len(items))


@dataclass
class PreferenceLoss:
    """Scores pairs under the policy and its reference, on the same masks, and applies VRPO."""

    config: VrpoConfig
    estimator: EstimatorConfig
    scorer: Scorer
    reference: Reference
    meter: UsageMeter

    dropout: ClassVar[bool] = False  # it would move the margin away from 0 at equal weights

    def plans(self, item: tuple[Pair, Key]) -> list[Plan]:
        return plan_group(self.estimator, *item)

    def __call__(self, micro_batch: Batch) -> Loss:
        plans = [plan for item in micro_batch.items for plan in self.plans(item)]
        self.meter.add_update(plans, with_reference=True)
        return self._loss(plans)

    def micro_batch_sizes(self, items: Sequence[tuple[Pair, Key]]) -> list[int]:
        sets = ranks.halting_together(lambda: list(map(self.plans, items)))  # a user's estimator may fail
        return chunk_sets(sets, self.scorer.positions_per_pass)

    def eval_losses(self, items: Sequence[tuple[Pair, Key]]) -> dict[str, Tensor]:
        loss = self._loss([plan for item in items for plan in self.plans(item)])
        return {"loss": loss.total, **loss.metrics}

    def _loss(self, plans: Sequence[Plan]) -> Loss:
        reference = self.reference.scores(self.scorer, plans)
        return Loss.summed(*vrpo(self.scorer(plans), reference, self.config))


def _require_pairs(rows: Sequence[Row]) -> None:
    for number, row in enumerate(rows, 1):
        if not all(isinstance(row.get(column), str) for column in Pair._fields):
            raise UserError(
                f"Row {number} has no `chosen` and `rejected` texts. Its columns are: {', '.join(row)}. "
                "Set data.task=preference."
            )


def _pairs(sampler: Sampler, examples: Sequence[Example]) -> list[Pair]:
    """Lays out the examples' pairs, without those in which a response is too long."""
    laid_out = ([reference_response(sampler, prompt, row[name]) for name in Pair._fields] for row, prompt in examples)
    return [Pair(chosen, rejected) for chosen, rejected in laid_out if chosen and rejected]


def preference_parts(
    model: ModelSource,
    rewards: Sequence[Any],
    config: SupervisedConfig,
    train_rows: Sequence[Row],
    eval_rows: Sequence[Row],
    lora: Lora,
) -> Parts:
    """Checks the inputs of a run on preference pairs, loads its model, and makes what plugs into the loop."""
    _require_pairs([*train_rows, *eval_rows])
    grader = Grader(rewards, config.on_reward_error) if rewards else None
    setup = set_up(model, grader, config, train_rows, {UNNAMED: eval_rows}, lora, dropout=False)
    backend, sampler = setup.backend, make_sampler(setup.backend.policy, config.sampling)
    pairs, held_out = _pairs(sampler, setup.train_examples), _pairs(sampler, setup.eval_sets[UNNAMED])
    check_dropped(len(pairs), len(setup.train_examples), config, "pair")
    scorer = Scorer(backend.policy, positions_per_pass=config.positions_per_pass, max_over_ranks=backend.max_over_ranks)
    in_updates = replace(scorer, recomputed_chunk=backend.recomputed_chunk)
    reference = make_reference(backend, model, lora)
    objective = PreferenceLoss(cast(VrpoConfig, config.objective), config.estimator, in_updates, reference, setup.meter)
    evaluator = Evaluator(
        backend, config, setup.eval_sets, setup.worker, held_out, objective.eval_losses, len(held_out)
    )
    return Parts(setup, PreferenceCollector(pairs, config), objective, evaluator)
