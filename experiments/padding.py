"""Where does seeing every block once cut the estimate's variance tenfold? Tried on a fixed canvas of mostly padding.

It teaches the warm start of `make experiment-pretrained` to fill its canvas with stop tokens, under each attention
pattern. Then it measures the variance within blocks, W, and between them, V. `full_block` has W / (W + V) of
`random_block`'s variance. The variance lab's gradients cost too much for every canvas, so it runs on one.

The arm `gsm8k` does the same for ModernBERT and GSM8K's solutions, in 4 blocks of 32 and of 64, as the paper may have.
"""

from dataclasses import replace
from itertools import islice
from pathlib import Path

import numpy as np
import torch
from scipy.stats import bootstrap

from experiments._comparison import warm_start
from experiments._harness import Experiment, Row, start
from experiments.pretrained import RECIPE
from rl_dlm import load_model
from rl_dlm.analysis.variance.lab import run_lab
from rl_dlm.data.load import load_rows
from rl_dlm.episodes.examples import encode_rows, reference_text
from rl_dlm.estimators.config import EstimatorConfig
from rl_dlm.estimators.plan import Response
from rl_dlm.estimators.planning import plan_group
from rl_dlm.estimators.references import reference_response
from rl_dlm.estimators.scorer import Scorer
from rl_dlm.recipe.config import Recipe
from rl_dlm.recipe.load import load_recipe
from rl_dlm.rollout.sampler import make_sampler

FIXED_CANVAS = "sampling.stop_at_eos=false"
# The overrides of each model's training. A bidirectional one takes any block size.
MODELS = {
    "block_causal_4": [],
    "block_causal_16": ["model.block_size=16", "model.block_origin=prompt_end"],
    "bidirectional": ["model.attention=bidirectional", "estimator=sequence", "training.max_steps=45"],
}
# The model, the block size, and the numbers of blocks.
GRID = [
    ("block_causal_4", 4, (4, 8, 16, 32)),
    ("block_causal_16", 16, (4, 8, 32)),
    ("bidirectional", 4, (4, 8, 16, 32)),
    ("bidirectional", 16, (4, 8)),
]
LAB_BLOCKS = {"block_causal_4": 16, "bidirectional": 4}
PAPER_BLOCK_SIZES = (32, 64)
COMPLETIONS = 8
# A block of the answer has nearly all of the variance, so it gets more masks than one of padding.
SORTING_VIEWS, GSM8K_VIEWS, PADDING_VIEWS = 16, 8, 2


def padded_model(experiment: Experiment, name: str) -> Path:
    settings = [FIXED_CANVAS, "sampling.max_new_tokens=64", "training.prompts_per_step=8", "training.max_steps=25"]
    settings += ["data.max_eval_rows=0", "rewards=[]", *MODELS[name]]
    return experiment.train(
        "sft", f"{RECIPE}-sft", f"padded-{name}", 0, *settings, model=warm_start(experiment, RECIPE)
    )


def _parts(scorer: Scorer, response: Response, index: int, answer_views: int) -> tuple[float, float, float]:
    """Estimates one completion's C W and C V without bias, and its loss a token of padding."""
    every = plan_group(EstimatorConfig(options={"views": answer_views}), [response], (0, 0, index))[0]
    is_padding = [(response.tokens[block] == response.spec.stop_ids[0]).all() for block in response.blocks]
    counts = np.where(is_padding, PADDING_VIEWS, answer_views)
    views = [view for b, count in enumerate(counts) for view in every.views[b * answer_views :][:count]]
    scores = scorer([replace(every, views=views)])
    terms = np.bincount(scores.view, scores.weights * scores.log_probs * answer_views)
    by_block = np.split(terms, counts.cumsum()[:-1])
    means, variances = np.array([[each.mean(), each.var(ddof=1)] for each in by_block]).T
    padding = -means[is_padding].mean() / response.block_size if any(is_padding) else np.nan
    noise = (variances / counts).sum() * (1 - 1 / len(counts))
    return variances.sum(), len(counts) * means.var() - noise, padding


def variance_parts(experiment: Experiment, name: str, block_size: int, blocks: int) -> Row:
    recipe = load_recipe(f"{RECIPE}-sft", [FIXED_CANVAS, f"sampling.max_new_tokens={block_size * blocks}"])
    return _shares(recipe, experiment.folder / f"padded-{name}", block_size, SORTING_VIEWS)


def _gsm8k(experiment: Experiment, canvas: int) -> list[str]:
    """Returns the overrides that teach ModernBERT to write GSM8K's solutions on a fixed canvas."""
    settings = ["model=answerdotai/ModernBERT-base", "estimator=sequence", "data.system=null", "data.chat=false"]
    settings += [FIXED_CANVAS, f"sampling.max_new_tokens={canvas}", "training.max_steps=30"]
    files = {"train": "train.jsonl", "eval": "test.jsonl"} if experiment.data else {}
    return settings + [f"data.{key}={experiment.data.absolute() / name}" for key, name in files.items()]


def gsm8k_model(experiment: Experiment) -> Path:
    settings = _gsm8k(experiment, 4 * max(PAPER_BLOCK_SIZES))
    return experiment.train("sft", "smollm2-gsm8k-sft", "padded-gsm8k", 0, *settings, "data.max_eval_rows=0")


def gsm8k_parts(experiment: Experiment, block_size: int) -> Row:
    recipe = load_recipe("smollm2-gsm8k-sft", _gsm8k(experiment, 4 * block_size))
    return _shares(recipe, gsm8k_model(experiment), block_size, GSM8K_VIEWS)


@torch.no_grad()
def _shares(recipe: Recipe, run: Path, block_size: int, answer_views: int) -> Row:
    """Measures W, V and `full_block`'s share of the variance on the first held-out answers that fit the canvas."""
    model = load_model(run / "final")
    sampler = make_sampler(model, recipe.sampling.model_copy(update={"block_size": block_size}))
    examples = encode_rows(load_rows(recipe.data, "eval"), model.tokenizer, recipe.data)
    laid_out = (reference_response(sampler, prompt, reference_text(row)) for row, prompt, _ in examples)
    responses = list(islice(filter(None, laid_out), COMPLETIONS))
    scorer = Scorer(model, positions_per_pass=2048)
    within, between, padding = np.array(
        [_parts(scorer, each, index, answer_views) for index, each in enumerate(responses)]
    ).T

    def share(within: np.ndarray, between: np.ndarray) -> float:
        return within.sum() / (within + between).sum()

    low, high = bootstrap((within, between), share, paired=True, vectorized=False, rng=0).confidence_interval
    figures = {"within": within.mean(), "between": between.mean(), "padding_loss": np.nanmean(padding)}
    return figures | {"share": share(within, between), "share_low": low, "share_high": high}


def lab(experiment: Experiment, name: str) -> list[Row]:
    settings = [f"model.name={experiment.folder / f'padded-{name}/final'}", FIXED_CANVAS, "sampling.order=random"]
    settings += [f"sampling.max_new_tokens={4 * LAB_BLOCKS[name]}", "sampling.block_size=4", "objective.group_size=4"]
    settings += ["training.prompts_per_step=1", "training.positions_per_pass=2048"]
    estimators = [{"name": each, "any_order": True} for each in ("random_block", "full_block")]
    return run_lab(load_recipe(RECIPE, settings), estimators, repeats=96, fresh=0)


def sorting(experiment: Experiment) -> Row:
    warm_start(experiment, RECIPE)
    experiment.map(padded_model, [(name,) for name in MODELS])
    jobs = [(name, size, blocks) for name, size, counts in GRID for blocks in counts]
    parts = zip(jobs, experiment.map(variance_parts, jobs), strict=True)
    summary: Row = {f"{name}, {blocks} blocks of {size}": figures for (name, size, blocks), figures in parts}
    tables = experiment.map(lab, [(name,) for name in LAB_BLOCKS])
    return summary | {"lab": dict(zip(LAB_BLOCKS, tables, strict=True))}


def gsm8k(experiment: Experiment) -> Row:
    gsm8k_model(experiment)
    parts = experiment.map(gsm8k_parts, [(size,) for size in PAPER_BLOCK_SIZES])
    return {f"4 blocks of {size}": figures for size, figures in zip(PAPER_BLOCK_SIZES, parts, strict=True)}


if __name__ == "__main__":
    arms = {"sorting": sorting, "gsm8k": gsm8k}
    experiment = replace(start("padding", __doc__, [0], data=True, arms=list(arms)), keep=True)
    experiment.summarise({name: arms[name](experiment) for name in experiment.arms})
