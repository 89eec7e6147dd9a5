"""Loads a recipe from a YAML file or by its bundled name, with dotted overrides."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rl_dlm import recipes
from rl_dlm.errors import UserError, suggest
from rl_dlm.recipe.config import Recipe
from rl_dlm.recipe.tree import anchor_reward_models, anchored, override, parse_yaml, path_override
from rl_dlm.runs.folder import RunFolder
from rl_dlm.runs.layout import MARKER, RECIPE, SCRIPT, is_from_script
from rl_dlm.runs.migrations import upgraded
from rl_dlm.section import validated

BUNDLED = Path(recipes.__file__).parent
MAX_BYTES = 100_000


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
    if path.name == RECIPE and path.with_name(MARKER).exists():
        tree = upgraded(tree, folder)
    anchor_reward_models(tree, folder)
    return tree


def load_recipe(name: str | Path, overrides: Sequence[str] = ()) -> Recipe:
    """Loads a recipe by path or bundled name. Paths count from its folder; in an override, from the working one."""
    if is_from_script(tree := _read(_find(str(name)))):
        raise UserError(f"{name} is of a run that Python started. `rl-dlm eval` reads it, and its script resumes it.")
    return _build(tree, overrides, str(name))


def _in_folder(folder: Path) -> str:
    """Returns the override that points a stored recipe at its run's folder, which may have been moved."""
    return path_override("training.output_dir", folder)


def load_recipe_to_resume(name: str, overrides: Sequence[str]) -> tuple[Recipe, Path | None]:
    """Loads the recipe that a resumed run continues with. If that is the one in its folder, also returns its path.

    Bundled recipes change between releases, so a bundled name stands for the recipe that its run has stored.
    """
    if Path(name).expanduser().is_file():
        return load_recipe(name, overrides), None
    # Only the folder is read from today's recipe, since the overrides may no longer suit its other keys.
    of_folder = [text for text in overrides if text.partition("=")[0] in ("training", "training.output_dir")]
    folder = RunFolder(load_recipe(name, of_folder).training.output_dir)
    if folder.read_recipe() is None:
        return load_recipe(name, overrides), None
    return load_recipe(folder.path / RECIPE, [_in_folder(folder.path), *overrides]), folder.path / RECIPE


def load_recipe_to_evaluate(name: str, overrides: Sequence[str]) -> Recipe:
    """Loads a recipe for a command that does not train. That may be the one of a run that a script started."""
    if not is_from_script(tree := _read(_find(name))):
        return _build(tree, overrides, name)
    # These sections may name functions that only the script has.
    recipe = _build(tree | {"objective": None, "estimator": None}, [_in_folder(Path(name).parent), *overrides], name)
    if recipe.data.train == SCRIPT and not (recipe.data.eval or recipe.data.task):
        raise UserError(f"{name} is of a run from Python that stored no held-out rows. Add data.eval=FILE.")
    if not recipe.rewards or any(str(reward.name).startswith(SCRIPT) for reward in recipe.rewards):
        raise UserError(
            f"{name} is of a run from Python whose reward functions another process cannot load. "
            "Put them in a file of their own, or a reward model in a folder, and add rewards='[file.py:function]'."
        )
    return recipe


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
    # A section that is named and left empty keeps its defaults.
    given = {key: value for key, value in tree.items() if value is not None or key not in Recipe.model_fields}
    return validated(Recipe, given, f"{name}:\n")
