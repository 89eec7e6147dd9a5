"""Reads lm-eval's `--model_args` and a task's generation settings as keys of a recipe."""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from pydantic import Field, PositiveInt, ValidationError

from rl_dlm.analysis.config import EvalConfig, merged
from rl_dlm.errors import UserError
from rl_dlm.estimators.config import EstimatorConfig
from rl_dlm.models.config import ModelConfig
from rl_dlm.recipe import load_recipe_or_model
from rl_dlm.recipe_tree import override
from rl_dlm.rollout.config import SamplingConfig
from rl_dlm.section import Section, explain, suggest


class ModelArguments(Section):
    """The `--model_args` that are no keys of `model` or `sampling`."""

    pretrained: str = Field(min_length=1)
    """A model, an adapter or a recipe."""
    peft: str | None = None
    """An adapter whose base is `pretrained`, as for lm-eval's own `hf` model."""
    estimator: EstimatorConfig = EstimatorConfig()
    mc_num: PositiveInt = 128
    """Draws of the estimator for each likelihood. The name and default are those of LLaDA's and Dream's scripts."""
    check_greedy: bool = True
    max_length: int | None = Field(None, ge=2)
    """Positions for a context and what follows it. By default the model's."""
    positions_per_pass: PositiveInt = 8192


class Settings(NamedTuple):
    own: ModelArguments
    model: ModelConfig
    base: SamplingConfig
    """The recipe's sampler for evaluation, or the default one."""
    given: dict[str, Any]
    """The keys of `sampling` among the arguments. They win over a task's."""

    def sampling(self, of_task: Mapping[str, Any]) -> SamplingConfig:
        try:
            return EvalConfig(sampling=merged(dict(of_task), self.given)).sampling_over(self.base)
        except ValueError as error:
            cause = str(error).removeprefix("eval.sampling: ")
            raise UserError(f"--model_args, --gen_kwargs or the task's generation_kwargs: {cause}") from None


def read_arguments(arguments: Mapping[str, Any]) -> Settings:
    """Sorts the arguments into ours, the model's and the sampler's. A key may be dotted, and may name its section."""
    trees: dict[str, dict[str, Any]] = {"own": {}, "model": {}, "sampling": {}}
    fields = {
        "own": ModelArguments.model_fields,
        "model": ModelConfig.model_fields,
        "sampling": SamplingConfig.model_fields,
    }
    for key, value in arguments.items():
        section, _, rest = key.partition(".")
        if section not in ("model", "sampling") or not rest:
            rest, found = key, [name for name in fields if section in fields[name]]
            if not found:
                raise UserError(f"--model_args: unknown key {key!r}.{suggest(key, set().union(*fields.values()))}")
            section = found[0]
        override(trees[section], f"{rest}={json.dumps(value, default=str)}")
    if "pretrained" not in trees["own"]:
        raise UserError("Name a model, an adapter or a recipe: --model_args pretrained=FOLDER.")
    try:
        own = ModelArguments(**trees["own"])
    except ValidationError as error:
        raise UserError(f"--model_args: {explain(error, ModelArguments)}") from None
    if own.estimator.needs_rollouts or own.estimator.shared:
        raise UserError(f"--model_args: {own.estimator.label} needs sampled rollouts. Use full_block or sequence.")
    model = trees["model"] | ({"name": own.peft, "base": own.pretrained} if own.peft else {})
    recipe = load_recipe_or_model(own.pretrained, [f"model.{key}={json.dumps(value)}" for key, value in model.items()])
    size = {"block_size": model["block_size"]} if "block_size" in model else {}
    return Settings(own, recipe.model, recipe.eval.sampling_over(recipe.sampling), size | trees["sampling"])
