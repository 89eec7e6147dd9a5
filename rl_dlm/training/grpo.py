"""The RL trainer, in the manner of TRL's `GRPOTrainer`."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from math import ceil
from pathlib import Path
from typing import Any, cast

import peft
import torch
from pydantic_core import to_jsonable_python
from transformers import PreTrainedConfig, PreTrainedModel, TrainerCallback
from transformers.trainer_utils import TrainOutput

from rl_dlm.data.chats import text_of
from rl_dlm.episodes import Row
from rl_dlm.errors import UserError
from rl_dlm.models.checkpoints.adopt import adopt
from rl_dlm.models.config import ModelConfig
from rl_dlm.models.diffusion_lm import DiffusionLM
from rl_dlm.objectives.losses import make_loss
from rl_dlm.rewards.config import OPTIONS
from rl_dlm.rewards.grader import Grader
from rl_dlm.rollout.prompts import is_chat
from rl_dlm.samplers import make_scorer
from rl_dlm.training import ranks
from rl_dlm.training.ahead_collector import AheadCollector
from rl_dlm.training.config import DiffusionGRPOConfig
from rl_dlm.training.evaluator import UNNAMED, Evaluator
from rl_dlm.training.migrations import with_stored_defaults
from rl_dlm.training.objective import PolicyGradient
from rl_dlm.training.python_recipe import model_section, reward_entries
from rl_dlm.training.python_terms import in_python_terms
from rl_dlm.training.rollout_collector import RolloutCollector
from rl_dlm.training.setup import Lora, ModelSource, Parts, make_reference, set_up
from rl_dlm.training.trainer import DiffusionTrainer
from rl_dlm.user_functions import is_own, name_of

# For the arguments of TRL's trainer that ours lacks.
INSTEAD = {
    "tokenizer": "Pass it as processing_class.",
    "optimizers": "Assign trainer.optimizer and trainer.lr_scheduler before train().",
    "quantization_config": "Set model_init_kwargs={'load_in_4bit': True}.",
    **dict.fromkeys(("tools", "rollout_func", "environment_factory"), "Rollouts have one turn, from our samplers."),
}


def _warn_if_off_policy(config: DiffusionGRPOConfig) -> None:
    cache = config.sampling.cache
    if cache != config.estimator.cache and not config.objective.sampler_correction:
        ranks.warn(
            f"Rollouts are sampled through the {cache} cache and scored without it, so they are off-policy. "
            "Set sampling.cache=exact, or use a block-wise estimator and leave estimator.cache out."
        )


def _listed(value: Any) -> Sequence[Any]:
    return value if isinstance(value, list | tuple) else [value]


def _is_reward_model(reward: Any) -> bool:
    if isinstance(reward, torch.nn.Module):  # it may be wrapped by peft, or compiled
        return isinstance(getattr(reward, "config", None), PreTrainedConfig)
    if not isinstance(reward, str):
        return isinstance(reward, Path)
    if reward in OPTIONS or ":" in reward:
        return False
    return Path(reward).is_dir() or "/" in reward or "-" in reward  # a bare word is a misspelt built-in


def _reward_entries(reward_funcs: Any, tokenizers: Any) -> list[Any]:
    """Turns the models and their names among TRL's `reward_funcs` into `reward_model` entries."""
    rewards = _listed(reward_funcs)
    tokenizers = [None] * len(rewards) if tokenizers is None else _listed(tokenizers)
    if len(tokenizers) != len(rewards):
        raise UserError(
            f"reward_processing_classes has {len(tokenizers)} entries for {len(rewards)} rewards. Give one for each, "
            "with None for a function."
        )
    for reward, tokenizer in zip(rewards, tokenizers, strict=True):
        if tokenizer is not None and isinstance(reward, Mapping):
            raise UserError("An entry of reward_funcs that is a dict takes its tokenizer as the option `tokenizer`.")
    return [
        {"name": "reward_model", "options": {"model": reward, "tokenizer": tokenizer}}
        if _is_reward_model(reward)
        else reward
        for reward, tokenizer in zip(rewards, tokenizers, strict=True)
    ]


def rl_parts(
    model: ModelSource,
    rewards: Sequence[Any],
    config: DiffusionGRPOConfig,
    train_rows: Sequence[Row],
    eval_sets: Mapping[str, Sequence[Row]],
    lora: Lora,
    tokenizer: Any = None,
) -> Parts:
    """Checks the inputs of an RL run, loads its model, and makes what plugs into the loop."""
    if not rewards:
        raise UserError("RL needs a reward. List at least one under `rewards`.")
    grader = Grader(rewards, config.on_reward_error, weights=config.reward_weights)
    grader.check(train_rows)
    dtype = torch.bfloat16 if config.bf16 else None
    setup = set_up(model, grader, config, train_rows, eval_sets, lora, tokenizer, dropout=False, compute_dtype=dtype)
    if setup.backend.policy.spec.mask_id is not None:
        _warn_if_off_policy(config)
    elif config.objective.sampler_correction:
        raise UserError("objective.sampler_correction is for the block sampler and vLLM, and this model has its own.")

    backend, worker, section = setup.backend, setup.worker, config.objective
    assert worker is not None
    scorer = make_scorer(backend.policy, config.sampling, config.positions_per_pass, backend.max_over_ranks)
    objective = PolicyGradient(
        make_loss(section, config.estimator, config.sampling.max_new_tokens),
        replace(scorer, recomputed_chunk=backend.recomputed_chunk, with_entropies=is_own(section.name)),
        make_reference(backend, model, lora) if section.kl_weight else None,
        setup.meter,
    )
    collector = (AheadCollector if config.batches_ahead else RolloutCollector)(
        worker, scorer, setup.train_examples, config
    )
    return Parts(setup, collector, objective, Evaluator(backend, config, setup.eval_sets, worker))


def _model_source(model: Any, config: DiffusionGRPOConfig, tokenizer: Any) -> ModelSource:
    given = config.model_init_kwargs or {}
    if isinstance(model, str | Path):
        precision = {} if config.bf16 is None else {"dtype": "bfloat16" if config.bf16 else "float32"}
        return ModelConfig(name=str(model), **precision | given)
    if isinstance(model, PreTrainedModel | peft.PeftModel):
        if hasattr(model, "peft_config"):
            raise UserError("`model` has an adapter. Pass its base model or the adapter's folder, and a peft_config.")
        return adopt(model, tokenizer, given)
    if not isinstance(model, DiffusionLM | ModelConfig):
        raise UserError(f"`model` is a {type(model).__name__}. Pass a name, a DiffusionLM or a PreTrainedModel.")
    if given:
        raise UserError("The model is already loaded, so model_init_kwargs can do nothing. Give them to load_model.")
    return model


def _rows(argument: str, dataset: Any) -> list[Row]:
    if isinstance(dataset, Mapping):
        raise UserError(f"{argument} holds {', '.join(map(repr, dataset))}, and no rows. Pass one split of a data set.")
    rows = list(dataset or ())
    if not all(isinstance(row, Mapping) for row in rows):
        raise UserError(f"{argument} must hold rows, which are dicts with a `prompt`.")
    return list(map(_with_joined_parts, rows))


def _with_joined_parts(row: Row) -> Row:
    prompt = row.get("prompt")
    if not (isinstance(prompt, list) and is_chat(prompt)) or all(isinstance(m.get("content"), str) for m in prompt):
        return row
    return {**row, "prompt": [{**message, "content": text_of(message.get("content"))} for message in prompt]}


def _eval_sets(dataset: Any) -> dict[str, list[Row]]:
    if not isinstance(dataset, Mapping):
        return {UNNAMED: _rows("eval_dataset", dataset)}
    sets = {str(name): _rows(f"eval_dataset[{name!r}]", rows) for name, rows in dataset.items()}
    for name in (name for name, rows in sets.items() if not rows):
        raise UserError(f"eval_dataset[{name!r}] has no rows. Remove it.")
    return sets


def _with_steps(config: DiffusionGRPOConfig, rows: int) -> DiffusionGRPOConfig:
    """Turns `num_train_epochs` into `max_steps`."""
    if config.num_train_epochs is None:
        return config
    batches = max(1, ceil(config.num_train_epochs * rows / config.prompts_per_step))
    return config.model_copy(update={"max_steps": batches * config.objective.updates_per_batch})


class DiffusionGRPOTrainer(DiffusionTrainer):
    """Trains a masked diffusion LM with GRPO or one of its relatives.

    `model` is a hub id, a folder, a `DiffusionLM` or a `PreTrainedModel`. `reward_funcs` are functions and reward
    models in TRL's convention, or a recipe's `rewards` entries. A data set is a sequence of rows with a `prompt`
    column, and `eval_dataset` may be a dict of them. `train()` writes a run folder, and `policy` is the model being
    trained.
    """

    @in_python_terms()
    def __init__(
        self,
        model: ModelSource | PreTrainedModel,
        reward_funcs: Any,
        args: DiffusionGRPOConfig | None = None,
        train_dataset: Iterable[Row] = (),
        eval_dataset: Iterable[Row] | Mapping[str, Iterable[Row]] | None = None,
        processing_class: Any = None,
        callbacks: list[TrainerCallback] | None = None,
        peft_config: Lora = None,
        *,
        reward_processing_classes: Any = None,
        **others: Any,
    ) -> None:
        for name in others:
            raise UserError(f"The trainer has no argument {name}. {INSTEAD.get(name, 'Settings go in `args`.')}")
        if not isinstance(args, DiffusionGRPOConfig | None):
            raise UserError(f"`args` is a {type(args).__name__}. Pass an rl_dlm.DiffusionGRPOConfig.")
        rows, eval_sets = _rows("train_dataset", train_dataset), _eval_sets(eval_dataset)
        config = _with_steps(args or DiffusionGRPOConfig(), len(rows))
        if config.eval_strategy == "no" and any(eval_sets.values()):
            raise UserError("eval_strategy is 'no', but a run with an eval_dataset evaluates. Remove one of the two.")
        rewards = _reward_entries(reward_funcs, reward_processing_classes)
        source = _model_source(model, config, processing_class)
        parts = rl_parts(source, rewards, config, rows, eval_sets, peft_config, processing_class)
        super().__init__(*parts, callbacks or ())
        self._config = config
        self._describe_for_commands(rewards, config)

    def _describe_for_commands(self, rewards: Sequence[Any], config: DiffusionGRPOConfig) -> None:
        """Adds to the run folder what `rl-dlm eval` needs besides the config: the model, rewards and held-out rows."""
        folder, dtype = self._folder.path, str(self._backend.dtype).removeprefix("torch.")
        self._eval_rows = [example.row for example in self._evaluator.examples]
        described = {
            "model": model_section(self.policy, dtype, folder),
            "rewards": reward_entries(rewards, config.reward_weights),
        }
        self.stored_recipe = {**to_jsonable_python(described, fallback=name_of), **self.stored_recipe}

    @in_python_terms()
    def train(self, resume_from_checkpoint: bool | None = False, *, overwrite: bool = False) -> TrainOutput | None:
        stored = ranks.on_first(self._folder.read_recipe) if resume_from_checkpoint else None
        config = self._evaluator.config = with_stored_defaults(self._config, stored)
        cast(RolloutCollector, self._collector).configure(config)
        self.stored_recipe = {**self.stored_recipe, "training": config.model_dump(mode="json", fallback=name_of)}
        return super().train(resume_from_checkpoint, overwrite=overwrite)
