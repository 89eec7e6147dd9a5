"""Speed and memory of the published shapes, with random weights. Without a GPU the shapes are cut down.

Speeds are printed beside their goals, and fail nothing: they depend on the card.
"""

import gc
import json
import math
import random
import string

import pytest
import torch
import yaml

from layouts import END_OF_TEXT_ID, VOCAB, write_checkpoint
from rl_dlm import SamplingConfig, generate
from rl_dlm.analysis.bench.config import BenchConfig
from rl_dlm.analysis.bench.measurements import run_bench
from rl_dlm.analysis.meter import clock
from rl_dlm.models.checkpoints.shapes import SHAPES, random_model
from rl_dlm.models.checkpoints.tokenizer import load_tokenizer
from rl_dlm.recipe.load import load_recipe
from rl_dlm.recipe.resolve import resolve
from rl_dlm.training.dry_run.report import dry_run_report
from runs import lines, trainer_of

GOAL_TOKENS_PER_SECOND, GOAL_UTILISATION = 5000, 0.4
PEAK_FLOPS = {"H200": 989e12, "H100 80GB HBM3": 989e12, "H100 PCIe": 756e12, "A100": 312e12}  # dense, in bfloat16
NARROW = {"hidden_size": 128, "intermediate_size": 384, "num_attention_heads": 4, "head_dim": 32, "vocab_size": VOCAB}
MASK_ID = END_OF_TEXT_ID + 3  # in the tokenizer of the layout `sdar`


@pytest.fixture
def shape(request, monkeypatch, on_gpu, report):
    """The name of a shape, which has the special tokens of a tokenizer of bytes and fits this device."""
    config, spec = SHAPES[request.param]
    if not on_gpu:
        key_heads = 4 * config["num_key_value_heads"] // config["num_attention_heads"]
        config = config | NARROW | {"num_hidden_layers": 2, "num_key_value_heads": key_heads}
    elif (gigabytes := torch.cuda.get_device_properties(0).total_memory / 1e9) < 70:
        config = config | {"num_hidden_layers": max(1, int(gigabytes / 4))}
        report(f"{request.param} is cut to {config['num_hidden_layers']} layers, to fit {gigabytes:.0f} GB.")
    spec = spec.model_copy(update={"mask_id": MASK_ID, "stop_ids": (END_OF_TEXT_ID,)})
    monkeypatch.setitem(SHAPES, request.param, (config, spec))
    return request.param


def label(shape, on_gpu):
    return shape if on_gpu else f"{shape}, cut down"


def write_recipe(folder, shape, device, on_gpu):
    """Two steps in the manner of the bundled recipes, on a folder that has all but the weights."""
    (config, spec), scale = SHAPES[shape], 8 if on_gpu else 1
    (write_checkpoint("sdar", folder / "model") / "model.safetensors").unlink()
    (folder / "model/config.json").write_text(json.dumps(config))
    rng = random.Random(0)
    prompts = ("".join(rng.choices(string.ascii_letters, k=rng.randint(12, 16) * scale)) for _ in range(8))
    (folder / "train.jsonl").write_text("\n".join(json.dumps({"prompt": prompt}) for prompt in prompts))
    (folder / "rewards.py").write_text("def spread(completions, **_): return list(range(len(completions)))")
    attention = spec.model_dump(include={"attention", "block_size", "block_origin", "logit_shift"}, exclude_none=True)
    recipe = {
        "model": {"name": "model", "device": str(device), "dtype": "bfloat16", **attention},
        "lora": {"r": 128 if on_gpu else 8, "alpha": 64},
        "data": {"train": "train.jsonl", "chat": False},
        "rewards": ["rewards.py:spread"],
        "sampling": {"max_new_tokens": 32 * scale, "steps_per_block": 4, "order": "random", "stop_at_eos": False},
        "objective": {"group_size": 8 if on_gpu else 4},
        "training": {"output_dir": str(folder / "run"), "max_steps": 2, "prompts_per_step": 4 if on_gpu else 2},
    }
    recipe["training"] |= {"activation_checkpointing": True, "learning_rate": 3e-6, "extra": {"save_strategy": "no"}}
    (folder / "recipe.yaml").write_text(yaml.safe_dump(recipe))
    return resolve(load_recipe(folder / "recipe.yaml"), "train")


def utilisation(flops, on_gpu):
    name = torch.cuda.get_device_name(0) if on_gpu else ""
    peak = next((peak for card, peak in PEAK_FLOPS.items() if card in name), None)
    share = f"{flops / peak:.0%} of this card's peak" if peak else "on a device whose peak is not known"
    return f"{flops / 1e12:.3g} TFLOP/s, {share} (the goal is {GOAL_UTILISATION:.0%})"


@pytest.mark.parametrize("shape", ["LLaDA-8B", "SDAR-8B"], indirect=True)
def test_a_runs_peak_memory_beside_the_dry_runs(tmp_path, shape, device, on_gpu, report):
    recipe = write_recipe(tmp_path, shape, device, on_gpu)
    dry = dry_run_report(recipe, "train")
    estimate = dry["memory_gb"]["peak"]

    gc.collect()  # or an earlier model, which cycles still hold, counts as there before and is freed during the run
    before = torch.accelerator.memory_allocated(device)
    model = random_model(shape, "bfloat16", device)
    model.tokenizer = load_tokenizer(tmp_path / "model", model.backbone.config)
    torch.accelerator.reset_peak_memory_stats(device)
    trainer_of(resolve(recipe, "train"), "train", model=model).train()
    peak = (torch.accelerator.max_memory_allocated(device) - before) / 1e9

    step = lines(tmp_path / "run/metrics.jsonl")[-1]
    reserved = f" The allocator reserved {torch.cuda.max_memory_reserved(device) / 1e9:.1f} GB." if on_gpu else ""
    report(f"{label(shape, on_gpu)}, LoRA run: a peak of {peak:.3g} GB, and {estimate:.3g} by the dry run.{reserved}")
    report(
        f"  Rollouts: {step['tokens_per_second']:,.0f} tokens a second, at a sampler_gap of {step['sampler_gap']:.3f}."
    )
    report(f"  Update: {utilisation(step['flops_per_second/update'], on_gpu)}.")
    for phase in ("rollout", "update"):
        expected = ", ".join(f"{seconds:.3g} on the {side}" for side, seconds in dry["seconds"][phase].items())
        report(f"  The {phase} took {step[f'seconds/{phase}']:.3g} s. The dry run gave {expected}.")
    assert estimate == pytest.approx(peak, rel=0.15)
    assert 0 < step["grad_norm"] < math.inf


class GlobalGenerator:
    """The stand-in device cannot make a generator, so the baselines draw from the global one there."""

    def __init__(self, device):
        pass

    def manual_seed(self, seed):
        return None


@pytest.mark.parametrize("shape", ["LLaDA-8B", "SDAR-8B"], indirect=True)
def test_the_benchmark(monkeypatch, shape, device, on_gpu, report):
    """`rl-dlm bench`, at its default sizes on a GPU."""
    if not on_gpu:
        monkeypatch.setattr(torch, "Generator", GlobalGenerator)
    scale = 8 if on_gpu else 1
    sizes = {
        "prompt_tokens": 16 * scale,
        "new_tokens": 16 * scale,
        "block_size": 4 * scale,
        "steps_per_block": 2 + 6 * on_gpu,
    }
    sizes |= {"prompts": 1, "group_size": 8, "lora_rank": 16, "positions_per_pass": 8192, "repeats": 1}
    rows = list(run_bench(BenchConfig(model=shape, dtype="bfloat16", device=str(device), **sizes)))
    report(f"{label(shape, on_gpu)}, rl-dlm bench:")
    for row in rows:
        speed = f"{row['seconds']:.3g} s, {row['speedup']:.2f}x against {row['baseline']}"
        host = (
            "host_share" in row and f", {row['operations_per_pass']:,} operations a pass, {row['host_share']:.0%} host"
        )
        report(f"  {row['measurement']}: {speed}, {row['peak_memory_mb']:,.0f} MB above the weights{host or ''}.")
    assert {"rollout", "scoring", "step"} <= {row["measurement"] for row in rows}
    assert all(row["positions"] >= row["floor_positions"] > 0 for row in rows)


@pytest.mark.parametrize("shape", ["SDAR-4B"], indirect=True)
def test_tokens_a_second_at_batch_128(shape, device, on_gpu, report):
    length, rng = 128 if on_gpu else 8, random.Random(0)
    model = random_model(shape, "bfloat16", device)
    prompts = [rng.choices(range(END_OF_TEXT_ID), k=length) for _ in range(16)]
    for compiled in (False, True) if on_gpu else (False,):
        sampling = SamplingConfig(max_new_tokens=length, batch_size=128, stop_at_eos=False, compile=compiled)
        times = [clock(device)]
        for _ in range(2 + compiled):  # a CUDA graph is recorded on its second call
            rollouts = generate(model, prompts, sampling, samples=8)
            times.append(clock(device))
        tokens = sum(len(rollout.response_ids) for rollout in rollouts)
        report(
            f"{label(shape, on_gpu)}, {'compiled' if compiled else 'eager'}, batch 128, one token a step: "
            f"{tokens / (times[-1] - times[-2]):,.0f} tokens a second (the goal is {GOAL_TOKENS_PER_SECOND:,} on an "
            f"H100), after {times[-2] - times[0]:.0f} s of warm-up."
        )
        assert tokens == 128 * length
        assert all(math.isfinite(value) for rollout in rollouts for value in rollout.log_probs)
