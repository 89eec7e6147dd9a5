import errno
import hashlib
import json
import os
import resource
import shutil
import struct

import peft
import pytest
import torch
import typer
from safetensors.torch import load_file
from torch.testing import assert_close
from transformers import AutoModelForCausalLM
from typer.testing import CliRunner

from rl_dlm.cli.export import export
from rl_dlm.errors import UserError
from rl_dlm.models.checkpoints.export import export_model
from rl_dlm.models.checkpoints.load import load_model
from rl_dlm.models.checkpoints.save import load_weights, save_model
from rl_dlm.models.diffusion_lm import DiffusionLM
from rl_dlm.models.fingerprint import fingerprint

CAUSAL = {"attention": "block_causal", "block_size": 1}


def assert_reloads(folder, model, ids, **options):
    loaded = load_model(folder, **options)
    assert loaded.spec == model.spec
    assert_close(loaded.logits(ids), model.logits(ids), atol=1e-4, rtol=0)
    return loaded


def train_a_step(model, ids):
    optimiser = torch.optim.SGD([parameter for parameter in model.parameters() if parameter.requires_grad], lr=0.05)
    before = model.logits(ids)
    before.square().mean().backward()
    optimiser.step()
    assert (model.logits(ids) - before).abs().max() > 0.01
    return model


def run_export(*arguments):
    app = typer.Typer()
    app.command()(export)
    result = CliRunner().invoke(app, [str(argument) for argument in arguments], catch_exceptions=False)
    assert result.exit_code == 0, result.output


@pytest.mark.parametrize("lora", [True, False])
def test_logits_are_equal_at_each_hand_over(family, adapt, tmp_path, lora):
    model = load_model(family.folder, **family.options)
    train_a_step(adapt(model) if lora else model, family.ids)
    save_model(model, tmp_path / "saved")
    if not lora:
        shutil.rmtree(family.folder)
    assert_reloads(tmp_path / "saved", model, family.ids)
    for name, flags in (("authors", []), ("stock", ["--stock"])):
        run_export(tmp_path / "saved", tmp_path / name, *flags)
        assert_reloads(tmp_path / name, model, family.ids)
    exported = load_file(tmp_path / "authors/model.safetensors")
    assert {name: t.shape for name, t in exported.items()} == {name: t.shape for name, t in family.tensors.items()}
    assert json.loads((tmp_path / "authors/config.json").read_text()) == family.config
    stock, report = AutoModelForCausalLM.from_pretrained(tmp_path / "stock", output_loading_info=True)
    assert not any(report.values())
    assert stock.config._attn_implementation == "sdpa"


def test_exporting_an_untrained_model_gives_the_published_files(family, tmp_path, monkeypatch):
    monkeypatch.setattr("rl_dlm.models.checkpoints.save.SHARD_SIZE", 50_000)
    (family.folder / "modeling.py").write_text("raise SystemExit")
    export_model(str(family.folder), tmp_path / "out", **family.options)
    shards = set(json.loads((tmp_path / "out/model.safetensors.index.json").read_text())["weight_map"].values())
    exported = {name: t for shard in shards for name, t in load_file(tmp_path / "out" / shard).items()}
    assert_close(exported, family.tensors, atol=0, rtol=0, check_dtype=False)
    assert all(tensor.dtype == torch.bfloat16 for tensor in exported.values() if tensor.ndim > 1)
    for name in ("config.json", "tokenizer.json", "tokenizer_config.json", "modeling.py"):
        assert (tmp_path / "out" / name).read_bytes() == (family.folder / name).read_bytes()


def test_export_overwrites_nothing(stock_folder, tmp_path, monkeypatch):
    folder, _ = stock_folder()
    with pytest.raises(UserError, match="already exists"):
        run_export(folder, folder)

    def while_another_model_arrives(*arguments, **options):
        stock_folder(name="out", seed=1)
        return load_model(*arguments, **options)

    monkeypatch.setattr("rl_dlm.models.checkpoints.export.load_model", while_another_model_arrives)
    with pytest.raises(UserError, match="already exists"):
        export_model(str(folder), tmp_path / "out", **CAUSAL)
    assert {path.name for path in tmp_path.glob("out/*")} == {path.name for path in folder.iterdir()}


@pytest.mark.parametrize("too_large", ["weights", "tokenizer"])
def test_an_export_that_cannot_be_written_leaves_nothing(stock_folder, tmp_path, too_large):
    """A limit on the size of files makes the libraries' own writes fail, as a full disk does."""
    folder, _ = stock_folder()
    limit = (folder / "model.safetensors").stat().st_size + (-1000 if too_large == "weights" else 1000)
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    tokenizer["model"]["vocab"]["a" * limit] = tokenizer["model"]["vocab"].pop("a")
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (limit, before[1]))
    try:
        with pytest.raises(UserError, match=rf"^Cannot write .*os error {errno.EFBIG}.*another folder\.$"):
            export_model(str(folder), tmp_path / "new/out", **CAUSAL)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert not (tmp_path / "new").exists()


@pytest.mark.parametrize("umask", [0o022, 0o077])
def test_weights_get_the_permissions_of_other_files(stock_folder, adapt, tmp_path, umask):
    model, before = load_model(stock_folder()[0], **CAUSAL), os.umask(umask)
    try:
        save_model(model, tmp_path / "saved/full")
        save_model(adapt(model), tmp_path / "saved/adapter")
    finally:
        os.umask(before)
    assert {path.stat().st_mode & 0o777 for path in tmp_path.glob("saved/*/*")} == {0o666 & ~umask}


def test_peft_reads_our_adapters(stock_folder, adapt, ids, tmp_path):
    folder, _ = stock_folder()
    model = adapt(load_model(folder, **CAUSAL))
    save_model(model, tmp_path / "ours")
    theirs = peft.PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(folder), tmp_path / "ours")
    assert_close(theirs(ids).logits[:, :-1], model.logits(ids)[:, 1:], atol=1e-4, rtol=0)


def test_an_adapter_outlives_those_it_was_trained_on(stock_folder, adapt, ids, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    stock_folder()
    model = load_model("base", attention="block_causal", block_size=3, mask_token="<spare>")
    for stage in range(3):
        save_model(adapt(model, seed=stage), "adapter")
        monkeypatch.chdir("/")
        model = assert_reloads(tmp_path / "adapter", model, ids)
        assert all(parameter.requires_grad for parameter in model.parameters())
        monkeypatch.chdir(tmp_path)
        shutil.rmtree("adapter")


def test_an_adapter_finds_its_base_or_says_how_to_name_it(stock_folder, adapt, ids, tmp_path):
    model = adapt(load_model(stock_folder(name="run/base")[0], **CAUSAL))
    save_model(model, tmp_path / "run/final")
    with pytest.raises(UserError, match="holds this adapter's base"):
        save_model(model, tmp_path / "run/base")
    shutil.copytree(tmp_path / "run/final", tmp_path / "alone")
    assert_reloads(tmp_path / "alone", model, ids)

    (tmp_path / "run").rename(tmp_path / "moved")
    with pytest.raises(UserError, match=r"no model folder.*Set `base`"):
        load_model(tmp_path / "alone")
    stock_folder(name="run/base", seed=1)
    with pytest.raises(UserError, match=r"other weights.*Set `base`"):
        load_model(tmp_path / "alone")
    assert_reloads(tmp_path / "moved/final", model, ids)
    assert_reloads(tmp_path / "alone", model, ids, base=tmp_path / "moved/base")


@pytest.mark.parametrize("origin", ["trained", "edited", "built"])
def test_an_adapter_carries_a_base_that_no_folder_holds(stock_folder, adapt, ids, tmp_path, origin):
    folder, stock = stock_folder(tie_word_embeddings=True)
    model = load_model(folder, **CAUSAL)
    if origin == "edited":
        model.backbone.get_input_embeddings().weight.data[-1] += 1
    else:
        model = train_a_step(model, ids) if origin == "trained" else DiffusionLM(stock, None, model.spec)
    save_model(adapt(model), tmp_path / "adapter")
    (tmp_path / "adapter").rename(tmp_path / "moved")
    assert_reloads(tmp_path / "moved", model, ids)


@pytest.mark.parametrize("lora", [True, False])
@pytest.mark.parametrize("family", ["llada2", "a2d_qwen3"], indirect=True)
def test_load_weights_restores_the_live_parameters(family, adapt, tmp_path, lora):
    model = load_model(family.folder, **family.options)
    if lora:
        adapt(model)
    trained = {name: parameter for name, parameter in model.backbone.named_parameters() if parameter.requires_grad}
    expected = model.logits(family.ids)
    save_model(model, tmp_path / "saved", trained if lora else None)
    load_weights(train_a_step(model, family.ids), tmp_path / "saved")
    assert torch.equal(model.logits(family.ids), expected)
    assert all(model.backbone.get_parameter(name) is parameter for name, parameter in trained.items())


@pytest.mark.parametrize(
    ("settings", "message"),
    [(None, "does not hold a full model"), ({"alpha": 2}, "lora_alpha = 8"), ({"target_modules": ["q_proj"]}, "unexp")],
)
def test_load_weights_refuses_other_lora_settings(stock_folder, adapt, tmp_path, settings, message):
    folder, _ = stock_folder()
    save_model(adapt(load_model(folder, **CAUSAL)), tmp_path / "saved")
    model = load_model(folder, **CAUSAL)
    with pytest.raises(UserError, match=message):
        load_weights(adapt(model, **settings) if settings else model, tmp_path / "saved")


def test_version_1_stays_readable(stock_folder):
    folder, _ = stock_folder()
    spec = {
        "attention": "block_causal",
        "block_size": 8,
        "block_origin": "prompt_end",
        "logit_shift": False,
        "mask_id": 3,
        "stop_ids": [1, 5],
    }
    record = {"version": 1, "spec": spec, "dtype": "float32", "base": None, "merged_adapters": 0, "load_in_4bit": False}
    (folder / "diffusion.json").write_text(json.dumps(record))
    spec |= {"first_token_from_prefix": False, "noise_tokens": None}
    assert load_model(folder).spec.model_dump(mode="json") == spec
    assert load_model(folder, block_size=2).spec.model_dump(mode="json") == spec | {"block_size": 2}
    first_values = hashlib.sha256(struct.pack("<64f", *range(64)))
    assert fingerprint([torch.arange(100.0).view(10, 10)]) == first_values.hexdigest()
    (folder / "diffusion.json").write_text(json.dumps(record | {"version": 2}))
    with pytest.raises(UserError, match="Upgrade"):
        load_model(folder)
