"""ModernBERT-base writes GSM8K's short questions: DSL and CRoCoDiL, against unmasking that trained for as long.

Samplers are chosen on one set of samples, against training questions. The figures are of other samples, at the setting
where they are just as varied as test questions demand.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import torch
from transformers import AutoTokenizer

from experiments._equal_quality import Search, best, plot, saving
from experiments._harness import FASTEST_DTYPE, Experiment, Row, first_texts, pace, pick, start
from rl_dlm import decode_latents, encode_latents, load_model
from rl_dlm.data.load import load_rows
from rl_dlm.evaluation import text_measures
from rl_dlm.evaluation.intervals import mean_interval
from rl_dlm.recipe.load import load_recipe

BASELINE = "modernbert-questions"
TEXTS = {"validation": 32, "test": 128}
VALIDATION_SEED = 1000
MEASURES = ("perplexity", "perplexity_low", "perplexity_high", "words", "repetition", "distinct_2", "copying")
PREFIX = ("spans=false", "registers=2", "latent_width=128", "encoder_learning_rate=null")
# A recipe and overrides, with steps that take about as long as the baseline's.
TRAININGS = {
    "masking": (BASELINE,),
    "dsl": ("modernbert-dsl",),
    "dsl_paper": ("modernbert-dsl", "objective.token_prior=uniform", "objective.snr_per=token"),
    "replacement": (BASELINE, "objective=replacement", "training.max_steps=890"),
    "spans": ("modernbert-crocodil",),
    "prefix": ("modernbert-crocodil", *(f"objective.{each}" for each in PREFIX)),
    "crocodil": ("modernbert-crocodil-prior",),
    "crocodil_prefix": ("modernbert-crocodil-prior",),
}
AUTOENCODERS = {"crocodil": "spans", "crocodil_prefix": "prefix"}


class Way(NamedTuple):
    """A sampler: its overrides, in which `{passes}` and `{value}` are filled in, and the range of that value."""

    overrides: tuple[str, ...]
    low: float
    high: float


UNMASKING = ("sampling.steps_per_block={passes}", "eval.sampling.temperature={value}")
SDE = ("sampling.sde.passes={passes}", "sampling.sde.eta={value}", "eval.sampling.temperature=0")
WAYS = {
    "random": Way(UNMASKING, 0.4, 1.2),
    "threshold": Way((*UNMASKING, "sampling.threshold=0.9"), 0.4, 1.2),
    "tempered": Way((*UNMASKING, "sampling.order=tempered"), 0.4, 1.2),
    "confidence": Way((*UNMASKING, "sampling.order=confidence"), 0.7, 1.5),
    "stop_last": Way((*UNMASKING, "sampling.order=experiments._stop_last:order"), 0, 0.8),
    "euler": Way((*SDE, "sampling.sde.solver=euler", "sampling.sde.sharpness=1"), 0.2, 1.8),
    "heun": Way((*SDE, "sampling.sde.solver=heun"), 0, 1.6),
    "ancestral": Way(("sampling.sde.passes={passes}", "eval.sampling.temperature={value}"), 0.4, 1.2),
    "cold_ancestral": Way((*SDE[:2], "eval.sampling.temperature=0.55"), 0.4, 1.2),
    "con_then_disc": Way(UNMASKING, 0, 1.2),
    "con_within_disc": Way((*UNMASKING, "sampling.latent.refresh_after=[{half}]"), 0, 1.2),
}
ORDERS = ("random", "stop_last", "threshold", "tempered", "confidence")
ANCESTRAL = ("cold_ancestral", "ancestral")
SOLVERS = ("heun", "euler")
# A curve's training, and by passes the samplers that are tried.
CURVES = {
    "unmasking": ("masking", {2: ORDERS[:2], 4: ORDERS[:3], 8: ORDERS, 16: ORDERS}),
    "DSL, ancestral": ("dsl", {9: ANCESTRAL, 17: ANCESTRAL}),
    "DSL, SDE": ("dsl", {9: SOLVERS}),
    "DSL as published": ("dsl_paper", {9: SOLVERS, 17: SOLVERS[:1]}),
    "ConThenDisc": ("crocodil", dict.fromkeys((2, 4, 8), ("con_then_disc",))),
    "ConWithinDisc": ("crocodil", dict.fromkeys((4, 8), ("con_within_disc",))),
    "ConThenDisc, no spans": ("crocodil_prefix", dict.fromkeys((4, 8), ("con_then_disc",))),
}
ARMS = {arm: [name for name, (model, _) in CURVES.items() if model.startswith(arm)] for arm in ("dsl", "crocodil")}
RATIOS = {"dsl": "dsl_pass_ratio", "crocodil": "crocodil_cost_ratio"}
# The paper's comparison: its own eta, against LLaDA's order.
UNTUNED = (("dsl_paper", "heun", 9, 0.1), ("masking", "confidence", 8, 0.7))
DECODINGS = ((4, 0), (4, 1))  # passes, and the shift of the latents


def _data(experiment: Experiment) -> list[str]:
    files = {"train": "train.jsonl", "eval": "test.jsonl"} if experiment.data else {}
    return [f"data.{key}={(experiment.data or Path()).absolute() / name}" for key, name in files.items()]


def _model(experiment: Experiment, training: str, seed: int) -> Path:
    recipe, *overrides = TRAININGS[training]
    settings = [*_data(experiment), FASTEST_DTYPE, "data.max_eval_rows=0", *overrides]
    first = _model(experiment, AUTOENCODERS[training], seed) if training in AUTOENCODERS else None
    return experiment.train("sft", recipe, f"{training}-{seed}", seed, *settings, model=first)


def trained(experiment: Experiment, training: str, seed: int) -> Row:
    return pace(_model(experiment, training, seed))


def _texts(experiment: Experiment, part: str) -> list[str]:
    recipe = load_recipe(BASELINE, [*_data(experiment), "data.max_eval_rows=null"])
    return [row["completion"] for row in load_rows(recipe.data, part)]


def _questions(experiment: Experiment, split: str) -> list[str]:
    """Takes real questions that fit the canvas, as many as are sampled."""
    recipe, texts = load_recipe(BASELINE), _texts(experiment, "train" if split == "validation" else "eval")
    tokenizer, limit = AutoTokenizer.from_pretrained(recipe.model.name), recipe.sampling.max_new_tokens
    return [text for text in texts if len(tokenizer.encode(text, add_special_tokens=False)) <= limit][: TEXTS[split]]


def _measured(experiment: Experiment, texts: list[str], left_out: Sequence[str] = ()) -> Row:
    figures = text_measures.length(texts) | text_measures.repetition(texts) | text_measures.distinct(texts)
    figures |= text_measures.copying(texts, set(_texts(experiment, "train")) - set(left_out))
    figures |= text_measures.perplexity(texts, load_recipe(BASELINE).eval.perplexity_model, torch.device("cpu"))
    return pick(figures, *MEASURES)


def real(experiment: Experiment, split: str) -> Row:
    """Measures real questions. None is compared with itself for copying."""
    texts = _questions(experiment, split)
    return _measured(experiment, texts, left_out=texts)


def _sampled(experiment: Experiment, split: str, training: str, seed: int, way: str, passes: int, value: float) -> Row:
    settings = [*_data(experiment), FASTEST_DTYPE, f"data.max_eval_rows={TEXTS[split]}"]
    settings += [each.format(passes=passes, half=passes // 2, value=value) for each in WAYS[way].overrides]
    model, sampling_seed = _model(experiment, training, seed), seed + VALIDATION_SEED * (split == "validation")
    (row,) = experiment.evaluate(TRAININGS[training][0], model, sampling_seed, *settings)
    # Empty texts have no perplexity.
    figures = {key: row.get(key) for key in MEASURES} | pick(row, "passes", "tokens_per_pass", "seconds")
    return figures | {"samples": first_texts(row)} if split == "test" else figures


def _search(experiment: Experiment, split: str, *job: Any) -> Search:
    return Search(partial(_sampled, experiment, split, *job), experiment.finished(real, split))


def tuned(experiment: Experiment, training: str, seed: int, way: str, passes: int) -> Row:
    return _search(experiment, "validation", training, seed, way, passes).within(*WAYS[way][1:]) | {"way": way}


def test(experiment: Experiment, training: str, seed: int, way: str, passes: int, value: float) -> Row:
    """Finds the point of equal variety anew, since a lack of it shows more among more texts."""
    return _search(experiment, "test", training, seed, way, passes).near(value) | {"way": way}


def untuned(experiment: Experiment, training: str, seed: int, way: str, passes: int, value: float) -> Row:
    return _sampled(experiment, "validation", training, seed, way, passes, value)


def correction(experiment: Experiment, training: str, seed: int) -> Row:
    # The measure reads the rows' own texts, so the least that can be sampled will do.
    unsampled = "eval={measures: [correction], sampling: {max_new_tokens: 1, block_size: 1, steps_per_block: 1}}"
    settings = [*_data(experiment), FASTEST_DTYPE, "data.max_eval_rows=400", unsampled]
    (row,) = experiment.evaluate(BASELINE, _model(experiment, training, seed), seed, *settings)
    return {key: row[key] for key in row if key.startswith(("fix", "clean", "corrected"))}


def reconstruction(experiment: Experiment, training: str, seed: int, passes: int, shift: int) -> Row:
    """Decodes test questions' latents greedily, which needs no prior. With a `shift`, each gets another's latent."""
    texts, recipe = _questions(experiment, "test"), load_recipe(BASELINE, [FASTEST_DTYPE])
    model = load_model(_model(experiment, training, seed) / "final", dtype=recipe.model.dtype)
    sampling = recipe.sampling.model_copy(update={"steps_per_block": passes, "temperature": 0})
    latents = encode_latents(model, texts, sampling).roll(shift, 0)
    decoded = [rollout.text for rollout in decode_latents(model, latents, sampling, seed=seed)]
    words = ((set(text.lower().split()), set(got.lower().split())) for text, got in zip(texts, decoded, strict=True))
    recovered = mean_interval([len(wanted & got) / len(wanted) for wanted, got in words]).columns("words_recovered")
    return recovered | _measured(experiment, decoded)


def _curve(experiment: Experiment, name: str, seed: int) -> list[Row]:
    """At each number of passes, the best sampler's test figures, with its validation figures under `chosen`."""
    training, tried = CURVES[name]
    jobs = [(training, seed, way, passes) for passes, ways in tried.items() for way in ways]
    found = dict(zip(jobs, experiment.map(tuned, jobs), strict=True))
    chosen = {passes: best([found[job] for job in jobs if job[-1] == passes]) for passes in tried}
    rows = experiment.map(test, [(training, seed, row["way"], passes, row["value"]) for passes, row in chosen.items()])
    return [row | {"chosen": choice} for row, choice in zip(rows, chosen.values(), strict=True)]


def _saving(points: list[Row], baseline: list[Row]) -> Row:
    """Tests the point that saved the most in validation. Without one that is varied enough, nothing is saved."""
    points, baseline = (
        [row for row in rows if min(row["variety"], row["chosen"]["variety"]) >= 1] for rows in (points, baseline)
    )
    if not baseline:
        raise SystemExit("No unmasking sampler writes texts that are varied enough. Train the baseline for longer.")
    if not points:
        return {"ratio": 0.0, "bound": None}
    point = max(points, key=lambda row: saving(row["chosen"], [each["chosen"] for each in baseline])["ratio"])
    return saving(point, baseline) | pick(point, "way", "passes")


def _by_job(experiment: Experiment, function: Callable[..., Row], jobs: Sequence[tuple]) -> Row:
    return {" ".join(map(str, job)): row for job, row in zip(jobs, experiment.map(function, jobs), strict=True)}


def one_seed(experiment: Experiment, arm: str, seed: int) -> Row:
    names = ("unmasking", *ARMS[arm])
    trainings = list(dict.fromkeys(CURVES[name][0] for name in names))
    others = ["replacement"] if arm == "dsl" else list(AUTOENCODERS.values())
    # A prior needs its autoencoder, so the others go first.
    paces = _by_job(experiment, trained, [(training, seed) for training in others])
    paces |= _by_job(experiment, trained, [(training, seed) for training in trainings])
    if arm == "dsl":
        more = {"correction": _by_job(experiment, correction, [(name, seed) for name in (*trainings, *others)])}
        more["untuned"] = _by_job(experiment, untuned, [(training, seed, *rest) for training, *rest in UNTUNED])
    else:
        jobs = [(training, seed, *decoding) for training in others for decoding in DECODINGS]
        more = {"reconstruction": _by_job(experiment, reconstruction, jobs)}
    curves = {name: _curve(experiment, name, seed) for name in names}
    plot(curves, experiment.finished(real, "test"), experiment.folder / f"{arm}-{seed}.png")
    points = [row for name in ARMS[arm] for row in curves[name]]
    return {"saving": _saving(points, curves["unmasking"]), "training": paces, "generation": curves} | more


def main() -> None:
    experiment = replace(start("real-text", __doc__, [0], data=True, arms=list(ARMS)), keep=True)
    ratios, summary = {}, {"real": _by_job(experiment, real, [(split,) for split in TEXTS])}
    for arm in experiment.arms:
        summary[arm] = results = [one_seed(experiment, arm, seed) for seed in experiment.seeds]
        ratios[RATIOS[arm]] = fmean(result["saving"]["ratio"] for result in results)
    experiment.summarise(ratios | summary)


if __name__ == "__main__":
    main()
