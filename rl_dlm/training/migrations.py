"""Keeps the meaning of a stored run when the defaults change."""

from collections.abc import Mapping
from copy import deepcopy
from typing import Any, TypeVar

from pydantic import BaseModel

from rl_dlm.estimators.config import BLOCK_ELBO, ESTIMATORS, PAIR_OPTIONS
from rl_dlm.rollout.config import ORDER_TEMPERATURE

Settings = TypeVar("Settings", bound=BaseModel)
"""A recipe, or a trainer's config."""

# By section, the keys whose default has differed between releases.
CHANGED_DEFAULTS = {"sampling": ("order",), "estimator": ("cache", "any_order", "shared")}


def is_from_python(recipe: Mapping[str, Any]) -> bool:
    return isinstance(training := recipe.get("training"), dict) and "sampling" in training


def _sections(recipe: Mapping[str, Any]) -> Any:
    return recipe["training"] if is_from_python(recipe) else recipe


def _is_whole(sections: Mapping[str, Any]) -> bool:
    """Tells whether these sections have the keys that every release has stored. A user may have edited them."""
    keys = {"sampling": {"order", "temperature"}, "estimator": {"name", "shared", "options"}, "eval": {"sampling"}}
    return all(isinstance(sections.get(name), dict) and keys[name] <= sections[name].keys() for name in keys)


def upgraded(stored: dict[str, Any]) -> dict[str, Any]:
    """Writes out what a stored recipe of format 1 or 2 took for granted. A later one is returned as it is."""
    sections = _sections(recipe := deepcopy(stored))
    if not _is_whole(sections) or "any_order" in sections["estimator"]:
        return stored
    sampling, estimator, evaluation = sections["sampling"], sections["estimator"], sections["eval"]
    is_rl = "group_size" in (sections.get("objective") or {})
    kind = ESTIMATORS.get(estimator["name"])
    estimator["any_order"] = is_rl and kind is not None and kind.quantity == BLOCK_ELBO
    estimator.setdefault("cache", "exact")
    sampling.setdefault("order_temperature", ORDER_TEMPERATURE)
    evaluation["sampling"].setdefault("temperature", sampling["temperature"])
    return recipe


def stored_defaults(settings: Any, stored: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """Returns, by section, a run's own values of the keys whose default has changed and that the settings leave out."""
    old, estimator = _sections(stored), settings.estimator
    if not _is_whole(old):
        return {}
    kept = {
        name: {key: old[name][key] for key in old[name].keys() & set(keys) - getattr(settings, name).model_fields_set}
        for name, keys in CHANGED_DEFAULTS.items()
    }
    if old["estimator"]["name"] != estimator.name:
        kept["estimator"] = {}  # it could not take them, and the resume is refused for its name
    elif "name" not in estimator.model_fields_set:
        # With a name, the run's options are not filled up with the default's.
        options = old["estimator"]["options"]
        if all(value in (options.get(key), PAIR_OPTIONS.get(key)) for key, value in estimator.options.items()):
            kept["estimator"] |= {"name": estimator.name, "options": options}
    if "temperature" in (sampling := old["eval"]["sampling"]):
        kept["eval"] = {"sampling": {"temperature": sampling["temperature"]} | settings.eval.sampling}
    return kept


def with_stored_defaults(settings: Settings, stored: Mapping[str, Any] | None) -> Settings:
    """Returns the settings with which to resume the run that stored this recipe, if there is one."""
    kept = stored_defaults(settings, stored) if stored else {}
    return settings.model_copy(update={name: getattr(settings, name).model_copy(update=kept[name]) for name in kept})
