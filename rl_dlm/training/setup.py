"""Does what every run does first: checks the rows, loads the model, makes it trainable, and chooses the backend."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

import peft
from transformers import TrainerState, TrainingArguments, enable_full_determinism, set_seed

from rl_dlm.data.task_names import tasks_of
from rl_dlm.distributed import ranks
from rl_dlm.episodes.dialogue import episode_source
from rl_dlm.episodes.examples import Example
from rl_dlm.episodes.sampling import EpisodeSource
from rl_dlm.episodes.toolbox import toolbox_and_grader
from rl_dlm.errors import UserError
from rl_dlm.estimators.planning import function_for
from rl_dlm.estimators.teachers import SelfTeacher, Teacher
from rl_dlm.models.config import SELF
from rl_dlm.models.diffusion_lm import DiffusionLM
from rl_dlm.models.lora import add_lora, lora_config
from rl_dlm.recipe.config import Recipe
from rl_dlm.recipe.resolve import Verb, for_model
from rl_dlm.rewards.cells import Row
from rl_dlm.rewards.grader import Grader
from rl_dlm.rollout.sampler import make_sampler
from rl_dlm.training.backends.base import Backend
from rl_dlm.training.metrics.flops import FlopCounter
from rl_dlm.training.metrics.usage import UsageMeter
from rl_dlm.training.reference import Reference
from rl_dlm.training.runtime import Runtime
from rl_dlm.training.teacher import as_teacher
from rl_dlm.training.worker import RolloutWorker

UNNAMED = ""
"""The name of a run's only held-out set."""
NO_VERDICTS = "{} needs a reward with verdicts: a task's grader, or your own with verdict: true."


class Rows(NamedTuple):
    """Holds a run's training rows, and its held-out sets by name."""

    train: Sequence[Row]
    eval_sets: Mapping[str, Sequence[Row]]

    @property
    def held_out(self) -> list[Row]:
        return list(chain(*self.eval_sets.values()))


@dataclass(frozen=True)
class Setup:
    """Holds all that a run has loaded."""

    recipe: Recipe
    """The recipe as this model runs it."""
    backend: Backend
    args: TrainingArguments
    state: TrainerState
    worker: RolloutWorker | None
    """None in a supervised run with no rewards."""
    reference: Reference | None
    meter: UsageMeter
    source: EpisodeSource
    train_examples: list[Example]
    eval_sets: dict[str, list[Example]]
    teacher: Teacher | None = None

    @property
    def held_out(self) -> list[Example]:
        return list(chain(*self.eval_sets.values()))


def require_verdicts(grader: Grader | None, recipe: Recipe) -> None:
    """Refuses the settings that go by accuracy, if no reward says which answers are correct."""
    if grader and grader.gives_verdicts:
        return
    if recipe.data.curriculum:
        raise UserError(NO_VERDICTS.format("data.curriculum"))
    if getattr(recipe.objective, "correct_only", None):
        raise UserError(NO_VERDICTS.format("objective.correct_only"))
    if recipe.eval.stop_at_accuracy:
        raise UserError(NO_VERDICTS.format("eval.stop_at_accuracy"))
    if re.fullmatch("(eval[/_])?accuracy", recipe.training.metric_for_best_model or ""):
        raise UserError(NO_VERDICTS.format("training.metric_for_best_model=accuracy"))


def _check_rows(recipe: Recipe, rows: Rows) -> None:
    config = recipe.training
    if not rows.train:
        raise UserError("There are no training rows. Set data.train or data.task, or in Python train_dataset.")
    for each in (rows.train, rows.held_out):
        tasks_of(each, recipe.data.task_column)
    if not rows.held_out and (config.eval_steps or recipe.eval.stop_at_accuracy or config.load_best_model_at_end):
        raise UserError(
            "training.eval_steps, training.load_best_model_at_end and eval.stop_at_accuracy need held-out rows. "
            "Set data.eval, or in Python eval_dataset."
        )
    if config.metric_for_best_model and not (rows.held_out and config.eval_steps):
        ranks.warn("metric_for_best_model has no steps to choose from. Give held-out rows, and set eval_steps.")
    if config.greater_is_better is not None and not config.metric_for_best_model:
        ranks.warn("greater_is_better has no effect without a metric_for_best_model.")


def _make_trainable(model: DiffusionLM, recipe: Recipe, peft_config: peft.LoraConfig | None) -> None:
    if recipe.lora is not None:
        is_reference = bool(recipe.objective and recipe.objective.needs_reference)
        add_lora(model, peft_config or lora_config(model, recipe.lora), recipe.training.seed, is_reference)
    elif isinstance(model.backbone, peft.PeftModel):
        raise UserError("This model has a live adapter. Load the adapter's folder, and pass a peft_config.")
    elif getattr(model.backbone, "is_loaded_in_4bit", False):
        raise UserError("A 4-bit model can only be trained through LoRA. Add a `lora` section, or a peft_config.")
    elif recipe.training.deepspeed is None:
        # A step of 1e-6 is below bfloat16's resolution. DeepSpeed keeps float32 copies itself.
        model.backbone.float()


def _check_episodes(teacher: DiffusionLM, policy: DiffusionLM, first_turn: int, max_tokens: int | None) -> None:
    longest = min(policy.max_positions, first_turn + (max_tokens or policy.max_positions))
    if longest > teacher.max_positions:
        raise UserError(
            f"An episode may take {longest} positions, but the model has {teacher.max_positions}. "
            "Set or lower turns.max_tokens."
        )


def _teacher(
    recipe: Recipe, policy: DiffusionLM, runtime: Runtime, examples: Sequence[Example], longest: int
) -> Teacher | None:
    """Loads and checks the teacher. `longest` counts the positions of the longest prompt with its canvas."""
    if recipe.teacher is None:
        return None
    if recipe.teacher.name == SELF:
        return SelfTeacher(policy)
    try:
        model = runtime.teacher(recipe.teacher)
        model.check_length(longest)
        if recipe.turns:
            _check_episodes(model, policy, longest, recipe.turns.max_tokens)
        if model.spec.mask_id is not None:
            function_for(recipe.estimator, model.spec)
    except UserError as error:
        raise type(error)(f"teacher: {error}".replace("(model.", "(teacher.")) from error.__cause__
    prompt_ids = set(chain.from_iterable(example.prompt_ids for example in examples))
    return as_teacher(model, policy, {each.block_size for each in recipe.samplings}, prompt_ids)


def set_up(recipe: Recipe, verb: Verb, rows: Rows, runtime: Runtime, dropout: bool) -> Setup:
    """Refuses what it can before the model is loaded, and the rest before the model is changed.

    `dropout` says whether the run's updates have it on.
    """
    config = recipe.training
    _check_rows(recipe, rows)
    toolbox, grader = toolbox_and_grader(recipe)
    if verb == "train" and not grader:
        if recipe.rl.uses_rewards:
            raise UserError(
                "RL needs a reward. List one under `rewards`, or give the environment a method `get_reward`."
            )
        grader = Grader([])
    require_verdicts(grader, recipe)
    if grader:
        for graded in filter(None, [rows.train if verb == "train" else (), rows.held_out]):
            grader.check(graded)
        grader.load(runtime.placement()[0], runtime.dtype)  # after the arguments, ZeRO-3 would shard a reward model

    args = runtime.arguments(recipe, evaluates=bool(rows.held_out))
    policy = runtime.policy()
    recipe = for_model(recipe, verb, policy.spec)
    source = episode_source(policy, recipe.data, toolbox)
    train = source.examples(rows.train)
    eval_sets = {name: source.examples(each) for name, each in rows.eval_sets.items()}
    held_out, longest = list(chain(*eval_sets.values())), 0
    for sampling, examples in zip(recipe.samplings, (train, held_out), strict=True):
        sampler = make_sampler(policy, sampling)
        for length in {len(example.prompt_ids) for example in examples}:
            longest = max(longest, sampler.canvas_end(length))  # refuses a canvas that the model has no positions for
    teacher = _teacher(recipe, policy, runtime, train + held_out, longest)

    if trains_backbone := recipe.objective is None or recipe.objective.trains_backbone:
        _make_trainable(policy, recipe, runtime.peft_config)
    if recipe.lora and recipe.lora.dropout and not dropout:
        ranks.warn("LoRA dropout stays off: the policy would differ from its old or reference self at equal weights.")
    # Once, before any step: dropout and users' rewards draw from the global generators.
    (enable_full_determinism if args.full_determinism else set_seed)(config.seed)

    backend, reference = runtime.backend(policy, config, args), None
    if recipe.objective and recipe.objective.needs_reference:
        reference = Reference(None if recipe.lora else backend.frozen_copy(runtime.load_again))
    if teacher and teacher.model is not policy:
        backend.frozen(teacher.model)
    is_first = ranks.rank() == 0  # a lone process on cuda:N has the local rank N
    state = TrainerState(is_world_process_zero=is_first, is_local_process_zero=is_first or not args.local_process_index)
    meter = UsageMeter(FlopCounter(policy, config, backend.merges_adapter, dropout, teacher), trains_backbone)
    worker = RolloutWorker(backend, source, grader, state, meter) if grader else None
    return Setup(recipe, backend, args, state, worker, reference, meter, source, train, eval_sets, teacher)
