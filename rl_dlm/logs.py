"""What logs have in common: the names that a run uses itself, and strict JSON."""

import json
import re
from collections.abc import Mapping
from typing import Any, TypeVar

T = TypeVar("T")
RESERVED_METRICS = re.compile(
    r"step|epoch|loss|grad_norm|learning_rate|reward|reward_std(_by_token)?|accuracy|entropy|completion_length|left_out|rows"
    r"|(truncated|no_spread|max_turns|max_tokens)_share|(sampler|cache)_gap|sampling_rounds|staleness|tokens_per_(pass|second)|peak_memory_gb"
    r"|teacher_(divergence|tokens)|turns|tools/(call|failure|malformed)_frequency|seconds|(reward|seconds|by_task)/.*|eval[/_].*|flops_per_second.*"
)
LOSS_METRICS = re.compile(f"{RESERVED_METRICS.pattern}|kl|clip_share")
RESERVED_COLUMNS = re.compile(
    "step|split|by_task|prompt|completion|rewards?|correct|truncated|note|advantage|denoising"
)


def without_clashes(values: Mapping[str, T], taken: re.Pattern[str], prefix: str) -> dict[str, T]:
    """Puts a prefix before each of a user's names that the run uses itself."""
    return {f"{prefix}/{name}" if taken.fullmatch(name) else name: value for name, value in values.items()}


def task_metric(task: str, name: str) -> str:
    return f"by_task/{task}/{name}"


def of_task(task: str, metrics: Mapping[str, T]) -> dict[str, T]:
    """Returns the metrics under their names as one task's."""
    return {task_metric(task, name): value for name, value in metrics.items()}


def _plain(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else str(value)


def json_line(record: Any) -> str:
    """Writes a record as JSON that any reader takes, with null for a number that is not finite."""
    return json.dumps(json.loads(json.dumps(record, default=_plain), parse_constant=lambda _: None))
