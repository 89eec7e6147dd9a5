"""A dry run against the real run: what both refuse, and what it says when files are out of reach."""

import json
import shutil

import pytest
import torch.distributed as dist
import yaml
from safetensors.torch import load_file, save_file
from transformers.integrations import is_deepspeed_zero3_enabled

from layouts import write_checkpoint
from rl_dlm.errors import RewardError, UserError
from rl_dlm.recipe.config import Recipe
from rl_dlm.recipe.load import load_recipe
from rl_dlm.recipe.resolve import resolve
from rl_dlm.training.dry_run.findings import describe
from rl_dlm.training.dry_run.report import dry_run_report
from rl_dlm.training.from_recipe import run
from runs import finish, lines, start, train

BIDIRECTIONAL = "model.name={workshop}/bidirectional"
# Words of the message, and the overrides.
BOTH_VERBS = [
    ("report_to: wandbb is unknown", "training.report_to=wandbb"),
    ("not a valid OptimizerNames", "training.extra.optim=adamx"),
    ("changes weights outside the update", "training.extra.optim=lomo"),
    ("does not suit this schedule", "training.lr_scheduler_type=cosine", "training.extra.lr_scheduler_kwargs.bends=2"),
    ("needs a reward with verdicts", "eval.stop_at_accuracy=0.5"),
    ("need held-out rows", "training.eval_steps=2", "data.eval=null"),
    ("positions, but the model has 2048", "sampling.max_new_tokens=2045"),
    ("positions, but the model has 2048", "eval.sampling.max_new_tokens=2045"),
    ("are over 4 tokens", "data.max_prompt_tokens=4", "data.overlong=refuse"),
    ("no chat template", "data.chat=true"),
    ("No row has the columns", "rewards=[countdown]"),
    ("no such file", "data.eval=absent.csv"),
    ("attends in blocks of 4", "sampling.block_size=8"),
    ("exact cache is faster", "sampling.cache=dual"),
    ("matches nothing", "lora.target_modules=[q_prj]"),
    ("also ends a reply", "model.mask_token=<stop>"),
    ("this machine has no cuda:99", "model.device=cuda:99"),
    ("this machine has no meta", "model.device=meta"),
    ("no model folder", "model.name=./absent"),
    ("1 missing", "model.name={broken}/incomplete"),
    ("has no tokenizer", "model.name={broken}/no_tokenizer"),
    ("holds other weights", "model.name={broken}/used/final", "model.base={broken}/other_weights"),
    ("vLLM cannot run this model", BIDIRECTIONAL, "sampling.engine=vllm"),
    ("needs a block-causal model", BIDIRECTIONAL, "sampling={{multi_block: {{slots: 2}}}}"),
    ("at most 8 tokens", BIDIRECTIONAL, "sampling.block_size=10", "estimator=exact", "data.eval=null"),
    ("already holds a run", "training.output_dir={broken}/used"),
    ("is a file", "training.output_dir={workshop}/train.csv/run"),
]
SFT_ONLY = [
    ("has no `completion`", "data.train={broken}/prompts.csv"),
    ("Every completion is longer", "sampling.max_new_tokens=1"),
    ("needs a bidirectional model", "objective=dsl"),
    ("has no latent encoder", BIDIRECTIONAL, "objective=latent_prior", "lora=null"),
]
REFUSED = [(verb, *row) for verb in ("train", "sft") for row in BOTH_VERBS] + [("sft", *row) for row in SFT_ONLY]


@pytest.fixture(scope="module")
def broken(workshop, tmp_path_factory):
    folder = tmp_path_factory.mktemp("broken")
    for name, change in (("incomplete", dict.popitem), ("other_weights", lambda t: t["lm_head.weight"].neg_())):
        file = shutil.copytree(workshop / "block_causal", folder / name) / "model.safetensors"
        change(tensors := {key: tensor.clone() for key, tensor in load_file(file).items()})
        save_file(tensors, file)
    (write_checkpoint("sdar", folder / "no_tokenizer") / "tokenizer.json").unlink()
    (folder / "prompts.csv").write_text("prompt\n12\n34")
    train(workshop, folder / "used", "training.max_steps=2")
    return folder


def recipe_for(workshop, folder, verb, *overrides):
    overrides = [f"training.output_dir={folder}/run", *["objective=null"] * (verb == "sft"), *overrides]
    return resolve(load_recipe(workshop / "recipe.yaml", overrides), verb)


@pytest.mark.parametrize("case", REFUSED, ids=lambda case: f"{case[0]}-{case[-1]}")
def test_both_refuse_with_the_same_message(workshop, broken, tmp_path, case):
    verb, words, *overrides = case
    recipe = recipe_for(workshop, tmp_path, verb, *(o.format(workshop=workshop, broken=broken) for o in overrides))
    with pytest.raises((UserError, RewardError), match=words) as dry:
        dry_run_report(recipe, verb)
    assert not (tmp_path / "run").exists()
    with pytest.raises((UserError, RewardError)) as real:
        run(recipe, verb)
    assert str(dry.value) == str(real.value)


@pytest.mark.parametrize(
    ("verb", "words", "overrides"),
    [
        ("train", "gradient_clipping=7", ["training.deepspeed={folder}/ds.json"]),
        ("train", "cannot shard a 4-bit", ["training.deepspeed=zero3", "model.load_in_4bit=true"]),
        ("sft", "cannot shard this", [BIDIRECTIONAL, "training.deepspeed=zero3", "objective=autoencoder"]),
    ],
)
@pytest.mark.parametrize("really", [False, pytest.param(True, marks=pytest.mark.processes)])
def test_both_refuse_what_deepspeed_cannot_run(workshop, tmp_path, verb, words, overrides, really):
    (tmp_path / "ds.json").write_text(json.dumps({"gradient_clipping": 7, "zero_optimization": {"stage": 2}}))
    recipe = recipe_for(workshop, tmp_path, verb, *(o.format(workshop=workshop, folder=tmp_path) for o in overrides))
    with pytest.raises(UserError, match=words) as dry:
        dry_run_report(recipe, verb)
    assert not dist.is_initialized() and not is_deepspeed_zero3_enabled()
    if really:
        (tmp_path / "recipe.yaml").write_text(yaml.safe_dump(recipe.resolved()))
        assert str(dry.value) in finish(start(verb, tmp_path / "recipe.yaml"), code=1)[1]


def test_a_deepspeed_file_is_checked_for_the_runs_own_processes(workshop, tmp_path):
    (tmp_path / "ds.json").write_text(json.dumps({"train_batch_size": 8}))
    recipe = recipe_for(workshop, tmp_path, "train", f"training.deepspeed={tmp_path}/ds.json")
    assert dry_run_report(recipe, "train", processes=8)["memory_gb"]
    with pytest.raises(UserError, match="train_batch_size=8"):
        dry_run_report(recipe, "train", processes=4)


def test_a_used_folder_is_checked_as_the_flags_ask_and_left_alone(workshop, broken):
    place, before = f"training.output_dir={broken}/used", lines(broken / "used/metrics.jsonl")
    for flag in ("resume", "overwrite"):
        assert dry_run_report(recipe_for(workshop, broken, "train", place), "train", **{flag: True})["memory_gb"]
    with pytest.raises(UserError, match=r"training\.seed: 0 -> 1"):
        dry_run_report(recipe_for(workshop, broken, "train", place, "training.seed=1"), "train", resume=True)
    with pytest.raises(UserError, match="checkpoint-2 is past"):
        dry_run_report(recipe_for(workshop, broken, "train", place, "training.max_steps=1"), "train", resume=True)
    assert lines(broken / "used/metrics.jsonl") == before


def test_no_verdicts_are_refused_before_the_model_is_looked_for(workshop, tmp_path):
    with pytest.raises(UserError, match="verdicts"):
        train(workshop, tmp_path, "eval.stop_at_accuracy=0.5", "model.name=./absent")


def test_sizes_come_from_the_prompts_and_not_their_limit(workshop, tmp_path):
    low, high = (
        dry_run_report(recipe_for(workshop, tmp_path, "train", f"data.max_prompt_tokens={limit}"), "train")
        for limit in (9, 1024)
    )
    assert (low["memory_gb"], low["flops"], low["not_checked"]) == (high["memory_gb"], high["flops"], [])
    assert (high["rows"], high["prompt_tokens"]["longest"]) == ({"train": 11, "eval": 5}, 9)
    assert high["flops"]["run"] == pytest.approx(4 * low["flops"]["step"] + 2 * low["flops"]["evaluation"])
    assert high["seconds"]["update"]["gpu"] >= high["flops"]["update"] / (0.4 * 989e12)


@pytest.mark.parametrize("verb", ["train", "sft"])
@pytest.mark.parametrize("unreachable", ["data", "model", "both"])
def test_what_is_out_of_reach_is_named_and_the_rest_is_checked(workshop, tmp_path, offline, verb, unreachable):
    hub = {"data": ["data.train=someone/rows"], "model": ["model.name=someone/model"]}
    overrides = hub.get(unreachable, hub["data"] + hub["model"])
    recipe = recipe_for(workshop, tmp_path, verb, *overrides)
    report = dry_run_report(recipe, verb)
    assert ("rows" in report, "memory_gb" in report) == (unreachable == "model", unreachable == "data")
    assert ("no_estimate" in report) == (unreachable != "data")
    assert all(override.partition("=")[2] in str(report["not_checked"]) for override in overrides)
    assert Recipe.model_validate(yaml.safe_load(describe(report))) == recipe
    mistakes = ["training.report_to=wandbb", "eval.stop_at_accuracy=0.5", "data.eval=absent.csv"]
    for mistake in mistakes + ["sampling.max_new_tokens=2048"] * (unreachable == "data"):
        with pytest.raises(UserError, match=r"wandbb|verdicts|no such file|the model has 2048"):
            dry_run_report(recipe_for(workshop, tmp_path, verb, *overrides, mistake), verb)


def test_a_methods_own_model_may_be_out_of_reach_but_not_missing(workshop, tmp_path, offline):
    settings = [BIDIRECTIONAL.format(workshop=workshop), "objective=autoencoder"]
    report = dry_run_report(recipe_for(workshop, tmp_path, "sft", *settings, "objective.encoder=someone/bert"), "sft")
    assert "someone/bert" in report["no_estimate"]
    with pytest.raises(UserError, match="cannot load"):
        dry_run_report(recipe_for(workshop, tmp_path, "sft", *settings, "objective.encoder=./absent"), "sft")
