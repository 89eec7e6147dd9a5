"""ModernBERT-base writes and corrects GSM8K's short questions: DSL, against unmasking that trained for as long.

Samplers and their settings are chosen on one set of samples, against training questions. The figures are of other
samples, against test questions.
"""

from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import torch
from transformers import AutoTokenizer

from experiments._equal_quality import best, just_passing, saving
from experiments._harness import FASTEST_DTYPE, Experiment, Row, first_texts, pace, pick, start
from experiments._reconstruction import reconstruction
from rl_dlm.analysis.plots import plot_sweep
from rl_dlm.data.load import load_rows
from rl_dlm.evaluation import text_measures
from rl_dlm.recipe.load import load_recipe

BASELINE = "modernbert-questions"
TEXTS = {"validation": 32, "test": 64}
VALIDATION_SEED = 1000
MEASURES = ("perplexity", "perplexity_low", "perplexity_high", "words", "repetition", "distinct_2", "copying")
# A recipe and overrides, with the steps that take as long as the baseline's.
TRAININGS = {
    "masking": (BASELINE,),
    "dsl": ("modernbert-dsl",),
}


class Way(NamedTuple):
    """A sampler: its overrides, in which `{passes}` and `{value}` are filled in, and the range of that value."""

    overrides: tuple[str, ...]
    low: float
    high: float


UNMASKING = ("sampling.steps_per_block={passes}", "eval.sampling.temperature={value}")
SDE = ("sampling.sde.passes={passes}", "sampling.sde.eta={value}")
WAYS = {
    "random": Way(UNMASKING, 0.4, 1.2),
    "threshold": Way((*UNMASKING, "sampling.threshold=0.9"), 0.4, 1.2),
    "tempered": Way((*UNMASKING, "sampling.order=tempered"), 0.4, 1.2),
    "confidence": Way((*UNMASKING, "sampling.order=confidence"), 0.7, 1.5),
    "euler": Way(SDE, 0.2, 1.8),
    "heun": Way((*SDE, "sampling.sde.solver=heun", "sampling.sde.sharpness=2"), 0, 1.6),
}
ORDERS = ("random", "threshold", "tempered", "confidence")
# By training and passes, the samplers that are tried.
CURVES = {
    "masking": {4: ORDERS[:1], 8: ORDERS, 16: ORDERS, 32: ORDERS[:2]},
    "dsl": {9: ("euler", "heun"), 17: ("euler", "heun")},
}


def _data(experiment: Experiment) -> list[str]:
    files = {"train": "train.jsonl", "eval": "test.jsonl"} if experiment.data else {}
    return [f"data.{key}={(experiment.data or Path()).absolute() / name}" for key, name in files.items()]


def _model(experiment: Experiment, training: str, seed: int) -> Path:
    recipe, *overrides = TRAININGS[training]
    settings = [*_data(experiment), FASTEST_DTYPE, "data.max_eval_rows=0", *overrides]
    return experiment.train("sft", recipe, f"{training}-{seed}", seed, *settings)


def trained(experiment: Experiment, training: str, seed: int) -> Row:
    return pace(_model(experiment, training, seed))


def real(experiment: Experiment, split: str) -> Row:
    """Measures real questions that fit the canvas, as many as are sampled. None is compared with itself for copying."""
    recipe = load_recipe(BASELINE, [*_data(experiment), "data.max_eval_rows=null"])
    tokenizer, config = AutoTokenizer.from_pretrained(recipe.model.name), recipe.eval
    training, held_out = ([row["completion"] for row in load_rows(recipe.data, name)] for name in ("train", "eval"))
    pool, limit = training if split == "validation" else held_out, recipe.sampling.max_new_tokens
    texts = [text for text in pool if len(tokenizer.encode(text, add_special_tokens=False)) <= limit][: TEXTS[split]]
    figures = text_measures.length(texts) | text_measures.repetition(texts) | text_measures.distinct(texts)
    figures |= text_measures.copying(texts, set(training) - set(texts))
    return pick(figures | text_measures.perplexity(texts, config.perplexity_model, torch.device("cpu")), *MEASURES)


def _sampled(experiment: Experiment, split: str, training: str, seed: int, way: str, passes: int, value: float) -> Row:
    settings = [*_data(experiment), FASTEST_DTYPE, f"data.max_eval_rows={TEXTS[split]}"]
    settings += [each.format(passes=passes, value=value) for each in WAYS[way].overrides]
    model, sampling_seed = _model(experiment, training, seed), seed + VALIDATION_SEED * (split == "validation")
    (row,) = experiment.evaluate(TRAININGS[training][0], model, sampling_seed, *settings)
    # Empty texts have no perplexity.
    figures = {key: row.get(key) for key in MEASURES} | pick(row, "passes", "tokens_per_pass", "seconds")
    return figures | {"samples": first_texts(row)} if split == "test" else figures


def tuned(experiment: Experiment, training: str, seed: int, way: str, passes: int) -> Row:
    def measure(value: float) -> Row:
        return _sampled(experiment, "validation", training, seed, way, passes, value)

    return just_passing(measure, *WAYS[way][1:], experiment.finished(real, "validation")) | {"way": way}


def test(experiment: Experiment, training: str, seed: int, way: str, passes: int, value: float) -> Row:
    return _sampled(experiment, "test", training, seed, way, passes, value) | {"way": way, "value": value}


def correction(experiment: Experiment, training: str, seed: int) -> Row:
    # The measure reads the rows' own texts, so the least that can be sampled will do.
    unsampled = "eval={measures: [correction], sampling: {max_new_tokens: 1, block_size: 1, steps_per_block: 1}}"
    settings = [*_data(experiment), FASTEST_DTYPE, "data.max_eval_rows=400", unsampled]
    (row,) = experiment.evaluate(BASELINE, _model(experiment, training, seed), seed, *settings)
    return {key: row[key] for key in row if key.startswith(("fix", "clean", "corrected"))}


def latents(experiment: Experiment, seed: int) -> Row:
    return reconstruction(experiment, seed, _data(experiment))


def _curve(experiment: Experiment, training: str, seed: int) -> list[Row]:
    """At each number of passes, the best sampler's test figures, with its validation figures under `chosen`."""
    jobs = [(training, seed, way, passes) for passes, ways in CURVES[training].items() for way in ways]
    found = dict(zip(jobs, experiment.map(tuned, jobs), strict=True))
    chosen = {passes: best([found[job] for job in jobs if job[-1] == passes]) for passes in CURVES[training]}
    rows = experiment.map(test, [(training, seed, row["way"], passes, row["value"]) for passes, row in chosen.items()])
    return [row | {"chosen": choice} for row, choice in zip(rows, chosen.values(), strict=True)]


def _saving(curve: list[Row], baseline: list[Row]) -> Row:
    """Tests the point that saved the most in validation. Without one that is varied enough, nothing is saved."""
    curve, baseline = ([row for row in rows if row["chosen"]["variety"] >= 1] for rows in (curve, baseline))
    if not baseline:
        raise SystemExit("No unmasking sampler writes texts that are varied enough. Train the baseline for longer.")
    if not curve:
        return {"ratio": 0.0, "bound": None}
    point = max(curve, key=lambda row: saving(row["chosen"], [each["chosen"] for each in baseline])["ratio"])
    return saving(point, baseline) | pick(point, "passes")


def one_seed(experiment: Experiment, seed: int) -> Row:
    jobs = [(training, seed) for training in TRAININGS]
    paces, corrected = (dict(zip(TRAININGS, experiment.map(job, jobs), strict=True)) for job in (trained, correction))
    curves = {training: _curve(experiment, training, seed) for training in CURVES}
    labelled = {
        name: [row | {"swept": "sampler", "value": row["way"]} for row in rows] for name, rows in curves.items()
    }
    plot_sweep(labelled, experiment.folder / f"curves-{seed}.png")
    savings = {name: _saving(curve, curves["masking"]) for name, curve in curves.items() if name != "masking"}
    return {"training": paces, "savings": savings, "generation": curves, "correction": corrected}


def main() -> None:
    experiment = start("real-text", __doc__, [0], data=True, arms=["dsl", "crocodil"])
    experiment, summary = replace(experiment, keep=True), {}
    if "dsl" in experiment.arms:
        references = dict(zip(TEXTS, experiment.map(real, [(split,) for split in TEXTS]), strict=True))
        results = [one_seed(experiment, seed) for seed in experiment.seeds]
        ratios = [result["savings"]["dsl"]["ratio"] for result in results]
        summary |= {"dsl_pass_ratio": sum(ratios) / len(ratios), "real": references, "dsl": results}
    if "crocodil" in experiment.arms:
        summary["reconstruction"] = experiment.map(latents, [(seed,) for seed in experiment.seeds])
    experiment.summarise(summary)


if __name__ == "__main__":
    main()
