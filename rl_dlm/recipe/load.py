"""Loads a recipe from a YAML file or by its bundled name, with dotted overrides."""

from collections.abc import Sequence
from os.path import expanduser, isfile
from pathlib import Path
from typing import Any

from rl_dlm import recipes
from rl_dlm.errors import UserError, excerpt, suggest
from rl_dlm.recipe.config import Recipe
from rl_dlm.recipe.tree import anchor_reward_models, anchored, laid_over, override, parse_yaml
from rl_dlm.runs.folder import RunFolder
from rl_dlm.runs.layout import MARKER, RECIPE, SCRIPT, is_from_script
from rl_dlm.runs.migrations import upgraded
from rl_dlm.runs.paths import relocated
from rl_dlm.secrets import redacted
from rl_dlm.section import validated
from rl_dlm.user_functions import is_custom

BUNDLED = Path(recipes.__file__).parent
MAX_BYTES, MAX_PARENTS = 100_000, 20


def bundled_names() -> list[str]:
    return sorted(path.stem for path in BUNDLED.glob("*.yaml"))


def _find(name: str) -> Path:
    path = Path(name).expanduser()
    if path.is_file():
        return path
    if name in bundled_names():
        return BUNDLED / f"{name}.yaml"
    raise UserError(f"There is no file or bundled recipe {name!r}.{suggest(path.stem, bundled_names())}")


def _where_it_is(stored: dict[str, Any], folder: RunFolder, is_continued: bool) -> dict[str, Any]:
    """Points a run's stored recipe at the folder that holds it, which may be a copy or have been moved.

    An `output_dir` that the user has edited stays. An earlier format cannot tell, so there `is_continued` decides.
    """
    inputs, training = folder.read_inputs(), stored.get("training")
    if isinstance(training, dict) and RunFolder(named := str(training.get("output_dir"))).path != folder.path:
        is_as_stored = inputs["output_dir"] == named if "output_dir" in inputs else is_continued
        training |= {"output_dir": str(folder.path)} if is_as_stored else {}
    return relocated(stored, Path(inputs["folder"]), folder.path.resolve()) if "folder" in inputs else stored


def _parent(name: Any, children: Sequence[Path]) -> Path:
    """Finds the recipe that the last of `children` extends: a path from that file's folder, or a bundled name."""
    child = children[-1]
    if not isinstance(name, str):
        raise UserError(f"{child}: `extends` takes one path or bundled name, and not {excerpt(name)}.")
    path = child.parent / expanduser(name)  # noqa: PTH111 (`Path` raises for an unknown user)
    if not isfile(path):  # noqa: PTH113 (`Path` raises for a long text)
        if name not in bundled_names():
            missing = f"{child} extends {excerpt(name)}, which is no bundled recipe, and no file at {path}."
            raise UserError(missing + suggest(path.stem, bundled_names()))
        path = BUNDLED / f"{name}.yaml"
    if any(map(path.samefile, children)):
        cycle = " extends ".join(map(str, [*children, path]))
        raise UserError(f"Recipes extend each other in a cycle: {cycle}. Remove one `extends`.")
    if len(children) > MAX_PARENTS:
        raise UserError(f"{children[0]} has over {MAX_PARENTS} parents through `extends`. Merge some of them.")
    return path


def _read(path: Path, is_continued: bool = False, children: Sequence[Path] = ()) -> dict[str, Any]:
    """Reads a recipe's file over the one that it extends. `children` are the files that led to it."""
    if path.stat().st_size > MAX_BYTES:
        raise UserError(f"{path} is over {MAX_BYTES:,} bytes, the limit for a recipe. Is it the right file?")
    # A bundled recipe's inputs are the outputs of other bundled recipes, which lie under the working folder.
    folder = Path.cwd() if path.resolve().parent == BUNDLED.resolve() else path.absolute().parent
    tree = anchored(parse_yaml(path.read_bytes(), str(path)), "", folder)
    if not isinstance(tree, dict):
        raise UserError(f"{path} holds no recipe: it needs at least the sections `model` and `data`.")
    if path.name == RECIPE and path.with_name(MARKER).exists():
        tree = _where_it_is(upgraded(tree, folder), RunFolder(folder), is_continued)
    anchor_reward_models(tree, folder)
    if (parent := tree.pop("extends", None)) is None:
        return tree
    children = [*children, path]
    return laid_over(_read(_parent(parent, children), children=children), tree)


def load_recipe(name: str | Path, overrides: Sequence[str] = (), resume: bool = False) -> Recipe:
    """Loads a recipe by path or bundled name. Paths count from its folder; in an override, from the working one."""
    if is_from_script(tree := _read(_find(str(name)), resume)):
        raise UserError(f"{name} is of a run that Python started. `rl-dlm eval` reads it, and its script resumes it.")
    return _build(tree, overrides, str(name))


def load_recipe_to_resume(name: str, overrides: Sequence[str]) -> tuple[Recipe, Path | None]:
    """Loads the recipe that a resumed run continues with. If that is the one in its folder, also returns its path.

    Bundled recipes change between releases, so a bundled name stands for the recipe that its run has stored.
    """
    if Path(name).expanduser().is_file():
        return load_recipe(name, overrides, resume=True), None
    # Only the folder is read from today's recipe, since the overrides may no longer suit its other keys.
    of_folder = [text for text in overrides if text.partition("=")[0] in ("training", "training.output_dir")]
    folder = RunFolder(load_recipe(name, of_folder).training.output_dir)
    if folder.read_recipe() is None:
        return load_recipe(name, overrides), None
    return load_recipe(folder.path / RECIPE, overrides, resume=True), folder.path / RECIPE


def _without_training(tree: dict[str, Any], overrides: Sequence[str]) -> dict[str, Any]:
    """Applies the overrides, and drops a user's loss, advantage and estimator, since checking those imports them."""
    for text in overrides:
        override(tree, text)
    for key in ("objective", "estimator"):
        section = tree.get(key)
        names = (section.get("name"), section.get("advantage")) if isinstance(section, dict) else (section,)
        if is_from_script(tree) or any(isinstance(name, str) and is_custom(name) for name in names):
            tree.pop(key, None)
    return tree


def load_recipe_to_evaluate(name: str, overrides: Sequence[str]) -> Recipe:
    """Loads a recipe for a command that does not train. That may be the one of a run that a script started."""
    from_script = is_from_script(tree := _read(_find(name), is_continued=True))
    if f"{SCRIPT}:" in str(_without_training(tree, overrides).get("turns")):
        raise UserError(
            f"{name} is of a run from Python whose tools another process cannot load. Put them in a file of their "
            "own, and add turns.tools='[file.py:function]', or the same for turns.respond or turns.environment."
        )
    recipe = _build(tree, (), name)
    if not from_script:
        return recipe
    if recipe.data.train == SCRIPT and not (recipe.data.eval or recipe.data.task):
        raise UserError(f"{name} is of a run from Python that stored no held-out rows. Add data.eval=FILE.")
    has_rewards = recipe.rewards or (recipe.turns and recipe.turns.environments)
    if not has_rewards or any(str(reward.name).startswith(SCRIPT) for reward in recipe.rewards):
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
        return _build(_without_training(_read(_find(source)), overrides), (), source)
    return _build({"model": source, "data": {"train": "unused.jsonl"}}, overrides, source)


def _build(tree: dict[str, Any], overrides: Sequence[str], name: str) -> Recipe:
    for text in overrides:
        override(tree, text)
    anchor_reward_models(tree, Path.cwd())
    redacted(tree)  # from here on, messages hide its secrets
    # A section that is named and left empty keeps its defaults.
    given = {key: value for key, value in tree.items() if value is not None or key not in Recipe.model_fields}
    return validated(Recipe, given, f"{name}: ")
