"""Rollout, scoring and the whole step, each beside its baseline and its floor. docs/performance.md has the method."""

from collections.abc import Iterator
from functools import partial
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

import torch

from rl_dlm.analysis.bench.config import BenchConfig
from rl_dlm.analysis.bench.step import BenchTrainer
from rl_dlm.analysis.bench.workload import Floor, Workload
from rl_dlm.analysis.meter import Reading, Work, counting_positions, measure
from rl_dlm.errors import UserError
from rl_dlm.models.checkpoints.families import find_family
from rl_dlm.models.checkpoints.files import locate, read_json
from rl_dlm.models.checkpoints.load import load_model
from rl_dlm.models.checkpoints.shapes import SHAPES, random_model
from rl_dlm.models.checkpoints.source import read_record
from rl_dlm.models.config import LoraSettings
from rl_dlm.models.diffusion_lm import DiffusionLM
from rl_dlm.models.lora import add_lora, lora_config
from rl_dlm.training.dry_run.host import Operations, host_seconds


def _row(
    work: Workload, name: str, ours: Reading, baseline_name: str, baseline: Reading, floor: Floor
) -> dict[str, Any]:
    speedups = [theirs / seconds for theirs, seconds in zip(baseline.turns, ours.turns, strict=True)]
    return {
        "measurement": name,
        "attention": work.model.spec.attention,
        **ours.figures(),
        "floor_positions": floor[0],
        "floor_head_positions": floor[1],
        "baseline": baseline_name,
        **{f"baseline_{key}": value for key, value in baseline.figures().items()},
        "speedup": median(speedups),
        "speedup_range": (min(speedups), max(speedups)),
    }


def _host_figures(model: DiffusionLM, work: Work, reading: Reading, seconds_each: float) -> dict[str, float]:
    """Runs the work again to count its operations, since counting slows it."""
    with Operations() as counted, counting_positions(model) as (passes, _):
        work()
    host_share = min(1.0, counted.operations * seconds_each / reading.seconds)
    return {"operations_per_pass": round(counted.operations / len(passes)), "host_share": host_share}


def _rollout_rows(work: Workload) -> Iterator[dict[str, Any]]:
    model = work.model
    approximate = () if model.spec.block_causal or model.is_encoder else ("prefix", "dual")
    works = {cache: partial(work.rollout, cache) for cache in ("exact", *approximate)}
    read = measure(model, {"plain": work.plain_rollout, **works}, work.config.repeats)
    bare = read["plain"]._replace(turns=work.bare_seconds)
    for cache in works:
        host = _host_figures(model, works[cache], read[cache], host_seconds(model.device).sampling)
        floor = work.rollout_floor(cache)
        if cache == "exact":
            yield _row(work, "rollout", read[cache], "uncached sampling", read["plain"], floor) | host
        name = "rollout" if cache == "exact" else f"rollout, {cache} cache"
        yield _row(work, name, read[cache], "bare passes", bare, floor) | host


def _compiled_row(work: Workload) -> dict[str, Any]:
    works = {"compiled": partial(work.rollout, compile=True), "eager": partial(work.rollout, compile=False)}
    # On CUDA a shape's first call warms up, and its second records the graph.
    warm_up = measure(work.model, {"compiled": works["compiled"]}, 2, counts=False)["compiled"]
    read = measure(work.model, works, work.config.repeats, counts=False)
    row = _row(work, "rollout, compiled", read["compiled"], "eager rollout", read["eager"], work.rollout_floor())
    return row | {"compile_seconds": warm_up.turns[0] - read["compiled"].seconds}


def _scoring_rows(work: Workload) -> Iterator[dict[str, Any]]:
    config = work.config
    widths = {"one_pass": ("one plain pass", config.new_tokens), "scoring": ("a pass a block", config.block_size)}
    baselines = {
        name: partial(work.plain_score, work.tensor(work.texts), width)
        for key, (name, width) in widths.items()
        if key in config.only
    }
    score = partial(work.score, work.texts)
    read = measure(work.model, {"ours": score, **baselines}, config.repeats)
    host = _host_figures(work.model, score, read["ours"], host_seconds(work.model.device).update)
    for name in baselines:
        yield _row(work, "scoring", read["ours"], name, read[name], work.scoring_floor) | host


def _step_rows(work: Workload, trainer: BenchTrainer) -> Iterator[dict[str, Any]]:
    """Measures a batch of rollouts and its updates. The two baselines sample alike, so that is run once for both."""
    optimizer = torch.optim.AdamW([p for p in work.model.parameters() if p.requires_grad], lr=1e-6)
    updates = {"plain step": partial(work.plain_updates, optimizer), "d1 step": partial(work.d1_updates, optimizer)}
    parts: dict[str, Work] = {"plain": work.plain_rollout, **updates}
    baselines = {name: trainer.in_its_precision(part) for name, part in parts.items()}
    read = measure(work.model, {"ours": trainer.run_batch, **baselines}, work.config.repeats)
    for name in updates:
        row = _row(work, "step", read["ours"], name, read["plain"].then(read[name]), trainer.floor())
        yield row | {"cache": trainer.config.sampling.cache, "estimator": trainer.estimator}


def measure_model(model: DiffusionLM, config: BenchConfig) -> Iterator[dict[str, Any]]:
    work = Workload(model, config)
    model.check_length(work.texts.shape[1])
    if model.spec.block_causal and config.prompt_tokens % config.block_size and set(config.only) != {"one_pass"}:
        raise UserError("The baselines need a prompt of whole blocks. Change --prompt-tokens, or use --only one_pass.")

    with torch.no_grad():
        model.logits(work.tensor(work.texts[:1]))  # the first call sets kernels up
    if "rollout" in config.only:
        yield from _rollout_rows(work)
    if "compiled" in config.only:
        yield _compiled_row(work)
    if {"scoring", "one_pass"} & set(config.only):
        if config.lora_rank:
            add_lora(model, lora_config(model, LoraSettings(r=config.lora_rank)))
        yield from _scoring_rows(work)
        if config.lora_rank:  # the trainer adds its own
            model.backbone = model.backbone.unload()
    if "step" in config.only:
        work = Workload(model, config.model_copy(update={"group_size": max(2, config.group_size)}))
        with TemporaryDirectory() as folder:
            yield from _step_rows(work, BenchTrainer(work, folder))


def _models(config: BenchConfig) -> Iterator[DiffusionLM]:
    """Yields the models to measure: a plain causal LM under both attention patterns, unless one is named."""
    if config.model in SHAPES:
        model = random_model(config.model, config.dtype, config.device, config.layers)
        attention = config.attention or model.spec.attention
        changes = {"attention": attention, "block_size": config.block_size, "block_origin": "prompt_end"}
        model.spec = model.spec.model_copy(update=changes)
        yield model
        return
    if config.layers:
        raise UserError(f"--layers cuts one of the shapes {', '.join(SHAPES)}, and no real model. Leave it out.")
    folder = locate(config.model).folder
    record = read_record(folder)
    described = record.spec.attention if record else find_family(read_json(folder / "config.json")).attention
    if described == "causal_prefix" and not config.attention:
        raise UserError("The baselines have no causal_prefix attention. --attention block_causal costs about the same.")
    patterns: Any = [config.attention] if config.attention or described else ["block_causal", "bidirectional"]
    settings: dict[str, Any] = {"dtype": config.dtype, "device": config.device, "block_size": config.block_size}
    # Which token is the mask changes no cost, and neither does the shift, which the baselines' order does not know.
    settings |= {"block_origin": "prompt_end", "logit_shift": False, "mask_token": 1, "stop_tokens": [0]}
    for attention in patterns:
        yield load_model(config.model, attention=attention, **settings)


def run_bench(config: BenchConfig) -> Iterator[dict[str, Any]]:
    for model in _models(config):
        dtype = str(model.dtype).removeprefix("torch.")
        setting = {
            "model": config.model,
            "device": str(model.device),
            "dtype": dtype,
            "threads": torch.get_num_threads(),
        }
        yield from (row | setting for row in measure_model(model, config))
