"""Every bundled recipe, for two steps, with a tiny model, a short canvas and local rows in place of the hub's."""

import json
import shutil
from importlib.util import find_spec
from pathlib import Path

import pytest

from layouts import write_checkpoint
from rl_dlm import load_model
from rl_dlm.errors import UserError
from rl_dlm.objectives.config import ObjectiveConfig
from rl_dlm.recipe.load import bundled_names, load_recipe
from rl_dlm.recipe.resolve import resolve
from rl_dlm.training.dry_run.report import dry_run_report
from rl_dlm.training.from_recipe import run
from runs import metrics

FAMILIES = {"SDAR-30B": "sdar_moe", "Fast_dLLM": "fast_dllm_v2", "Nemotron": "nemotron_diffusion", "RND1": "rnd1"}
FAMILIES |= {"ModernBERT": "llada", "Stable-DiffCoder": "stable_diffcoder", "diffusiongemma": "diffusion_gemma"}
FAMILIES |= {"LLaDA2": "llada2", "LLaDA": "llada", "Dream": "dream", "SDAR": "sdar", "Smol": "a2d_qwen3"}
FILES = {
    "gsm8k": ("gsm8k/test.jsonl", "gsm8k/test.jsonl"),
    "math": ("math500/test.jsonl", "math500/test.jsonl"),
    "code": ("mbpp/mbpp.jsonl", "humaneval/HumanEval.jsonl.gz"),
}
ROWS = {
    "gsm8k": lambda n: {"question": f"{n}+1?", "answer": f"So #### {n + 1}"},
    "math": lambda n: {"problem": f"{n}+1?", "solution": f"\\boxed{{{n + 1}}}"},
    "code": lambda n: {"text": f"Give {n}.", "code": f"f = lambda: {n}", "test_list": [f"assert f() == {n}"]},
    "preference": lambda n: {"prompt": f"{n}+1?", "chosen": f"{n + 1}", "rejected": f"{n}"},
    "text": lambda n: {"text": "ab", "content": f"x = {n}", "question": f"{n}+1?"},
}
TEMPLATE = "chat_template.jinja"
SHORT = ["training.max_steps=2", "training.prompts_per_step=2", "training.deepspeed=null", "training.warmup_steps=0"]


def shrunk(name, folder, data=None):
    """Runs a recipe, after the one whose result it starts from. `data` holds the public benchmarks' own files."""
    recipe = load_recipe(name)
    sources = [f"data.mix.{index}" for index in range(len(recipe.data.mix))] or ["data"]
    overrides = [
        *SHORT,
        *(f"{source}.max_eval_rows=2" for source in sources),
        "training.gradient_accumulation_steps=1",
        f"training.output_dir={folder / name}",
    ]
    overrides += ["objective.group_size=2"] if isinstance(recipe.objective, ObjectiveConfig) else []
    source, task = recipe.model.name, recipe.data.task
    if source.startswith("runs/"):
        earlier = "sudoku-tiny-sft" if "demo" in source else source.split("/")[1]
        overrides += [f"model.name={shrunk(earlier, folder) / 'final'}", "model.mask_token=null"]
    elif source != "tiny":
        family = next(family for word, family in FAMILIES.items() if word in source)
        overrides += [
            f"model.name={write_checkpoint(family, folder / family)}",
            "model.mask_token=null",
            "model.dtype=float32",
            *["model.logit_shift=true"] * ("Smol" in source),
        ]
    if recipe.teacher and (teacher := recipe.teacher.name) != "self":
        taught = shrunk(teacher.split("/")[1], folder / "teacher") / "final" if "runs/" in teacher else folder / family
        overrides += [f"teacher.name={taught}"]
    if recipe.turns and recipe.turns.tools:  # the published model has Qwen3's template, and the tiny one no tools
        shutil.copy(
            Path(find_spec("trl").origin).with_name("chat_templates") / "qwen3.jinja", folder / family / TEMPLATE
        )
        overrides += ["data.max_prompt_tokens=2000", "turns.max_tokens=80"]
    if "tiny" not in name:
        length = 128 if task == "orders" else 32  # the tiny tokenizers spell JSON out
        overrides += [f"sampling.max_new_tokens={length}", "eval.sampling.max_new_tokens=32"]
    if data:
        overrides += [f"data.{split}={data / file}" for split, file in zip(("train", "eval"), FILES[task], strict=True)]
        overrides += ["data.max_train_rows=20", "data.max_prompt_tokens=480"]
        overrides += ["data.max_eval_rows=8"] * (task == "code")
    elif task in ROWS:
        (folder / "rows.jsonl").write_text("\n".join(json.dumps(ROWS[task](number)) for number in range(4)))
        overrides += [f"data.train={folder}/rows.jsonl", f"data.eval={folder}/rows.jsonl", "data.holdout=null"]
    else:
        overrides += [
            f"{source}.options.{part}_rows=20" for source in sources for part in ("train", "validation", "test")
        ]
    if name.startswith("crocodil-llada"):
        overrides += ["sampling.block_size=32", "objective.width=8" if "prior" in name else "objective.encoder=null"]
        overrides += ["objective.latent_width=8"] * ("prior" not in name)
    overrides += ["objective.encoder=null"] * (name == "modernbert-crocodil")
    recipe, verb = load_recipe(name, overrides), "train" if isinstance(recipe.objective, ObjectiveConfig) else "sft"
    if "LLaDA-8B" not in source or not ("gsm8k" in name or name.startswith("llada-")):  # the others are all alike
        assert dry_run_report(recipe, verb)["memory_gb"]["update"] > 0
    return run(recipe, verb)


@pytest.mark.parametrize("name", bundled_names())
def test_two_steps(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    folder = shrunk(name, tmp_path)
    assert [line["step"] for line in metrics(folder)] == [0, 1, 2]
    assert load_model(folder / "final").logits([[1, 2]]).isfinite().all()


@pytest.mark.parametrize(
    ("overrides", "caches"),
    [
        ([], "dual dual"),
        (["sampling.temperature=1", "estimator.shared=false"], "dual dual"),
        (["sampling.cache=exact"], "exact exact"),
        (["sampling.cache=prefix"], "prefix prefix"),
        (["sampling={max_new_tokens: 64}"], "exact exact"),
        (["estimator=mean_field", "sampling.cache=exact"], "exact exact"),
        (["estimator=null"], "dual dual"),
        (["estimator=random_block"], "dual dual"),
        (["estimator.cache=exact", "sampling.cache=dual"], "dual exact"),
    ],
)
def test_an_override_of_one_cache_keeps_a_bundled_recipe_on_policy(overrides, caches):
    config = resolve(load_recipe("llada-gsm8k", overrides), "train")
    assert f"{config.sampling.cache} {config.estimator.cache}" == caches
    assert config.eval.sampling_over(config.sampling).cache == "exact"


def test_an_estimator_that_cannot_score_through_the_cache_is_refused_and_not_left_off_policy():
    with pytest.raises(UserError, match=r"Set sampling\.cache=exact"):
        resolve(load_recipe("llada-gsm8k", ["estimator=mean_field"]), "train")


@pytest.mark.parametrize("task", FILES)
def test_two_steps_on_the_public_benchmarks(shared, tmp_path, task):
    first, *steps = metrics(shrunk(f"llada-{task}", tmp_path, shared / "data"))
    assert first["eval/rows"] > 0 and [line["step"] for line in steps] == [1, 2] and steps[0]["left_out"] == 0


def test_the_24_gb_recipe_leaves_headroom_at_the_longest_prompt_that_it_allows(offline, tmp_path):
    report = dry_run_report(load_recipe("llada-gsm8k-24gb", [f"training.output_dir={tmp_path}/run"]), "train")
    assert 16 < report["memory_gb"]["weights"] < report["memory_gb"]["peak"] < 0.9 * 25.3


def test_the_8b_student_and_its_teacher_fit_an_h100(offline, tmp_path):
    report = dry_run_report(load_recipe("sdar-distill", [f"training.output_dir={tmp_path}/run"]), "train", 8)
    assert report["memory_gb"]["teacher"] == pytest.approx(2 * 14.77, abs=0.01) and report["fits"]
