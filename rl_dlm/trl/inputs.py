"""Reads the arguments of TRL's trainer as the rewards, rows and model of a run."""

from collections.abc import Mapping, Sequence
from itertools import zip_longest
from pathlib import Path
from typing import Any

import peft
import torch
from transformers import PreTrainedConfig, PreTrainedModel

from rl_dlm.data.chats import column_with_more, text_of, without_arrow_nulls
from rl_dlm.errors import UserError
from rl_dlm.models.checkpoints.adopt import adopt
from rl_dlm.models.config import LoraSettings
from rl_dlm.models.diffusion_lm import DiffusionLM
from rl_dlm.rewards.cells import Row, is_chat
from rl_dlm.rewards.config import OPTIONS, RewardConfig
from rl_dlm.section import validated
from rl_dlm.training.setup import UNNAMED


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


def reward_entries(reward_funcs: Any, tokenizers: Any, weights: Sequence[float] | None) -> list[RewardConfig]:
    """Turns TRL's `reward_funcs`, which may hold reward models and their names, into a recipe's `rewards`."""
    rewards = [] if reward_funcs is None else _listed(reward_funcs)
    tokenizers = [None] * len(rewards) if tokenizers is None else _listed(tokenizers)
    if len(tokenizers) != len(rewards):
        raise UserError(
            f"reward_processing_classes has {len(tokenizers)} entries for {len(rewards)} rewards. Give one for each, "
            "with None for a function."
        )
    if weights is not None and len(weights) != len(rewards):
        raise UserError(f"reward_weights has {len(weights)} weights for {len(rewards)} rewards. Give one for each.")
    entries = []
    for reward, tokenizer, weight in zip_longest(rewards, tokenizers, weights or ()):
        if tokenizer is not None and isinstance(reward, Mapping):
            raise UserError("An entry of reward_funcs that is a dict takes its tokenizer as the option `tokenizer`.")
        if _is_reward_model(reward):
            reward = {"name": "reward_model", "options": {"model": reward, "tokenizer": tokenizer, "chat": False}}
        entry = validated(RewardConfig, reward)
        if weight is not None and entry.weight != 1:
            raise UserError("A reward has a `weight`, and reward_weights gives it another. Keep one.")
        entries.append(entry if weight is None else entry.model_copy(update={"weight": weight}))
    return entries


def rows_of(argument: str, dataset: Any) -> list[Row]:
    if isinstance(dataset, Mapping):
        raise UserError(f"{argument} holds {', '.join(map(repr, dataset))}, and no rows. Pass one split of a data set.")
    rows = list(dataset or ())
    if not all(isinstance(row, Mapping) for row in rows):
        raise UserError(f"{argument} must hold rows, which are dicts with a `prompt`.")
    return [_row(argument, row, isinstance(getattr(dataset, "features", None), Mapping)) for row in rows]


def _row(argument: str, given: Mapping[str, Any], from_arrow: bool) -> Row:
    row = without_arrow_nulls(dict(given), from_arrow)
    if name := column_with_more(row):
        raise UserError(f"In {argument}, `{name}` has a message that `prompt` lacks. Add it there, or remove `{name}`.")
    if is_chat(row.get("prompt")):
        chat = row["prompt"]
        row["prompt"] = [{key: text_of(v) if key == "content" else v for key, v in each.items()} for each in chat]
    return row


def eval_sets_of(dataset: Any) -> dict[str, list[Row]]:
    if not isinstance(dataset, Mapping):
        return {UNNAMED: rows_of("eval_dataset", dataset)}
    sets = {str(name): rows_of(f"eval_dataset[{name!r}]", rows) for name, rows in dataset.items()}
    if empty := [name for name, rows in sets.items() if not rows]:
        raise UserError(f"eval_dataset[{empty[0]!r}] has no rows. Remove it.")
    return sets


def loaded_model(model: Any, given: dict[str, Any], tokenizer: Any, as_teacher: bool = False) -> DiffusionLM | None:
    """Returns the model as a `DiffusionLM`, or None if it is a name. `given` is model_init_kwargs."""
    argument = "teacher_model" if as_teacher else "model"
    if isinstance(model, str | Path):
        return None
    if isinstance(model, PreTrainedModel | peft.PeftModel):
        if hasattr(model, "peft_config"):
            instead = "its merge_and_unload()" if as_teacher else "its base model and a peft_config"
            raise UserError(f"`{argument}` has an adapter. Pass the adapter's folder, or {instead}.")
        return adopt(model, tokenizer, given, as_teacher)
    if not isinstance(model, DiffusionLM):
        raise UserError(f"`{argument}` is a {type(model).__name__}. Pass a name, a DiffusionLM or a PreTrainedModel.")
    if given:
        raise UserError(
            f"The model is already loaded, so {argument}_init_kwargs can do nothing. Give them to load_model."
        )
    return model


def lora_section(config: Any) -> LoraSettings | None:
    """Describes a peft config as far as a recipe's `lora` section can."""
    if config is None:
        return None
    if not isinstance(config, peft.LoraConfig):
        raise UserError(f"peft_config is a {type(config).__name__}. Pass a peft.LoraConfig.")
    names = [config.target_modules] if isinstance(config.target_modules, str) else sorted(config.target_modules or ())
    return LoraSettings(r=config.r, alpha=config.lora_alpha, dropout=config.lora_dropout, target_modules=names or None)
