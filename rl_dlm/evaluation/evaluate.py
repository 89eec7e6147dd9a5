"""Evaluates a model on a recipe's held-out rows, through the prompt, sampler and grader of training."""

import errno
import time
from collections.abc import Sequence
from contextlib import nullcontext, suppress
from dataclasses import replace
from functools import reduce
from math import comb
from pathlib import Path
from typing import Any

import numpy as np

from rl_dlm.data.load import load_rows
from rl_dlm.data.task_names import tasks_of
from rl_dlm.distributed import ranks
from rl_dlm.distributed.process_group import join_to_evaluate, local_device
from rl_dlm.episodes.dialogue import episode_source
from rl_dlm.episodes.episode import Group, grade, summarise
from rl_dlm.episodes.examples import Example, reference_text
from rl_dlm.episodes.records import generation_record
from rl_dlm.episodes.sampling import EpisodeSource
from rl_dlm.episodes.toolbox import toolbox_and_grader
from rl_dlm.errors import UserError
from rl_dlm.evaluation import text_measures
from rl_dlm.evaluation.intervals import mean_interval, share_interval
from rl_dlm.logs import json_line
from rl_dlm.methods.dsl.correction import laid_out
from rl_dlm.models.checkpoints.files import locate
from rl_dlm.models.checkpoints.load import choose_device, choose_dtype, load_model
from rl_dlm.models.checkpoints.source import find_base, is_adapter
from rl_dlm.models.config import ModelConfig
from rl_dlm.models.diffusion_lm import DiffusionLM
from rl_dlm.recipe.config import Recipe
from rl_dlm.recipe.sampling import SamplingConfig
from rl_dlm.rewards.grader import Grader
from rl_dlm.rollout.sampler import Sampler, make_sampler
from rl_dlm.section import merged

Groups = Sequence[Group]
Sweep = tuple[str, Sequence[Any]]
"""A dotted key of `sampling`, and its values."""


def pass_at(k: int, verdicts: Sequence[bool]) -> float:
    """Computes the chance that k samples, drawn without replacement, hold a correct one (Chen et al., 2021)."""
    return 1 - comb(len(verdicts) - sum(verdicts), k) / comb(len(verdicts), k)


def _by_prompt(groups: Groups) -> dict[str, np.ndarray]:
    """Computes each quantity for each prompt, the unit that is independent; NaN where it does not apply."""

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
    """Computes means with 95% intervals. Against a baseline on the same prompts, also the paired changes."""
    means = summarise([episode.metrics() for group in groups for episode in group])
    result: dict[str, Any] = {"n": len(groups), "samples": len(groups[0]), **means}
    result["passes"] = float(np.mean([e.passes for group in groups for e in group]))
    before = _by_prompt(baseline) if baseline else {}
    for name, values in _by_prompt(groups).items():
        if not len(known := values[~np.isnan(values)]):
            continue
        is_share = not name.startswith("reward") or np.isin(known, (0, 1)).all()
        result |= (share_interval if is_share else mean_interval)(known).columns(name)
        if name in before and len(changes := (values - before[name])[~np.isnan(values - before[name])]):
            within = (-np.inf, np.inf) if name.startswith("reward") else (-1, 1)
            result |= mean_interval(changes, within).columns(f"{name}_change")
    return result


def _by_task(groups: Groups, baseline: Groups | None) -> dict[str, Any]:
    def own(groups: Groups, task: str) -> Groups:
        return [group for group in groups if group[0].task == task]

    tasks = sorted({group[0].task for group in groups if group[0].task})
    return (
        {"by_task": {task: report(own(groups, task), baseline and own(baseline, task)) for task in tasks}}
        if tasks
        else {}
    )


def _training_texts(recipe: Recipe) -> list[str]:
    """Loads the training rows' completions, if a measure compares with them."""
    if "copying" not in recipe.eval.measures:
        return []
    if not (texts := [text for row in load_rows(recipe.data, "train") if (text := reference_text(row))]):
        raise UserError("The measure copying needs a `completion` in the training rows. Map it in data.columns.")
    return texts


def _measures(
    recipe: Recipe, model: DiffusionLM, examples: Sequence[Example], groups: Groups, training_texts: Sequence[str]
) -> dict[str, Any]:
    config = recipe.eval
    figures: dict[str, Any] = {}
    texts = [episode.text for group in groups for episode in group]
    for name in config.measures:
        if name == "correction":
            laid = (laid_out(model, ids, str(reference_text(row)), recipe.sampling) for row, ids, _ in examples)
            if not (responses := [response for response in laid if response]):
                raise UserError("Every held-out completion is longer than sampling.max_new_tokens. Raise it.")
            figures |= text_measures.correction(model, responses, config.corruption, recipe.training.seed)
            figures["corrected_texts"] = len(responses)
        elif name == "perplexity":
            figures |= text_measures.perplexity(texts, config.perplexity_model, model.device)
        elif name == "copying":
            figures |= text_measures.copying(texts, training_texts)
        elif name == "rouge":
            references = [str(reference_text(e.row, -1 if e.messages else 0)) for group in groups for e in group]
            figures |= text_measures.rouge(texts, references)
        else:
            figures |= getattr(text_measures, name)(texts)
    return figures


def _save(groups: Groups, folder: Path, label: str) -> dict[str, str | None]:
    """Writes the generations under a new name, so that no earlier evaluation is lost. Says where, or why not."""
    path = next(path for number in range(1, 10**6) if not (path := folder / f"{label}-{number}.jsonl").exists())
    try:
        folder.mkdir(parents=True, exist_ok=True)
        path.write_text(
            "".join(json_line(generation_record(each)) + "\n" for group in groups for each in group), encoding="utf-8"
        )
    except OSError as error:
        with suppress(OSError):
            path.unlink()
        return {"generations": None, "not_saved": f"Cannot write the generations to {folder}: {error.strerror}."}
    return {"generations": str(path)}


def _samplings(recipe: Recipe, sweep: Sweep | None) -> list[tuple[dict[str, Any], SamplingConfig]]:
    """Lists each setting to evaluate, with its label."""
    if sweep is None:
        return [({}, recipe.eval_sampling)]
    key, values = sweep
    settings = []
    for value in values:
        change = reduce(lambda inner, name: {name: inner}, reversed(key.removeprefix("sampling.").split(".")), value)
        changed = recipe.eval.model_copy(update={"sampling": merged(recipe.eval.sampling, change)})
        try:
            settings.append(({"swept": key, "value": value}, changed.sampling_over(recipe.sampling)))
        except ValueError as error:
            raise UserError(f"--sweep {key}={value}: {str(error).removeprefix('eval.sampling: ')}") from None
    return settings


def _checked_rows(recipe: Recipe) -> list[Any]:
    rows = load_rows(recipe.data, "eval")
    if not rows:
        raise UserError("There are no held-out rows to evaluate on. Set data.eval, data.holdout or data.task.")
    tasks_of(rows, recipe.data.task_column)
    if {"rouge", "correction"} & set(recipe.eval.measures) and any(reference_text(row) is None for row in rows):
        raise UserError("The measures rouge and correction need a `completion` in each row. Map it in data.columns.")
    return rows


def _sampled(
    recipe: Recipe, source: EpisodeSource, sampler: Sampler, examples: Sequence[Example], grader: Grader | None
) -> tuple[Groups, float]:
    """Samples and grades this rank's prompts. Returns every rank's groups, and the slowest one's seconds."""
    shard = {(recipe.training.seed, 0, index): examples[index] for index in ranks.shard(range(len(examples)))}
    started = time.perf_counter()
    groups = source.sample(sampler, shard, recipe.eval.samples)
    seconds = time.perf_counter() - started
    if grader:
        grade(grader, groups)
    groups = [[replace(episode, environment=None) for episode in group] for group in groups]  # it may not pickle
    return ranks.unshard(groups), max(ranks.gather(seconds))


def _trained(start: ModelConfig, name: str) -> ModelConfig:
    """Returns the settings of a trained model. An adapter that has lost its base is tried on the recipe's."""
    settings = start.model_copy(update={"name": name, "revision": None, "base": None})
    if is_adapter(folder := locate(name, None).folder):
        try:
            find_base(folder)
        except UserError:
            return settings.model_copy(update={"base": start.base or start.name})
    return settings


def evaluate(
    recipe: Recipe, folder: Path, trained: Sequence[str] = (), sweep: Sweep | None = None
) -> list[dict[str, Any]]:
    """Returns a report on the recipe's model, then one on each of `trained`; with a sweep, one for each value.

    Among several ranks, call it on each. Only the first gets the reports.
    """
    rows, samplings, training_texts = _checked_rows(recipe), _samplings(recipe, sweep), _training_texts(recipe)
    toolbox, grader = toolbox_and_grader(recipe)
    if not grader and not recipe.eval.measures:
        raise UserError("There is nothing to evaluate by. List `rewards`, or eval.measures.")
    models = {"base": recipe.model}
    if trained and recipe.model.base and not is_adapter(locate(recipe.model.name, recipe.model.revision).folder):
        models["base"] = recipe.model.model_copy(update={"base": None})  # that key is meant for the trained ones
    for name in dict.fromkeys(trained):
        role = "trained" if len(set(trained)) == 1 else f"trained-{len(models)}"
        models[role] = _trained(recipe.model, name)
    device, reports = local_device(choose_device(recipe.model.device)), []
    join_to_evaluate(device)
    baselines: dict[int, Groups] = {}
    with grader or nullcontext():
        if grader:
            grader.check(rows)
            grader.load(device, choose_dtype(recipe.model.dtype, device))
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):  # a full disk still leaves the figures
                raise UserError(f"Cannot write to {folder}: {error.strerror}. Choose another --output-dir.") from None
        for label, settings in models.items():
            model = load_model(**settings.model_dump(exclude={"device"}), device=device)
            source = episode_source(model, recipe.data, toolbox)
            examples = source.examples(rows)
            for number, (setting, sampling) in enumerate(samplings):
                groups, seconds = _sampled(recipe, source, make_sampler(model, sampling), examples, grader)
                if ranks.rank() == 0:
                    saved = {"seconds": seconds, **_save(groups, folder, label)}
                    figures = report(groups, baselines.get(number))
                    figures |= _measures(recipe, model, examples, groups, training_texts)
                    figures |= _by_task(groups, baselines.get(number))
                    reports.append({"model": settings.name, "role": label, **setting, **figures, **saved})
                    baselines.setdefault(number, groups)
            del model
    return reports
