"""Writes a run's report: one HTML page with its health, its curves, its tasks, its samples and its recipe.

Samples are embedded as JSON, and the page's script sets them only as text. Its content security policy allows that
script alone, and no request.
"""

import base64
import hashlib
import json
import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from importlib.resources import files
from math import ceil
from pathlib import Path
from statistics import fmean
from typing import Any

import jinja2
import yaml

from rl_dlm.analysis.plots import curves_as_svg
from rl_dlm.analysis.runs import Lines, default_metrics, metric_names, read_metrics, series, task_metrics
from rl_dlm.errors import UserError, one_line, printable
from rl_dlm.logs import RESERVED_COLUMNS, json_line
from rl_dlm.rewards.cells import is_chat
from rl_dlm.runs.changes import describe
from rl_dlm.runs.folder import RunFolder
from rl_dlm.runs.health import Health
from rl_dlm.runs.layout import SAMPLES, is_rl

MAX_PROMPT, MAX_CELL = 20_000, 1_000  # characters
MAX_CURVES = 60
_LEADING = ("eval/reward", "reward", "accuracy", "teacher_divergence", "entropy", "completion_length", "grad_norm")
_BY_TASK = ("eval/accuracy", "eval/reward", "eval/loss", "accuracy", "reward", "no_spread_share", "completion_length")
_OF_TASK = re.compile("(eval/)?by_task/")


def _samples(path: Path) -> Iterator[dict[str, Any]]:
    if not path.exists():
        return
    with path.open("rb") as file:
        # A line without its newline is one that a live run is still writing.
        for number, line in enumerate((line for line in file if line.endswith(b"\n")), 1):
            try:
                yield from [dict(json.loads(line))] if line.strip() else ()
            except (ValueError, TypeError):
                raise UserError(f"{path}, line {number}, is no JSON object. Mend or remove that line.") from None


def _chosen_steps(counts: Mapping[Any, int], limit: int) -> set[Any]:
    """Picks evenly spaced steps, the last among them, whose samples fit the limit."""
    steps = list(counts)[::-1]
    for stride in range(ceil(sum(counts.values()) / limit) or 1, len(steps)):
        if sum(counts[step] for step in steps[::stride]) <= limit:
            return set(steps[::stride])
    return set(steps[:1])


def _text(value: Any, limit: int | None = None) -> str:
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    if limit and len(text) > limit:
        text = f"{text[: limit // 2]} [{len(text) - limit:,} characters left out] {text[-limit // 2 :]}"
    return printable(text.replace("\r\n", "\n"))


def _message(message: Mapping[str, Any]) -> str:
    others = {key: value for key, value in message.items() if key not in ("role", "content") and value}
    return f"{message.get('role')}: {_text(message.get('content') or '')}" + (f" {_text(others)}" if others else "")


def _prompt(prompt: Any) -> str:
    if is_chat(prompt):
        prompt = "\n".join(map(_message, prompt))
    return _text(prompt, MAX_PROMPT)


def _tokens(text: Any, denoising: Any) -> dict[str, Any]:
    match denoising:
        case {"tokens": list(tokens), "reveal_steps": list(steps)}:
            return {"tokens": list(map(_text, tokens)), "steps": steps}
    return {"tokens": [_text(text)]}


def _messages(completion: Any, denoising: Any) -> Iterator[dict[str, Any]]:
    """Yields a completion's tokens, or those of each of its messages with the speaker."""
    if not is_chat(completion):
        yield _tokens(completion, denoising)
        return
    turns = iter(denoising if isinstance(denoising, list) else ())
    for message in completion:
        if (role := message.get("role")) == "assistant":
            yield {"role": role, **_tokens(_message(message).removeprefix("assistant: "), next(turns, None))}
        else:
            speaker = _text(f"{role} {message.get('name', '')}".strip(), MAX_CELL)
            yield {"role": speaker, "tokens": [_text(message.get("content"), MAX_PROMPT)]}


def _for_page(sample: Mapping[str, Any], prompts: dict[str, int]) -> dict[str, Any]:
    """Reduces a line of samples.jsonl to what the page shows. A group's samples share one entry of `prompts`."""
    shown = {
        key: sample.get(key) for key in ("step", "reward", "advantage", "split", "correct", "truncated", "rewards")
    }
    shown["messages"] = list(_messages(sample.get("completion", ""), sample.get("denoising")))
    shown["task"] = sample.get("by_task") and _text(sample["by_task"])
    shown["prompt"] = prompts.setdefault(_prompt(sample.get("prompt", "")), len(prompts))
    shown["note"] = sample.get("note") and _text(sample["note"], MAX_CELL)
    cells = [[_text(key), _text(cell, MAX_CELL)] for key, cell in sample.items() if not RESERVED_COLUMNS.fullmatch(key)]
    return shown | {"cells": cells}


def _base64(content: bytes) -> str:
    return base64.b64encode(content).decode()


def _parent_after_fork(forks: Sequence[Mapping[str, Any]], lines: Lines) -> Lines:
    """Returns how the run that this one left went on, if that run is still there."""
    if not forks:
        return []
    step, theirs = forks[-1]["step"], RunFolder(forks[-1]["run"]).read_metrics()
    at_fork = [[line for line in each if line["step"] == step] for each in (theirs, lines)]
    return [line for line in theirs if line["step"] >= step] if at_fork[0] == at_fork[1] else []


def _curves(lines: Lines, forks: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    held_out, training = default_metrics([lines])
    names = [name for name in metric_names([lines]) if not _OF_TASK.match(name)]
    parts = [name for name in names if name.startswith("reward/")]
    leading = [
        name for name in dict.fromkeys([held_out, training, *_LEADING, *parts * (len(parts) > 1)]) if name in names
    ]
    leading = leading[:MAX_CURVES]
    others = [name for name in names if name not in leading][:MAX_CURVES]
    curve, steps, parent = series(lines, held_out), [fork["step"] for fork in forks], _parent_after_fork(forks, lines)
    undrawn = len(names) - len(leading) - len(others)
    leading += ["rows"] if task_metrics("rows", [lines]) else []
    return {
        "steps": lines[-1]["step"],
        "headline": curve and (held_out, curve[min(curve)], curve[max(curve)]),
        "leading": leading and _base64(curves_as_svg(lines, leading, steps, parent)),
        "others": others and _base64(curves_as_svg(lines, others, steps, parent)),
        "undrawn": undrawn,
    }


def _tasks(lines: Lines) -> dict[str, Any]:
    """Tabulates each task's first and last figures. Those of training are means over a tenth of its batches."""

    def change(name: str | None) -> str:
        if not (values := list(series(lines, name or "").values())):
            return "-"
        count = 1 if str(name).startswith("eval/") else ceil(len(values) / 10)
        return f"{fmean(values[:count]):.3g} to {fmean(values[-count:]):.3g}"

    columns = {key: names for key in _BY_TASK if (names := task_metrics(key, [lines]))}
    drawn = {task: sum(series(lines, name).values()) for task, name in task_metrics("rows", [lines]).items()}
    rows = [
        [one_line(task), f"{drawn.get(task, 0):,}", *(change(names.get(task)) for names in columns.values())]
        for task in sorted(set(drawn).union(*columns.values()))
    ]
    return {"task_columns": ["task", "prompts drawn", *columns], "tasks": rows}


def _steering(folder: RunFolder) -> dict[str, Any]:
    health = Health(folder)
    forks = [
        (fork["step"], one_line(fork["run"]), one_line("; ".join(describe(fork["changes"]))))
        for fork in folder.read_forks()
    ]
    return {"forks": forks, "alarms": list(map(health.describe, health.alarms)), "is_rl": is_rl(health.recipe)}


def write_report(run: Path, output: Path, max_samples: int) -> None:
    if output.suffix not in (".html", ".htm"):
        raise UserError(f"--output is {output}, but the report is an HTML page. Give a name that ends in .html.")
    lines, folder = read_metrics(run), RunFolder(run)
    counts = Counter(sample.get("step") for sample in _samples(run / SAMPLES))
    steps, prompts = _chosen_steps(counts, max_samples), dict[str, int]()
    samples = [_for_page(each, prompts) for each in _samples(run / SAMPLES) if each.get("step") in steps][:max_samples]
    template, style, script = (
        files(__package__).joinpath(f"report.{kind}").read_text("utf-8") for kind in ("html", "css", "js")
    )
    recipe = folder.read_recipe()  # unlike the file of an earlier format, this holds no secret
    page = jinja2.Template(template, autoescape=True).render(
        **_curves(lines, folder.read_forks()),
        **_tasks(lines),
        **_steering(folder),
        name=printable(run.resolve().name),
        recipe=recipe and printable(yaml.safe_dump(recipe, sort_keys=False, allow_unicode=True)),
        shown=len(samples),
        logged=counts.total(),
        data=json_line({"prompts": list(prompts), "samples": samples}).replace("<", "\\u003c"),
        style=style,
        script=script,
        script_hash=_base64(hashlib.sha256(script.encode()).digest()),
    )
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        output.write_text(page, encoding="utf-8", errors="backslashreplace")
    except OSError as error:
        raise UserError(f"Cannot write {output}: {error.strerror}. Choose another --output.") from None
