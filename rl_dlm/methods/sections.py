"""Gathers the recipe sections of the methods in the table, as types that the core's sections are made of."""

from functools import reduce
from operator import or_
from typing import Any

from pydantic import create_model

from rl_dlm.methods.table import METHODS
from rl_dlm.section import Section

SAMPLER_SECTIONS = {key: section for method in METHODS for key, section in method.samplers.items()}
OBJECTIVE_SECTIONS = [section for method in METHODS for section in method.objectives]
MODEL_KEYS = [key for method in METHODS for key in method.model_keys]

# What a model that has no mask token gets in place of the core's.
SAMPLER_WITHOUT_MASK = next(key for key, section in SAMPLER_SECTIONS.items() if not section.needs_mask)
OBJECTIVE_WITHOUT_MASK: Any = next(section for section in OBJECTIVE_SECTIONS if not section.needs_mask)
ESTIMATORS_WITHOUT_MASK = {name: each for method in METHODS for name, each in method.estimators_without_mask.items()}

_fields: dict[str, Any] = {key: (section | None, None) for key, section in SAMPLER_SECTIONS.items()}
SamplerKeys: Any = create_model("SamplerKeys", __base__=Section, **_fields)
"""The base of `SamplingConfig`, with an optional key for each method's sampler."""
AnyObjectiveSection: Any = reduce(or_, OBJECTIVE_SECTIONS)
