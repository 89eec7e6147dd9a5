"""A model on a recipe's held-out rows, through the prompt, sampler and grader of training."""

import json
import time
from collections.abc import Sequence
from math import comb
from pathlib import Path
from typing import Any

import numpy as np

from rl_dlm.analysis.intervals import mean_interval, share_interval
from rl_dlm.data.load import load_rows
from rl_dlm.episodes import Episode, Row, encode_rows, grade, summarise
from rl_dlm.errors import UserError
from rl_dlm.models.config import ModelConfig
from rl_dlm.recipe import Recipe
from rl_dlm.rewards.grader import Grader

Groups = Sequence[Sequence[Episode]]


def pass_at(k: int, verdicts: Sequence[bool]) -> float:
    """The chance that k of these samples, drawn without replacement, hold a correct one (Chen et al., 2021)."""
    return 1 - comb(len(verdicts) - sum(verdicts), k) / comb(len(verdicts), k)


def _by_prompt(groups: Groups) -> dict[str, np.ndarray]:
    """Each quantity for each prompt, the unit that is independent; NaN where it does not apply."""

    def means(values: list[list[Any]]) -> np.ndarray:
        known = [[value for value in group if value is not None] for group in values]
        return np.array([np.mean(group) if group else np.nan for group in known])

    verdicts = [[episode.correct for episode in group] for group in groups]
    columns = {"accuracy": means(verdicts), "reward": means([[e.reward for e in group] for group in groups])}
    for name in groups[0][0].rewards:
        columns[f"reward/{name}"] = means([[episode.rewards[name] for episode in group] for group in groups])
    samples = len(groups[0])
    for k in sorted({*(2**power for power in range(samples.bit_length())), samples}):
        columns[f"pass@{k}"] = np.array([np.nan if None in v else pass_at(k, v) for v in verdicts])  # type: ignore[arg-type]
    return columns


def report(groups: Groups, baseline: Groups | None = None) -> dict[str, Any]:
    """Means with 95% intervals. Against a baseline on the same prompts, also the paired changes."""
    result: dict[str, Any] = {"n": len(groups), "samples": len(groups[0]), **summarise(groups)}
    before = _by_prompt(baseline) if baseline else {}
    for name, values in _by_prompt(groups).items():
        if not len(known := values[~np.isnan(values)]):
            continue
        is_share = not name.startswith("reward") or np.isin(known, (0, 1)).all()
        result |= (share_interval if is_share else mean_interval)(known).columns(name)
        if name in before and len(changes := (values - before[name])[~np.isnan(values - before[name])]):
            result |= mean_interval(changes).columns(f"{name}_change")
    return result


def _sample_and_grade(recipe: Recipe, settings: ModelConfig, rows: list[Row], grader: Grader) -> tuple[Groups, float]:
    from rl_dlm.models.load import load_model
    from rl_dlm.rollout.sampler import Sampler

    model = load_model(**settings.model_dump())
    examples = encode_rows(rows, model.tokenizer, recipe.data)
    keys = [(recipe.training.seed, 0, index) for index in range(len(examples))]
    sampler = Sampler(model, recipe.eval.sampling_over(recipe.sampling))
    started = time.perf_counter()
    rollouts = sampler.sample([example.prompt_ids for example in examples], keys, recipe.eval.samples)
    seconds = time.perf_counter() - started
    return grade(grader, examples, rollouts)[0], seconds


def _save(groups: Groups, folder: Path, label: str) -> Path:
    """Under a new name, so that no earlier evaluation is lost."""
    path = next(path for number in range(1, 10**6) if not (path := folder / f"{label}-{number}.jsonl").exists())
    records = ({**episode.row, **episode.record()} for group in groups for episode in group)
    path.write_text("".join(json.dumps(record, default=str) + "\n" for record in records), encoding="utf-8")
    return path


def evaluate(recipe: Recipe, trained: str | None = None, output_dir: Path | None = None) -> list[dict[str, Any]]:
    """A report on the recipe's model, and one on `trained` beside it."""
    rows: list[Any] = load_rows(recipe.data, "eval")
    if not rows:
        raise UserError("There are no held-out rows to evaluate on. Set data.eval, data.holdout or data.task.")
    models = {"base": recipe.model}
    if trained is not None:
        from rl_dlm.models.files import locate

        locate(trained, None)
        models["trained"] = recipe.model.model_copy(update={"name": trained, "revision": None, "base": None})
    folder = output_dir or Path(recipe.training.output_dir).expanduser() / "eval"
    reports, baseline = [], None
    with Grader(recipe.rewards, recipe.training.on_reward_error) as grader:
        grader.check(rows)
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise UserError(f"Cannot write to {folder}: {error.strerror}. Choose another --output-dir.") from None
        for label, settings in models.items():
            groups, seconds = _sample_and_grade(recipe, settings, rows, grader)
            saved = {"seconds": seconds, "generations": str(_save(groups, folder, label))}
            reports.append({"model": settings.name, **report(groups, baseline), **saved})
            baseline = groups
    return reports
