"""Keeps the meaning of a stored run when the defaults change."""

from collections.abc import Mapping
from copy import deepcopy
from typing import Any, TypeVar

from pydantic import BaseModel

from rl_dlm.estimators.config import BLOCK_ELBO, ESTIMATORS
from rl_dlm.rollout.config import ORDER_TEMPERATURE

Settings = TypeVar("Settings", bound=BaseModel)
"""A recipe, or a trainer's config."""

# By section, the keys whose default has differed between releases.
CHANGED_DEFAULTS = {"sampling": ("order",), "estimator": ("cache", "any_order", "shared", "options")}


def is_from_python(recipe: Mapping[str, Any]) -> bool:
    return isinstance(training := recipe.get("training"), dict) and "sampling" in training


def _sections(recipe: Mapping[str, Any]) -> Any:
    return recipe["training"] if is_from_python(recipe) else recipe


def upgraded(stored: dict[str, Any]) -> dict[str, Any]:
    """Writes out what a stored recipe of format 1 or 2 took for granted. A later one is returned as it is."""
    sections = _sections(recipe := deepcopy(stored))
    sampling, estimator, evaluation = (sections.get(name) for name in ("sampling", "estimator", "eval"))
    if not all(isinstance(each, dict) for each in (sampling, estimator, evaluation)) or "any_order" in estimator:
        return stored
    is_rl = "group_size" in (sections.get("objective") or {})
    kind = ESTIMATORS.get(estimator["name"])
    estimator["any_order"] = is_rl and kind is not None and kind.quantity == BLOCK_ELBO
    estimator.setdefault("cache", "exact")
    sampling.setdefault("order_temperature", ORDER_TEMPERATURE)
    evaluation["sampling"].setdefault("temperature", sampling["temperature"])
    return recipe


def with_stored_defaults(settings: Settings, stored: Mapping[str, Any] | None) -> Settings:
    """Returns the settings that resume a run: a key whose default has changed is the run's own, unless it is given."""
    if stored is None:
        return settings
    sections, changes = _sections(stored), {}
    for name, keys in CHANGED_DEFAULTS.items():
        section, old = getattr(settings, name), sections.get(name, {})
        # Another estimator could not take them, and the resume is refused for its name.
        if old.get("name") == getattr(section, "name", None):
            kept = {key: old[key] for key in keys if key in old and key not in section.model_fields_set}
            changes[name] = section.model_copy(update=kept)
    evaluation, old = settings.eval, sections.get("eval", {}).get("sampling", {})  # type: ignore[attr-defined]
    if "temperature" in old:
        sampling = {"temperature": old["temperature"]} | evaluation.sampling
        changes["eval"] = evaluation.model_copy(update={"sampling": sampling})
    return settings.model_copy(update=changes)
