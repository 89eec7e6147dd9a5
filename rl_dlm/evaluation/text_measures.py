"""Measures of free text, most as the DSL paper reports them. docs/evaluation.md defines each."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from rl_dlm.errors import UserError
from rl_dlm.estimators.plan import Response
from rl_dlm.evaluation.intervals import mean_interval
from rl_dlm.methods.dsl.correction import corrected_ids, ordinary_ids
from rl_dlm.models.diffusion_lm import DiffusionLM
from rl_dlm.randomness import generator

PERPLEXITY_WORDS = 128
COPIED_WORDS = 8
Figures = dict[str, Any]


def _ngrams(words: Sequence[str], n: int) -> Iterable[tuple[str, ...]]:
    return zip(*(words[first:] for first in range(n)), strict=False)


def length(texts: Sequence[str]) -> Figures:
    return mean_interval([len(text.split()) for text in texts]).columns("words")


def repetition(texts: Sequence[str]) -> Figures:
    repeats = [first == second for text in texts for first, second in pairwise(text.split())]
    return {"repetition": float(np.mean(repeats)) if repeats else None}


def distinct(texts: Sequence[str]) -> Figures:
    figures: Figures = {"distinct_texts": len(set(texts)) / len(texts)}
    for n in (1, 2, 3):
        grams = [gram for text in texts for gram in _ngrams(text.split(), n)]
        figures[f"distinct_{n}"] = len(set(grams)) / len(grams) if grams else None
    return figures


def copying(texts: Sequence[str], training_texts: Iterable[str]) -> Figures:
    """Measures the share of the texts' runs of eight words that a training text has too, whatever their case."""
    runs = [run for text in texts for run in _ngrams(text.lower().split(), COPIED_WORDS)]
    unseen = set(runs)
    for text in training_texts:
        unseen.difference_update(_ngrams(text.lower().split(), COPIED_WORDS))
    return {"copying": sum(run not in unseen for run in runs) / len(runs) if runs else None}


@torch.no_grad()
def perplexity(texts: Sequence[str], name: str, device: torch.device) -> Figures:
    try:
        judge, tokenizer = AutoModelForCausalLM.from_pretrained(name).to(device), AutoTokenizer.from_pretrained(name)
    except (OSError, ValueError) as error:
        raise UserError(f"eval.perplexity_model: cannot load {name} as a causal LM: {error}") from None
    losses = []
    for text in texts:
        ids = tokenizer.encode(" ".join(text.split()[:PERPLEXITY_WORDS]))[: judge.config.max_position_embeddings]
        if len(ids) > 1:
            inputs = torch.tensor([ids], device=device)
            losses.append(float(torch.nn.functional.cross_entropy(judge(inputs).logits[0, :-1].float(), inputs[0, 1:])))
    if not losses:
        return {"perplexity": None}
    return {key: value and float(np.exp(value)) for key, value in mean_interval(losses).columns("perplexity").items()}


def rouge(texts: Sequence[str], references: Sequence[str]) -> Figures:
    try:
        from rouge_score.rouge_scorer import RougeScorer
    except ModuleNotFoundError:
        raise UserError("ROUGE needs rouge-score. In your clone, run: pip install '.[continuous]'") from None
    scorer = RougeScorer(["rouge1", "rouge2", "rougeL"], use_stemmer=True)
    scores = [scorer.score(reference, text) for text, reference in zip(texts, references, strict=True)]
    intervals = (mean_interval([score[name].fmeasure for score in scores], (0, 1)).columns(name) for name in scores[0])
    return {key: value for columns in intervals for key, value in columns.items()}


def corrupted(model: DiffusionLM, responses: Sequence[Response], share: float, seed: int) -> list[Response]:
    """Replaces that share of each text's tokens, and at least one, by other ordinary tokens."""
    vocabulary, results = ordinary_ids(model), []
    for index, response in enumerate(responses):
        rng, tokens = generator("corruption", (seed, 0, index)), response.tokens.copy()
        words = response.positions[np.isin(tokens[response.positions], vocabulary)]
        chosen = rng.permutation(words)[: max(1, round(share * len(words)))]
        moves = rng.integers(1, len(vocabulary), len(chosen))
        tokens[chosen] = vocabulary[(vocabulary.searchsorted(tokens[chosen]) + moves) % len(vocabulary)]
        results.append(replace(response, tokens=tokens))
    return results


def correction_rates(clean: Sequence[Response], broken: Sequence[Response], mended: Sequence[np.ndarray]) -> Figures:
    """Means over texts. Stop tokens count in neither rate."""
    fixed: list[float] = []
    kept: list[float] = []
    for response, other, result in zip(clean, broken, mended, strict=True):
        truth, given = response.tokens[response.positions], other.tokens[response.positions]
        for rates, where in (
            (fixed, given != truth),
            (kept, (given == truth) & ~np.isin(truth, response.spec.stop_ids)),
        ):
            if where.any():
                rates.append(np.mean(result[where] == truth[where]))
    return mean_interval(fixed, (0, 1)).columns("fix_rate") | mean_interval(kept, (0, 1)).columns("clean_kept")


def correction(model: DiffusionLM, responses: Sequence[Response], share: float, seed: int) -> Figures:
    broken = corrupted(model, responses, share, seed)
    return correction_rates(responses, broken, corrected_ids(model, broken))
