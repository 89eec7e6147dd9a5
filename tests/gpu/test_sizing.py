"""The dry run's memory against the bytes that a real run holds on the stand-in device."""

import gc
import json
import random

import pytest
import torch
import yaml
from transformers import AutoConfig, AutoModelForCausalLM

from layouts import END_OF_TEXT_ID, write_checkpoint
from rl_dlm.analysis.first_hour import first_hour, short_recipe
from rl_dlm.estimators.scorer import Scorer
from rl_dlm.estimators.teacher_scorer import TeacherScorer
from rl_dlm.recipe.load import load_recipe
from rl_dlm.recipe.resolve import resolve
from rl_dlm.training.dry_run.report import dry_run_report
from rl_dlm.training.from_recipe import run
from runs import lines

SHAPE = {"hidden_size": 128, "intermediate_size": 384, "num_hidden_layers": 3, "vocab_size": 512}
HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 32}
RECIPE = {
    "model": {"name": "model", "dtype": "float32", "block_size": 8},
    "lora": {"r": 4},
    "data": {"train": "train.jsonl", "eval": "eval.jsonl", "max_eval_rows": 2},
    "rewards": ["rewards.py:spread"],
    "sampling": {"max_new_tokens": 16, "steps_per_block": 2, "stop_at_eos": False},
    "objective": {"group_size": 4},
    "training": {"prompts_per_step": 2, "max_steps": 2},
}
BFLOAT16, FULL, CHECKPOINTED = "model.dtype=bfloat16", "lora=null", "training.activation_checkpointing=true"
MANY_HELD_OUT = "data.max_eval_rows=48"
# A name, the phase that is the peak, the model's shape, and the overrides.
CASES = {
    "bidirectional": [
        ("lora", "update", {}, []),
        ("full-autocast", "update", {"hidden_size": 256}, [FULL, BFLOAT16, CHECKPOINTED, "objective.kl_weight=0.1"]),
        ("held-out", "evaluation", {}, [MANY_HELD_OUT, CHECKPOINTED, "training.positions_per_pass=400"]),
        ("padded", "update", {"intermediate_size": 640}, ["training.positions_per_pass=600", "training.max_steps=3"]),
        (
            "dual-cache",
            "rollout",
            {"num_hidden_layers": 6},
            ["sampling.cache=dual", "objective.group_size=16", CHECKPOINTED, "training.positions_per_pass=400"],
        ),
        ("cached-scoring", "update", {}, ["sampling.cache=dual", "estimator={name: trajectory, cache: dual}"]),
    ],
    "block_causal": [
        ("lora-bfloat16", "update", {"model_type": "qwen3"}, [BFLOAT16]),
        ("large-vocabulary", "update", {"vocab_size": 16000}, [FULL, CHECKPOINTED]),
        ("held-out", "evaluation", {}, [MANY_HELD_OUT, CHECKPOINTED, "training.positions_per_pass=200"]),
        ("adafactor", "update", {"hidden_size": 256}, [FULL, CHECKPOINTED, "training.extra.optim=adafactor"]),
        ("supervised", "update", {}, ["objective=null", "rewards=[]", "training.prompts_per_step=6"]),
    ],
}


def write_inputs(folder, shape):
    """Writes a stock model of this shape with a tokenizer of bytes, prompts of many lengths, a reward and a recipe."""
    write_checkpoint("sdar", folder / "model")
    config = AutoConfig.for_model(**{"model_type": "llama", "eos_token_id": END_OF_TEXT_ID} | SHAPE | HEADS | shape)
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        AutoModelForCausalLM.from_config(config).save_pretrained(folder / "model")
    rng = random.Random(0)
    for split in ("train", "eval"):
        texts = ("".join(rng.choices("abcdef", k=rng.randint(10, 70))) for _ in range(48))
        rows = (json.dumps({"prompt": text, "completion": text[:10]}) for text in texts)
        (folder / f"{split}.jsonl").write_text("\n".join(rows))
    (folder / "rewards.py").write_text("def spread(completions, **_): return [i**2 for i in range(len(completions))]")
    (folder / "recipe.yaml").write_text(yaml.safe_dump(RECIPE))


def estimated_and_counted(folder, stand_in, attention, shape, overrides):
    """Returns the dry run's report, the real run's peak in GB, and its lines of metrics."""
    write_inputs(folder, shape)
    verb = "sft" if "objective=null" in overrides else "train"
    place = [f"model.attention={attention}", f"model.device={stand_in.DEVICE}", f"training.output_dir={folder}/run"]
    recipe = resolve(load_recipe(folder / "recipe.yaml", [*place, *overrides]), verb)
    report = dry_run_report(recipe, verb)
    gc.collect()
    with stand_in.counting() as earlier:
        torch.zeros(1, device=stand_in.DEVICE)
    with stand_in.counting() as counts:
        logged = lines(run(recipe, verb) / "metrics.jsonl")
    return report, (counts.peak_bytes - earlier.peak_bytes) / 1e9, logged


@pytest.mark.parametrize(
    ("attention", "name", "phase", "shape", "overrides"),
    [pytest.param(kind, *case, id=f"{kind}-{case[0]}") for kind, cases in CASES.items() for case in cases],
)
def test_the_peak_is_within_15_percent(tmp_path, stand_in, report, attention, name, phase, shape, overrides):
    sizes, counted, _ = estimated_and_counted(tmp_path, stand_in, attention, shape, overrides)
    estimate = sizes["memory_gb"]
    report(f"Dry run, {attention}, {name}: {1e3 * estimate['peak']:.1f} MB, against {1e3 * counted:.1f} counted.")
    assert estimate["peak"] == pytest.approx(counted, rel=0.15)
    phases = {"update": estimate["update"] + estimate["gradients"]} | {
        k: estimate[k] for k in ("rollout", "evaluation")
    }
    assert max(phases, key=phases.get) == phase


@pytest.mark.parametrize(
    ("attention", "teacher", "shape", "overrides"),
    [
        ("bidirectional", "{name: MODEL, attention: bidirectional}", {}, []),
        ("block_causal", "MODEL", {"vocab_size": 16000}, [CHECKPOINTED]),
        ("block_causal", "self", {"vocab_size": 16000}, ["objective.entropy_weight=1"]),
    ],
    ids=["diffusion", "causal", "self"],
)
def test_a_teacher_costs_its_weights_and_at_most_20_percent(
    tmp_path, stand_in, report, monkeypatch, attention, teacher, shape, overrides
):
    # The head runs in several slices, as it does at full size.
    for scorer in (Scorer, TeacherScorer):
        monkeypatch.setattr(scorer, "logits_per_call", scorer.logits_per_call // 32)
    teacher = teacher.replace("MODEL", str(tmp_path / "taught/model"))
    plain = [each for each in overrides if not each.startswith("objective")]
    _, alone, _ = estimated_and_counted(tmp_path / "alone", stand_in, attention, shape, plain)
    sizes, taught, _ = estimated_and_counted(
        tmp_path / "taught", stand_in, attention, shape, [f"teacher={teacher}", *overrides]
    )
    weights = sizes["memory_gb"].get("teacher", 0)
    report(f"A teacher of {1e3 * weights:.1f} MB, {attention}: {1e3 * taught:.1f} MB, and {1e3 * alone:.1f} without.")
    assert taught <= weights + 1.2 * alone
    assert sizes["memory_gb"]["peak"] == pytest.approx(taught, rel=0.15)


def test_the_first_hour_check_notices_memory_that_the_dry_run_did_not_foresee(
    tmp_path, device, on_gpu, request, monkeypatch
):
    if not on_gpu:  # the stand-in has no allocator to ask
        counts = (counting := request.getfixturevalue("stand_in").counting()).__enter__()
        request.addfinalizer(lambda: counting.__exit__(None, None, None))
        monkeypatch.setattr(torch.accelerator, "max_memory_allocated", lambda _: counts.peak_bytes)
    write_inputs(tmp_path, {})
    (tmp_path / "leak.py").write_text(
        f"import torch\ndef leak(completions, **_):\n"
        f"    held = torch.empty(2**26, device='{device}')\n    return [0.0] * len(completions)"
    )
    settings = ["model.attention=block_causal", f"model.device={device}", "data.max_eval_rows=2"]
    settings += ["training.max_steps=2", f"training.output_dir={tmp_path}/run"]
    for rewards, expected in (([], "ok"), ([f"rewards=[{tmp_path}/leak.py:leak]"], "wrong")):
        found = first_hour(short_recipe(str(tmp_path / "recipe.yaml"), settings + rewards), overwrite=True)
        assert {verdict.check: verdict.outcome for verdict in found}["memory"] == expected
    assert lines(tmp_path / "run/metrics.jsonl")[-1]["peak_memory_gb"] > 2**28 / 1e9
