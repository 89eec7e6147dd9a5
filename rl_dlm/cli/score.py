"""`rl-dlm score`: grades saved completions. Only a reward model loads torch."""

import json
from pathlib import Path
from statistics import fmean
from typing import Annotated, Any

import typer

from rl_dlm.errors import UserError


def score(
    file: Annotated[Path, typer.Argument(help="Rows with `completion` and the task's columns.")],
    reward: Annotated[str, typer.Option(help="A built-in reward, such as math or code, or file.py:function.")],
    option: Annotated[list[str] | None, typer.Option(help="KEY=VALUE for the reward. Can be repeated.")] = None,
    column: Annotated[
        list[str] | None, typer.Option(help="NAME=YOURS reads your column as NAME. Can be repeated.")
    ] = None,
    timeout: Annotated[float | None, typer.Option(help="Seconds for a sample, or for a call of your function.")] = None,
    verdict: Annotated[bool, typer.Option("--verdict", help="Count 1 or more from your function as correct.")] = False,
    decimal_comma: Annotated[bool | None, typer.Option(help="Whether a table writes 1,5 for 1.5.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print a JSON line for each row.")] = False,
) -> None:
    """Grade saved completions with the rewards that training uses."""
    from contextlib import redirect_stdout
    from sys import stderr

    from rl_dlm.data.files import read_located
    from rl_dlm.data.rows import column_name, with_columns
    from rl_dlm.rewards.saved import grade_saved

    columns = {name: column_name(path) for name, path in _pairs(column, "--column").items()}
    rows = [row for _, row in with_columns(read_located(file, decimal_comma), columns, "--column")]
    options = {key: _value(text) for key, text in _pairs(option, "--option").items()}
    with redirect_stdout(stderr):  # a user's reward may print
        entry = {"name": reward, "options": options, "timeout": timeout, "verdict": verdict or None}
        results = grade_saved(rows, entry, str(file))
    if as_json:
        print("\n".join(map(json.dumps, results)))
    else:
        print(_summary(results))


def _pairs(arguments: list[str] | None, flag: str) -> dict[str, str]:
    for argument in arguments or []:
        if "=" not in argument:
            raise UserError(f"{flag} takes KEY=VALUE, not {argument!r}.")
    return dict(argument.split("=", 1) for argument in arguments or [])


def _value(text: str) -> Any:
    try:
        return json.loads(text)
    except ValueError:
        return text


def _summary(results: list[dict[str, Any]]) -> str:
    rewards = [result["reward"] for result in results if result["reward"] is not None]
    verdicts = [result["correct"] for result in results if result["correct"] is not None]
    lines = [f"Scored {len(rewards):,} of {len(results):,} rows."]
    if rewards:
        lines.append(f"Mean reward: {fmean(rewards):.4f}")
    if verdicts:
        lines.append(f"Correct: {sum(verdicts):,} of {len(verdicts):,} ({fmean(verdicts):.1%})")
    return "\n".join(lines)
