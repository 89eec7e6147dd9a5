"""The typed recipe: a YAML file, with dotted overrides."""

import logging
from collections.abc import Sequence
from copy import deepcopy
from pathlib import Path
from typing import Any, Self

from pydantic import ValidationError, field_validator, model_validator

from rl_dlm import recipes
from rl_dlm.analysis.config import EvalConfig
from rl_dlm.data.config import DataConfig, PromptConfig
from rl_dlm.errors import UserError
from rl_dlm.estimators.config import EstimatorConfig, settings_not_taken
from rl_dlm.methods.sections import OBJECTIVE_SECTIONS, AnyObjectiveSection
from rl_dlm.models.config import LoraSettings, ModelConfig
from rl_dlm.objectives.config import LOSS_NAMES, ObjectiveConfig
from rl_dlm.objectives.vrpo_config import VrpoConfig
from rl_dlm.recipe_tree import anchor_reward_models, anchored, override, parse_yaml
from rl_dlm.rewards.config import RewardConfig
from rl_dlm.rollout.config import SamplingConfig
from rl_dlm.section import Section, explain, suggest
from rl_dlm.training.config import DiffusionGRPOConfig, SupervisedConfig, TrainingConfig
from rl_dlm.training.migrations import is_from_python, upgraded
from rl_dlm.training.run_folder import EVAL_ROWS, FINAL, MARKER, RECIPE, RunFolder
from rl_dlm.user_functions import check_choice

logger = logging.getLogger(__name__)

BUNDLED = Path(recipes.__file__).parent
MAX_BYTES = 100_000

_FOR_SFT: list[type[Section]] = [VrpoConfig, *OBJECTIVE_SECTIONS]
_OBJECTIVES: dict[Any, type[Section]] = dict.fromkeys(LOSS_NAMES, ObjectiveConfig) | {
    section.model_fields["name"].default: section for section in _FOR_SFT
}


class Recipe(Section):
    model: ModelConfig
    lora: LoraSettings | None = None
    """Without it, all weights are trained."""
    data: DataConfig
    rewards: list[RewardConfig] = []
    sampling: SamplingConfig = SamplingConfig()
    estimator: EstimatorConfig = EstimatorConfig()
    objective: ObjectiveConfig | VrpoConfig | AnyObjectiveSection | None = None
    """By default GRPO for `train`, and the estimator's likelihood for `sft`."""
    training: TrainingConfig = TrainingConfig()
    eval: EvalConfig = EvalConfig()

    @field_validator("model", mode="before")
    @classmethod
    def _from_name(cls, value: Any) -> Any:
        return {"name": value} if isinstance(value, str) else value

    @field_validator("objective", mode="before")
    @classmethod
    def _by_name(cls, value: Any) -> Any:
        """Picks the section by its name. The union would report a mistake once for each of its members."""
        value = {"name": value} if isinstance(value, str) else value
        if value is None or isinstance(value, Section):
            return value
        name = value.get("name", "grpo") if isinstance(value, dict) else None
        return _OBJECTIVES.get(check_choice("objective", name or value, _OBJECTIVES), ObjectiveConfig).model_validate(
            value
        )

    @model_validator(mode="before")
    @classmethod
    def _pairs_for_vrpo(cls, tree: Any) -> Any:
        """Reads data that names no task as preference pairs, if the objective trains on those."""
        objective, data = tree.get("objective"), tree.get("data")
        if (objective.get("name") if isinstance(objective, dict) else objective) != "vrpo" or not isinstance(
            data, dict
        ):
            return tree
        return tree if data.get("task") or data.get("mix") else tree | {"data": data | {"task": "preference"}}

    @model_validator(mode="after")
    def _check(self) -> Self:
        self.eval.sampling_over(self.sampling)
        sizes = (self.model.block_size, self.sampling.block_size)
        if self.model.attention not in (None, "bidirectional") and None not in sizes and sizes[0] != sizes[1]:
            raise ValueError(f"sampling.block_size ({sizes[1]}) must be the block-causal model's ({sizes[0]})")
        return self

    def _trainer_settings(self) -> dict[str, Any]:
        if self.lora is None and not self.training.merge_for_rollouts:
            raise UserError("training.merge_for_rollouts is about LoRA, and there is no `lora` section. Remove it.")
        if self.lora is None and self.model.load_in_4bit:
            raise UserError("A 4-bit model can only be trained through LoRA. Add a `lora` section.")
        prompts = {key: getattr(self.data, key) for key in PromptConfig.model_fields}
        return (
            dict(self.training) | prompts | {"sampling": self.sampling, "estimator": self.estimator, "eval": self.eval}
        )

    def rl_config(self) -> DiffusionGRPOConfig:
        if not isinstance(self.objective, ObjectiveConfig | None):
            raise UserError(f"objective: {self.objective.name} is for `rl-dlm sft`. For `train`, set objective=grpo.")
        if not self.rewards:
            raise UserError("RL needs a reward. List at least one under `rewards`, or run `rl-dlm sft`.")
        return DiffusionGRPOConfig(**self._trainer_settings(), objective=self.objective or ObjectiveConfig())

    def supervised_config(self) -> SupervisedConfig:
        if isinstance(self.objective, ObjectiveConfig):
            raise UserError(f"objective: {self.objective.name} is for `rl-dlm train`. For `sft`, set objective=null.")
        return SupervisedConfig(**self._trainer_settings(), objective=self.objective)

    def resolved(self) -> dict[str, Any]:
        """Returns every key, in a form that loads as an equal recipe from any folder."""
        return self.model_dump(mode="json")


def bundled_names() -> list[str]:
    return sorted(path.stem for path in BUNDLED.glob("*.yaml"))


def _find(name: str) -> Path:
    path = Path(name).expanduser()
    if path.is_file():
        return path
    if name in bundled_names():
        return BUNDLED / f"{name}.yaml"
    raise UserError(f"There is no file or bundled recipe {name!r}.{suggest(path.stem, bundled_names())}")


def _read(path: Path) -> dict[str, Any]:
    if path.stat().st_size > MAX_BYTES:
        raise UserError(f"{path} is over {MAX_BYTES:,} bytes, the limit for a recipe. Is it the right file?")
    # A bundled recipe's inputs are the outputs of other bundled recipes, which lie under the working folder.
    folder = Path.cwd() if path.resolve().parent == BUNDLED.resolve() else path.absolute().parent
    tree = anchored(parse_yaml(path.read_bytes(), str(path)), "", folder)
    if not isinstance(tree, dict):
        raise UserError(f"{path} holds no recipe: it needs at least the sections `model` and `data`.")
    anchor_reward_models(tree, folder)
    return upgraded(tree) if path.name == RECIPE and path.with_name(MARKER).exists() else tree


def _cache_for_estimator(tree: dict[str, Any], overrides: Sequence[str]) -> list[str]:
    """Returns the override that keeps a bundled recipe on-policy, if its estimator is changed to leave the cache."""
    keys = {text.partition("=")[0] for text in overrides}
    if not (cache := tree.get("sampling", {}).get("cache")) or keys & {"sampling", "sampling.cache"}:
        return []
    for text in overrides:
        override(tree, text)
    try:
        return [f"sampling.cache={EstimatorConfig.model_validate(tree.get('estimator') or {}).for_rl(cache).cache}"]
    except ValidationError:  # the recipe's own check words it
        return []


def _drop_for_new_estimator(tree: dict[str, Any], overrides: Sequence[str]) -> None:
    """If an override names another estimator, removes those of the recipe's settings that it does not take."""
    keys, section = [text.partition("=")[0] for text in overrides], tree.get("estimator")
    if "estimator.name" not in keys or "estimator" in keys or not isinstance(section, dict):
        return
    changed = deepcopy(tree)
    for text in overrides:
        override(changed, text)
    try:
        name = changed["estimator"]["name"]
        unused = [key for key in settings_not_taken(name, section) if f"estimator.{key}" not in keys]
    except (TypeError, ValueError):  # the recipe's own check words it
        return
    for key in unused:
        (section["options"] if "." in key else section).pop(key.removeprefix("options."))
    if unused:
        dropped = ", ".join(f"estimator.{key}" for key in unused)
        logger.warning("The estimator %s has no use for the recipe's %s. Left out.", name, dropped)


def load_recipe(name: str | Path, overrides: Sequence[str] = ()) -> Recipe:
    """Loads a recipe by path or bundled name. Paths count from its folder; in an override, from the working one."""
    path = _find(str(name))
    tree = _read(path)
    if is_from_python(tree):
        raise UserError(f"{path} is of a run that Python started. `rl-dlm eval` reads it, and its script resumes it.")
    _drop_for_new_estimator(tree, overrides)
    if path.parent == BUNDLED:
        overrides = [*overrides, *_cache_for_estimator(deepcopy(tree), overrides)]
    return _build(tree, overrides, str(name))


def load_recipe_to_resume(name: str, overrides: Sequence[str]) -> tuple[Recipe, Path | None]:
    """Loads the recipe that a resumed run continues with. If that is the one in its folder, also returns its path.

    Bundled recipes change between releases, so a bundled name stands for the recipe that its run has stored.
    """
    if Path(name).expanduser().is_file():
        return load_recipe(name, overrides), None
    # Only the folder is read from today's recipe, since the overrides may no longer suit its other keys.
    tree = _read(_find(name))
    for text in overrides:
        if text.partition("=")[0] in ("training", "training.output_dir"):
            override(tree, text)
    output_dir = _build(tree, (), name).training.output_dir
    if (stored := RunFolder(output_dir).stored_recipe()) is None or is_from_python(tree := _read(stored)):
        return load_recipe(name, overrides), None
    RunFolder(output_dir).read_recipe()  # refuses one that is damaged
    tree["training"]["output_dir"] = output_dir  # the folder may have been moved
    return _build(tree, overrides, str(stored)), stored


def _from_python(tree: dict[str, Any], folder: Path) -> dict[str, Any]:
    """Rewrites what a run from Python has stored as a recipe to evaluate, with nothing that only training reads."""
    given = tree["training"]
    training = {key: given[key] for key in ("seed", "on_reward_error")} | {"output_dir": str(folder)}
    data = {key: given[key] for key in PromptConfig.model_fields}
    if (folder / EVAL_ROWS).exists():
        data |= {"eval": str(folder / EVAL_ROWS), "prefill": True}
    sections = {"sampling": given["sampling"], "eval": given["eval"], "training": training, "data": data}
    return sections | {"model": tree.get("model", str(folder / FINAL)), "rewards": tree.get("rewards")}


def load_recipe_to_evaluate(name: str, overrides: Sequence[str]) -> Recipe:
    """Loads a recipe for a command that does not train. That may be the one of a run that Python started."""
    path = _find(name)
    if not is_from_python(tree := _read(path)):
        return load_recipe(name, overrides)
    recipe = _from_python(tree, path.absolute().parent)
    given = {text.partition("=")[0].partition(".")[0] for text in overrides}
    if "eval" not in recipe["data"] and "data" not in given:
        raise UserError(f"{path} is of a run from Python that stored no held-out rows. Add data.eval=FILE.")
    if not recipe["rewards"] and "rewards" not in given:
        raise UserError(
            f"{path} is of a run from Python whose reward functions another process cannot load. "
            "Put them in a file of their own, or a reward model in a folder, and add rewards='[file.py:function]'."
        )
    return _build(recipe, overrides, name)


def is_recipe(source: str) -> bool:
    return source in bundled_names() or Path(source).is_file() or Path(source).suffix in (".yaml", ".yml")


def load_recipe_or_model(source: str, overrides: Sequence[str]) -> Recipe:
    """Loads a recipe for a command that reads no data. A model's name stands for a recipe with that model alone."""
    if is_recipe(source):
        return load_recipe(source, overrides)
    return _build({"model": source, "data": {"train": "unused.jsonl"}}, overrides, source)


def _build(tree: dict[str, Any], overrides: Sequence[str], name: str) -> Recipe:
    for text in overrides:
        override(tree, text)
    anchor_reward_models(tree, Path.cwd())
    try:
        # A section that is named and left empty keeps its defaults.
        return Recipe.model_validate(
            {key: v for key, v in tree.items() if v is not None or key not in Recipe.model_fields}
        )
    except ValidationError as error:
        raise UserError(f"{name}:\n  " + explain(error, Recipe).replace("\n", "\n  ")) from None
