"""Supervised training, which scores reference completions with the plans and scorer of RL."""

import re
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any, cast

from rl_dlm.episodes import Example, Row, reference_text
from rl_dlm.errors import UserError
from rl_dlm.estimators.config import EstimatorConfig
from rl_dlm.estimators.plan import Response
from rl_dlm.estimators.references import reference_response
from rl_dlm.estimators.scorer import Scorer
from rl_dlm.methods.method import ObjectiveSection
from rl_dlm.methods.sections import OBJECTIVE_WITHOUT_MASK
from rl_dlm.models.config import TINY, ModelConfig
from rl_dlm.models.diffusion_lm import DiffusionLM
from rl_dlm.models.spec import DiffusionSpec
from rl_dlm.models.tiny import PIECE, tiny_model, tiny_tokenizer
from rl_dlm.objectives.supervised import SupervisedObjective
from rl_dlm.rewards.grader import Grader
from rl_dlm.rollout.sampler import Sampler
from rl_dlm.samplers import make_sampler
from rl_dlm.training import ranks
from rl_dlm.training.collector import SupervisedCollector
from rl_dlm.training.config import SupervisedConfig
from rl_dlm.training.evaluator import UNNAMED, Evaluator
from rl_dlm.training.objective import SupervisedLoss
from rl_dlm.training.setup import Lora, ModelSource, Parts, placement, set_up

TINY_POSITIONS = 64


def _tiny_for(settings: ModelConfig, config: SupervisedConfig, rows: Sequence[Row]) -> DiffusionLM:
    """Makes a new tiny model whose vocabulary and positions fit these rows."""
    if not all(isinstance(row["prompt"], str) for row in rows):
        raise UserError("The tiny model has no chat template. Use plain prompts, and no data.system.")
    tokenizer = tiny_tokenizer(text for row in rows for text in (row["prompt"], reference_text(row) or ""))
    block_size = settings.block_size or config.sampling.block_size or 4
    longest = max(len(re.findall(PIECE, row["prompt"])) for row in rows) + config.sampling.max_new_tokens + block_size
    model = tiny_model(
        tokenizer, config.seed, settings.attention or "block_causal", block_size, max(TINY_POSITIONS, longest)
    )
    return model.to(*placement(settings))


def _require_completions(rows: Sequence[Row]) -> None:
    for number, row in enumerate(rows, 1):
        if reference_text(row) is None:
            raise UserError(
                f"Training row {number} has no `completion`. Its columns are: {', '.join(row)}. "
                "Name the right one in data.columns, as {completion: NAME}."
            )


def _responses(sampler: Sampler, examples: Sequence[Example]) -> list[Response]:
    """Lays out the examples' completions, without those that are too long."""
    laid_out = (reference_response(sampler, prompt, reference_text(row)) for row, prompt in examples)
    return [response for response in laid_out if response]


def check_dropped(kept: int, given: int, config: SupervisedConfig, unit: str) -> None:
    """Reports the rows that were too long to lay out. `unit` is what a row holds."""
    limit = f"sampling.max_new_tokens ({config.sampling.max_new_tokens})"
    if not kept:
        raise UserError(f"Every {unit} is longer than {limit}. Raise it.")
    if kept < given:
        count = f"{given - kept:,} of {given:,} {unit}s are longer than {limit}"
        if config.overlong == "refuse":
            raise UserError(f"{count}. Raise it, or set data.overlong=drop.")
        ranks.warn(f"{count} and are dropped.")


def _objective_for(
    spec: DiffusionSpec, section: ObjectiveSection | None, estimator: EstimatorConfig
) -> ObjectiveSection | None:
    """A model that has no mask token has an objective of its own, which suits no other."""
    own = OBJECTIVE_WITHOUT_MASK()
    if section and section.needs_mask == (spec.mask_id is None):
        has, instead = ("no", f"objective={own.name}") if section.needs_mask else ("a", "objective=null")
        raise UserError(f"objective: {section.name} does not suit a model that has {has} mask token. Set {instead}.")
    if spec.mask_id is None and estimator != EstimatorConfig():
        raise UserError(f"This model's objective, {own.name}, draws its own noise. Remove the `estimator` section.")
    return section or (own if spec.mask_id is None else None)


def supervised_parts(
    model: ModelSource,
    rewards: Sequence[Any],
    config: SupervisedConfig,
    train_rows: Sequence[Row],
    eval_rows: Sequence[Row],
    lora: Lora,
) -> Parts:
    """Checks the inputs of a supervised run, loads its model, and makes the parts that minimise its loss a token."""
    section = cast(ObjectiveSection | None, config.objective)
    trains_backbone = section is None or section.trains_backbone
    if lora is not None and section and not trains_backbone:
        raise UserError(f"objective: {section.name} leaves the backbone as it is. Remove the `lora` section.")
    _require_completions(train_rows)
    if isinstance(model, ModelConfig) and model.name == TINY:
        model = _tiny_for(model, config, train_rows)
    grader = Grader(rewards, config.on_reward_error) if rewards else None
    setup = set_up(model, grader, config, train_rows, {UNNAMED: eval_rows}, lora, trains_backbone=trains_backbone)
    backend, policy = setup.backend, setup.backend.policy
    section = _objective_for(policy.spec, section, config.estimator)
    if backend.max_over_ranks and section and not section.runs_sharded:
        raise UserError(f"ZeRO-3 cannot shard this {section.name} objective. Set training.deepspeed=zero2.")

    sampler = make_sampler(policy, config.sampling)
    responses = _responses(sampler, setup.train_examples)
    check_dropped(len(responses), len(setup.train_examples), config, "completion")
    objective_class = section.objective_class() if section else SupervisedObjective
    objective = objective_class(policy, section, config.estimator, config.seed, config.prompts_per_step, responses)
    backend.learning_rates = objective.learning_rates()
    scorer = Scorer(policy, positions_per_pass=config.positions_per_pass, max_over_ranks=backend.max_over_ranks)
    held_out, losses = _responses(sampler, setup.eval_sets[UNNAMED]), partial(objective.eval_losses, scorer=scorer)
    in_updates = replace(scorer, dropout=True, recomputed_chunk=backend.recomputed_chunk)
    return Parts(
        setup,
        SupervisedCollector(responses, config),
        SupervisedLoss(objective, in_updates, setup.meter),
        Evaluator(backend, config, setup.eval_sets, setup.worker, held_out, losses, sum(map(len, held_out))),
    )
