"""Grades the rows of a file, each of which holds its own completion."""

import logging
from collections.abc import Mapping, Sequence
from typing import Any

from rl_dlm.errors import RewardError, excerpt

from .cells import Row, header_advice, is_chat
from .grader import Grader

logger = logging.getLogger(__name__)

_FUNCTION_BATCH = 256  # a function's timeout is for one call, which should be of the size that training makes
_MAX_LISTED = 20


def grade_saved(rows: Sequence[Row], reward: Mapping[str, Any], source: str) -> list[dict[str, Any]]:
    """Returns each row's `reward`, `correct` and any `note`. A row that cannot be graded gets a reward of None."""
    if not rows:
        raise RewardError(f"{source} has no rows.")
    texts = [_completion(row, f"{source}, row {number}") for number, row in enumerate(rows, 1)]
    size = _FUNCTION_BATCH if ":" in reward["name"] else len(rows)
    results = []
    with Grader([reward], warn=False) as grader:
        grader.check(rows, each_row=False)
        for start in range(0, len(rows), size):
            batch = rows[start : start + size]
            ids = [row["completion_ids"] for row in batch] if all(row.get("completion_ids") for row in batch) else None
            messages = [
                row["completion"] if "model_turns" in row and is_chat(row["completion"]) else None for row in batch
            ]
            try:
                grades = grader.grade(batch, texts[start : start + size], ids, messages=messages)
            except RewardError as error:
                raise RewardError(f"{source}, rows {start + 1} to {start + len(batch)}: {error}") from None
            for total, correct, note in zip(grades.total, grades.correct, grades.notes, strict=True):
                if total is None and note is None:
                    note = "the reward does not apply to it."
                results.append({"reward": total, "correct": correct} | ({"note": note} if note else {}))
    unscored = [(number, result["note"]) for number, result in enumerate(results, 1) if result["reward"] is None]
    for number, reason in unscored[:_MAX_LISTED]:
        logger.warning("%s, row %d is not scored: %s", source, number, reason)
    if len(unscored) > _MAX_LISTED:
        logger.warning("In all, %d rows are not scored.", len(unscored))
    return results


def _completion(row: Row, location: str) -> str:
    if "completion" not in row:
        advice = header_advice(row, "completion") or "Try --column completion=YOURS."
        raise RewardError(f"{location} has no `completion`, only {excerpt(list(row))}. {advice}")
    match row["completion"]:
        case None:
            return ""
        case str() | int() | float() as text:
            return str(text)
        case [*_, {"content": str(text)}]:
            return text
        case [*_, {"content": list(parts)}] if all(isinstance(part, dict) and "text" in part for part in parts):
            return "".join(part["text"] for part in parts)
    raise RewardError(f"{location}: `completion` is {excerpt(row['completion'])}, not text or a chat.")
