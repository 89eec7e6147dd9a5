"""Checks a recipe against the command that runs it and against its model, and fills in what those imply."""

from collections.abc import Mapping
from typing import Any, Literal

from rl_dlm.errors import UserError
from rl_dlm.estimators.config import EstimatorConfig
from rl_dlm.estimators.planning import function_for
from rl_dlm.methods.table import OBJECTIVES
from rl_dlm.models.config import SELF
from rl_dlm.models.spec import DiffusionSpec
from rl_dlm.objectives.config import TEACHER_KEYS, ObjectiveConfig, check_estimator
from rl_dlm.objectives.vrpo_config import VrpoConfig
from rl_dlm.recipe.config import Recipe
from rl_dlm.runs.layout import is_rl
from rl_dlm.runs.migrations import stored_defaults, stored_options

Verb = Literal["train", "sft"]


def resolve(recipe: Recipe, verb: Verb, stored: Mapping[str, Any] | None = None) -> Recipe:
    """Returns the recipe as `verb` runs it. `stored` is the recipe of a run to resume, whose defaults are kept."""
    stored = stored if stored and is_rl(stored) == (verb == "train") else None  # the guard refuses another command
    for name, values in stored_defaults(recipe.model_dump(exclude_unset=True), stored).items():
        recipe = recipe.model_copy(update={name: getattr(recipe, name).model_copy(update=values)})
    rewards = [
        each.model_copy(update={"options": stored_options(stored, index) | each.options})
        if each.name == "reward_model"
        else each
        for index, each in enumerate(recipe.rewards)
    ]
    recipe = recipe.model_copy(update={"rewards": rewards})
    if verb == "train":
        objective = recipe.rl.with_teacher(recipe.teacher.name == SELF) if recipe.teacher else recipe.rl
        estimator = recipe.estimator.for_rl(recipe.sampling.cache, distills=not objective.uses_rewards)
        recipe = recipe.model_copy(update={"objective": objective, "estimator": estimator})
    _check(recipe, verb)
    return recipe


def for_model(recipe: Recipe, verb: Verb, spec: DiffusionSpec) -> Recipe:
    """Returns the recipe as this model runs it. One that has no mask token has its own sampler and objective."""
    changes: dict[str, Any] = {"sampling": recipe.sampling.for_model(spec)}
    if verb == "sft" and not isinstance(section := recipe.objective, VrpoConfig):
        fitting = [each for each in OBJECTIVES if each.needs_mask == (spec.mask_id is not None)]
        default = fitting[0].model_validate({}) if spec.mask_id is None else None
        if section and type(section) not in fitting:
            has, instead = ("no", default.name) if default else ("a", "null")
            raise UserError(
                f"objective: {section.name} does not suit a model that has {has} mask token. Set objective={instead}."
            )
        changes["objective"] = section or default
    recipe = recipe.model_copy(update=changes)
    _check(recipe, verb)
    function_for(recipe.estimator, spec)
    return recipe


def _check(recipe: Recipe, verb: Verb) -> None:
    if recipe.lora is None and not recipe.training.merge_for_rollouts:
        raise UserError("training.merge_for_rollouts is about LoRA, and there is no `lora` section. Remove it.")
    if not recipe.training.gather_for_rollouts and not all(each.section.runs_sharded for each in recipe.samplings):
        raise UserError("This sampler needs the whole model on each device. Remove training.gather_for_rollouts.")
    try:
        (_check_rl if verb == "train" else _check_supervised)(recipe)
    except ValueError as error:
        raise UserError(str(error)) from None


def _check_rl(recipe: Recipe) -> None:
    sampling, objective, batches_ahead = recipe.sampling, recipe.rl, recipe.training.batches_ahead
    turns = recipe.turns
    if objective.uses_rewards and not recipe.rewards and not (turns and turns.environments):
        instead = "set objective=distill" if recipe.teacher else "run `rl-dlm sft`"
        raise ValueError(f"RL needs a reward. List at least one under `rewards`, or {instead}.")
    if objective.uses_rewards and sampling.temperature == 0:
        raise ValueError(
            "sampling.temperature is 0, so there is nothing to explore and no likelihood. "
            "Raise it; evaluation stays greedy"
        )
    if objective.drop_truncated and not (sampling.stop_at_eos or sampling.stop):
        raise ValueError("objective.drop_truncated would drop every completion while sampling.stop_at_eos is false")
    if batches_ahead and objective.dynamic_sampling:
        raise ValueError("dynamic_sampling needs each round's rewards before the next: remove it, or batches_ahead")
    if batches_ahead and objective.name in ("spg", "wd1"):
        raise ValueError(f"{objective.name} has no ratio to correct for a lag: remove batches_ahead, or use grpo")
    if batches_ahead and turns and turns.environments:
        raise ValueError(
            "an environment must last until its episode is graded, and cannot be saved: remove batches_ahead"
        )
    if batches_ahead and turns and sampling.section.is_remote and not turns.thread_safe:
        raise ValueError(
            "a server's later batches are answered off the main thread: remove batches_ahead, or thread_safe"
        )
    recipe.estimator.check_sampling(sampling)
    if objective.sampler_correction and sampling.method:
        raise ValueError("objective.sampler_correction is for the block sampler and vLLM, and not for a method's")
    check_estimator(objective, recipe.estimator)
    sampling.section.check_rl(recipe.estimator.label)
    _check_teacher(recipe)


def _check_teacher(recipe: Recipe) -> None:
    objective, estimator = recipe.rl, recipe.estimator
    if recipe.teacher is None:
        given = [f"objective.{key}" for key in TEACHER_KEYS if getattr(objective, key) is not None]
        if needs := given if objective.uses_rewards else ["objective: distill"]:
            other = " TRL's weight of a KL term is objective.kl_weight" if needs[0] == "objective.beta" else ""
            raise ValueError(f"{needs[0]} needs a teacher. Set teacher.name to a model, or to self.{other}")
        return
    if not recipe.sampling.section.scores_plain_views:
        raise ValueError("a teacher scores masked views, which this sampler does not make. Remove one of the two")
    scores_own_step = estimator.estimator.replays and estimator.estimator.per_token
    if recipe.teacher.name == SELF and scores_own_step and estimator.resolved_options.get("merge", 1) == 1:
        raise ValueError(
            f"{estimator.label} scores a token at the step that revealed it, where teacher: self has nothing to add. "
            "Remove the `estimator` section, or use trajectory with options.merge"
        )


def _check_supervised(recipe: Recipe) -> None:
    estimator, section = recipe.estimator, recipe.objective
    if isinstance(section, ObjectiveConfig):
        raise ValueError(f"objective: {section.name} is for `rl-dlm train`. For `sft`, set objective=null.")
    if recipe.teacher:
        raise ValueError("a teacher scores the student's own samples, so it is for `rl-dlm train`: remove `teacher`")
    if estimator.needs_rollouts or estimator.shared:
        raise ValueError(f"estimator: {estimator.label} needs sampled groups, and supervised data has none")
    if recipe.training.batches_ahead:
        raise ValueError("batches_ahead is for RL, and supervised data needs no sampling or grading: remove it")
    if recipe.data.curriculum:
        raise ValueError(
            "data.curriculum goes by the pass rates of RL's groups, and supervised data has none: remove it"
        )
    if estimator.cache != "exact":
        raise ValueError("estimator.cache scores rollouts as the sampler drew them, and is for RL alone: remove it")
    if estimator.any_order:
        raise ValueError("estimator.any_order is for RL, since supervised training always takes any: remove it")
    if section and not section.uses_estimator and estimator != EstimatorConfig():
        raise ValueError(f"objective: {section.name} draws its own noise. Remove the `estimator` section")
    if section and not section.trains_backbone and recipe.lora:
        raise ValueError(f"objective: {section.name} leaves the backbone as it is. Remove the `lora` section.")
