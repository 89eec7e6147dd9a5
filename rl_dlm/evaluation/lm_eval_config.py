"""Reads lm-eval's `--model_args` and a task's generation settings as keys of a recipe."""

import json
import logging
from collections.abc import Mapping
from typing import Any, NamedTuple

from pydantic import Field, PositiveInt, ValidationError

from rl_dlm.errors import UserError, suggest
from rl_dlm.estimators.config import EstimatorConfig
from rl_dlm.models.config import ModelConfig
from rl_dlm.recipe.load import is_recipe, load_recipe_or_model
from rl_dlm.recipe.sampling import SamplingConfig
from rl_dlm.recipe.tree import override
from rl_dlm.section import Section, explain, merged

logger = logging.getLogger(__name__)
# For the arguments of LLaDA's and Dream's own scripts.
INSTEAD = {
    "model_path": "Use pretrained.",
    "gen_length": "Use max_new_tokens.",
    "block_length": "Use block_size.",
    "is_check_greedy": "Use check_greedy.",
    **dict.fromkeys(("steps", "diffusion_steps"), "Use steps_per_block."),
    **dict.fromkeys(("remasking", "alg"), "Use order."),
    "alg_temp": "Use order=tempered and order_temperature.",
    **dict.fromkeys(("cfg", "classifier_free_guidance"), "Remove it: there is no guidance."),
    "add_bos_token": "Remove it: a context gets the special tokens that the model's tokenizer adds.",
}


class ModelArguments(Section):
    """The `--model_args` that are no keys of `model` or `sampling`."""

    pretrained: str = Field(min_length=1)
    """A model, an adapter or a recipe."""
    peft: str | None = None
    """An adapter whose base is `pretrained`, as for lm-eval's own `hf` model; or what a recipe has trained."""
    estimator: EstimatorConfig = EstimatorConfig()
    mc_num: PositiveInt = 128
    """Draws of the estimator for each likelihood. The name and default are those of LLaDA's and Dream's scripts."""
    check_greedy: bool = True
    chat_template_kwargs: dict[str, Any] = {}
    """Variables for the chat template. They go over those of a recipe."""
    max_length: int | None = Field(None, ge=2)
    """Cuts the start off a context to fit it and what follows in so many positions. By default none is cut."""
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
            return self.base.changed(merged(dict(of_task), self.given))
        except ValueError as error:
            raise UserError(f"--model_args, --gen_kwargs or the task's generation_kwargs: {error}") from None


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
                advice = INSTEAD.get(key) or suggest(key, set().union(*fields.values())).strip()
                raise UserError(f"--model_args: unknown key {key!r}. {advice}")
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
    model = trees["model"]
    if own.peft:
        model |= {"name": own.peft, "revision": None, "base": None if is_recipe(own.pretrained) else own.pretrained}
    elif is_recipe(own.pretrained) and "name" not in model:
        logger.warning("This is the recipe's starting model. For what it has trained, add peft=RUN/final.")
    recipe = load_recipe_or_model(own.pretrained, [f"model.{key}={json.dumps(value)}" for key, value in model.items()])
    size = {"block_size": model["block_size"]} if "block_size" in model else {}
    variables = (recipe.data.chat_template_kwargs or {}) | own.chat_template_kwargs
    own = own.model_copy(update={"chat_template_kwargs": variables})
    return Settings(own, recipe.model, recipe.sampling.changed(recipe.eval.sampling), size | trees["sampling"])
