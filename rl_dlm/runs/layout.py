"""The names of what a run folder holds, and the version of its format."""

from collections.abc import Mapping
from typing import Any

FORMAT_VERSION = 3
MARKER, RECIPE, METRICS, SAMPLES, FINAL = "run.json", "recipe.yaml", "metrics.jsonl", "samples.jsonl", "final"
INPUTS, EVAL_ROWS, BEST = "inputs.json", "eval_rows.jsonl", "best-checkpoint"
FORKS, DASHBOARDS = "forks.json", "dashboards.json"
STAGING, DISCARDED = ".saving", ".deleting"
EXTENDING = ".extending"  # marks `final` as that of an earlier end, and holds its step

SCRIPT = "<script>"
"""Stands in a stored recipe for the rows and functions that a Python script passed as objects."""


def is_from_script(recipe: Mapping[str, Any]) -> bool:
    """Tells whether a recipe describes a run that only its script can continue."""
    return isinstance(data := recipe.get("data"), dict) and data.get("train") == SCRIPT


def is_rl(recipe: Mapping[str, Any]) -> bool:
    """Tells whether a stored recipe is of `train`, and not of `sft`."""
    return "group_size" in (recipe.get("objective") or {})
